"""The same computation is done by other kernels."""

from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.causes.kernel_choice import autotuning, back_ends, compiler, rounding

INFO = CauseInfo(Cause.KERNEL_CHOICE, "another back end", only_rounds=True)
RULES = (*back_ends.RULES, *compiler.RULES, *autotuning.RULES, *rounding.RULES)
