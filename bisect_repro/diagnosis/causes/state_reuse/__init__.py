"""State that earlier work left behind differs: in a tensor or an attribute, in the gradients, or in a file."""

from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.causes.state_reuse import (
    attributes,
    caches,
    carried,
    earlier_runs,
    estimators,
    gradients,
    recorded,
    uncleared,
)

INFO = CauseInfo(Cause.STATE_REUSE, "state from earlier work", may_follow=True)
RULES = (
    *attributes.RULES,
    *caches.RULES,
    *carried.RULES,
    *earlier_runs.RULES,
    *estimators.RULES,
    *gradients.RULES,
    *recorded.RULES,
    *uncleared.RULES,
)
