"""What passes between the ranks differs, is missing, or is done twice."""

from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.causes.collective import reductions, results

INFO = CauseInfo(Cause.COLLECTIVE, "a collective")
RULES = (*results.RULES, *reductions.RULES)
