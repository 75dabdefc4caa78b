"""An argument, a hyperparameter or the train and eval mode differs, or a checkpoint left something out."""

from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.causes.config import (
    arguments,
    estimators,
    hyperparameters,
    lost_state,
    mode,
    needless_draws,
    own_errors,
    resume,
    scaling,
    schedule,
    tolerant,
)

INFO = CauseInfo(Cause.CONFIG, "an argument or setting", may_follow=True)
RULES = (
    *arguments.RULES,
    *hyperparameters.RULES,
    *mode.RULES,
    *needless_draws.RULES,
    *own_errors.RULES,
    *resume.RULES,
    *lost_state.RULES,
    *estimators.RULES,
    *scaling.RULES,
    *schedule.RULES,
    *tolerant.RULES,
)
