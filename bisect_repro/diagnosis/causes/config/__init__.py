"""An argument, a hyperparameter or the train and eval mode differs, or a checkpoint left something out."""

from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.causes.config import (
    arguments,
    counters,
    estimators,
    hyperparameters,
    mode,
    resume,
    schedule,
    tolerant,
)

INFO = CauseInfo(Cause.CONFIG, "an argument or setting", may_follow=True)
RULES = (
    *arguments.RULES,
    *hyperparameters.RULES,
    *mode.RULES,
    *resume.RULES,
    *counters.RULES,
    *estimators.RULES,
    *schedule.RULES,
    *tolerant.RULES,
)
