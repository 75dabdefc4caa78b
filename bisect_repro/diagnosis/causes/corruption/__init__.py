"""A tensor is not what its writer left: something wrote to it unseen, or it was read before the write was done."""

from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.causes.corruption import missing_waits, unseen_writes

INFO = CauseInfo(Cause.CORRUPTION, "a write that no op made")
RULES = (*missing_waits.RULES, *unseen_writes.RULES)
