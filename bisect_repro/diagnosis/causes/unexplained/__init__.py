"""No cause fits. What is left is to say exactly what was seen, and what would show more.

These rules propose a hypothesis for every symptom, so that failing to explain a difference never hides it.
"""

from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.causes.unexplained import (
    custom_kernels,
    no_trail,
    own_records,
    recorded_work,
    statements,
    tolerant,
)

INFO = CauseInfo(Cause.UNEXPLAINED, "something that was not recorded", may_follow=True)
RULES = (
    *recorded_work.RULES,
    *own_records.RULES,
    *custom_kernels.RULES,
    *no_trail.RULES,
    *statements.RULES,
    *tolerant.RULES,
)
