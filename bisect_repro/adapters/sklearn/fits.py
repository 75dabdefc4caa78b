"""What each fitted estimator has learned when the run ends."""

from typing import Any, NamedTuple

from xxhash import xxh3_64

from bisect_repro.adapters.sklearn import data
from bisect_repro.adapters.sklearn.contents import OBJECT, Contents
from bisect_repro.adapters.sklearn.events import TAGS
from bisect_repro.adapters.sklearn.fitted import FittedStates, as_fitted
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.adapters.sklearn.work import Work
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.objects.inert import ByIdentity
from bisect_repro.trace.events import Kind, Look, Phase, Site, Stack

_MAX_REMEMBERED = 1024


class _Fit(NamedTuple):
    number: int
    stack: Stack  # of the model's first fit
    name: str


class Fits:
    """Every model gets a last look, so that one which only one run has is noticed.

    The script can change a fitted model, so one that lives to the end is read again. Any other is as it was fitted.
    """

    def __init__(self, observer: Observer, contents: Contents, states: FittedStates) -> None:
        self._observer = observer
        self._contents = contents
        self._states = states
        self._models: ByIdentity[_Fit] = ByIdentity()
        self._learned: dict[_Fit, list[Reading]] = {}
        self._count = 0
        self._unrecorded: xxh3_64 | None = None

    def note_fit(self, work: Work, learned: list[Reading]) -> None:
        """Remember what a model has learned, in case it is freed. `learned` is empty outside the chosen steps."""
        fit = self._models.get(work.estimator) or self._new_fit(work)
        self._learned.pop(fit, None)
        if learned:
            self._learned[fit] = [as_fitted(each._replace(array=None)) for each in learned]
        if len(self._learned) > _MAX_REMEMBERED:
            del self._learned[next(iter(self._learned))]

    def _new_fit(self, work: Work) -> _Fit:
        self._count += 1
        fit = _Fit(self._count, work.stack, work.kind.name)
        if work.estimator is not None:
            self._models.set(work.estimator, fit)
        return fit

    def note_unrecorded(self, work: Work, result: Any) -> None:
        """Fold in what a call outside the chosen steps gave, since no model may be left to show it."""
        self._unrecorded = self._unrecorded or xxh3_64()
        learned = work.estimator if work.fits else None
        self._unrecorded.update(self._contents.digest([learned, result]).to_bytes(8, "little"))

    def finish(self) -> None:
        recorder = self._observer.recorder
        site = Site(Kind.STATE, Look.FINAL, Phase.FIT, tags=TAGS)
        alive = {fit: model for model, fit in self._models.items()}
        for fit in sorted({*alive, *self._learned}):
            state = self._states.with_writers(self._states.read(alive[fit])) if fit in alive else self._learned[fit]
            recorder.emit(site._replace(stack=fit.stack, model=fit.name), state, keep=Keep.SKETCH)
        if self._unrecorded is not None:
            reading = data.digest_only("outside the chosen steps", OBJECT, (), self._unrecorded.intdigest())
            recorder.emit(site, [as_fitted(reading)])
