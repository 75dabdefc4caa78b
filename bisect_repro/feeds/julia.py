"""Julia's settings and fixes, with those of Flux and Lux."""

from bisect_repro.feeds.framework import Framework
from bisect_repro.trace.notes import AdviceNote

FRAMEWORK = Framework(AdviceNote(module="Julia"), lambda event, facts: frozenset(), has_ops=False)
