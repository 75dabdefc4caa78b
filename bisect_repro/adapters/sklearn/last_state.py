"""The results that are recorded as the run ends."""

from typing import Any, NamedTuple

from xxhash import xxh3_64

from bisect_repro.adapters.sklearn import data
from bisect_repro.adapters.sklearn.contents import OBJECT, Contents
from bisect_repro.adapters.sklearn.events import TAGS
from bisect_repro.adapters.sklearn.fitted import FittedStates
from bisect_repro.adapters.sklearn.makers import takes_weak_references
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.adapters.sklearn.work import Work
from bisect_repro.recording.inert import ByIdentity
from bisect_repro.recording.values import Keep
from bisect_repro.trace.events import Holds, Kind, Look, Phase, Site, Stack


class _Fit(NamedTuple):
    number: int
    stack: Stack


class LastState:
    def __init__(self, observer: Observer, contents: Contents, states: FittedStates) -> None:
        self._observer = observer
        self._contents = contents
        self._states = states
        self._models: ByIdentity[_Fit] = ByIdentity()
        self._fits = 0
        self._unrecorded: xxh3_64 | None = None

    def note_fit(self, work: Work) -> None:
        """The script can change a fitted model afterwards, so it gets a last look if it lives to the end."""
        if takes_weak_references(work.estimator) and not self._models.get(work.estimator):
            self._fits += 1
            self._models.set(work.estimator, _Fit(self._fits, work.stack))

    def note_unrecorded(self, work: Work, result: Any) -> None:
        """Fold in what a call outside the chosen steps gave, since no model may be left to show it."""
        self._unrecorded = self._unrecorded or xxh3_64()
        learned = work.estimator if work.fits else None
        self._unrecorded.update(self._contents.digest([learned, result]).to_bytes(8, "little"))

    def finish(self) -> None:
        recorder = self._observer.recorder
        site = Site(Kind.STATE, Look.FINAL, Phase.FIT, tags=TAGS)
        for model, fit in sorted(self._models.items(), key=lambda item: item[1].number):
            state = self._states.with_writers(self._states.read(model))
            recorder.emit(site._replace(stack=fit.stack, model=type(model).__name__), state, keep=Keep.SKETCH)
        if self._unrecorded is not None:
            reading = data.digest_only("outside the chosen steps", OBJECT, (), self._unrecorded.intdigest())
            recorder.emit(site, [reading._replace(slot=reading.slot._replace(holds=Holds.FITTED))])
