"""A random generator is in another state, or a random key has another value."""

from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.causes.rng import (
    draws,
    entropy,
    estimators,
    keys,
    snapshots,
    threads,
    tolerant,
    unseen,
)

# A draw can be shifted by an earlier difference. A missing seed cannot, so those hypotheses say so.
INFO = CauseInfo(Cause.RNG, "a random generator", may_follow=True)
RULES = (
    *draws.RULES,
    *keys.RULES,
    *snapshots.RULES,
    *unseen.RULES,
    *threads.RULES,
    *entropy.RULES,
    *estimators.RULES,
    *tolerant.RULES,
)
