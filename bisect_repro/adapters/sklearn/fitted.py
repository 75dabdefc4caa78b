"""Reads what estimators have learned, and remembers which call wrote each part of it."""

from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.sklearn import data
from bisect_repro.adapters.sklearn.contents import OBJECT, Contents
from bisect_repro.adapters.sklearn.kinds import attributes_of
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.objects.inert import ByIdentity
from bisect_repro.trace.events import NO_EVENT, Holds

_COSTLY = 400_000  # bytes; a state that costs more to read is not read again for each prediction
_REMEMBERED_WRITERS = 50_000


class _Remembered(NamedTuple):
    identities: list[int]  # of the attributes' values
    readings: list[Reading]


class FittedStates:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._costly: ByIdentity[_Remembered] = ByIdentity()
        self._writers: dict[tuple[str, int], int] = {}

    def read(self, estimator: Any) -> list[Reading]:
        """Read every fitted attribute anew."""
        contents, before = self._contents, self._contents.cost
        found = [
            each for name, value in contents.fitted_attributes(estimator) for each in contents.readings(name, value)
        ]
        found.append(data.digest_only("class", OBJECT, (), xxh3_64_intdigest(type(estimator).__name__.encode())))
        readings = list(map(as_fitted, found))
        is_costly = contents.cost - before > _COSTLY
        digests = [each._replace(array=None) for each in readings] if is_costly else []
        if is_costly or self._costly.get(estimator):
            self._costly.set(estimator, _Remembered(_identities(estimator) if is_costly else [], digests))
        return readings

    def before_use(self, estimator: Any) -> list[Reading]:
        """The state that a call starts from, each part with the call that wrote it.

        A large state is read again only if an attribute was replaced. A change within it still shows in the results.
        """
        known = self._costly.get(estimator)
        is_current = known is not None and known.identities == _identities(estimator)
        readings = known.readings if known and is_current else self.read(estimator)
        return self.with_writers([each for each in readings if each.slot.name != "class"])

    def with_writers(self, readings: list[Reading]) -> list[Reading]:
        return [each._replace(source=self._writers.get(_key(each), NO_EVENT)) for each in readings]

    def written_by(self, event: int, readings: list[Reading]) -> None:
        if len(self._writers) > _REMEMBERED_WRITERS:
            self._writers = dict(list(self._writers.items())[-_REMEMBERED_WRITERS // 2 :])
        for reading in readings:
            key = _key(reading)
            self._writers.pop(key, None)  # so that the order is that of the last write
            self._writers[key] = event


def as_fitted(reading: Reading) -> Reading:
    return reading._replace(slot=reading.slot._replace(holds=Holds.FITTED))


def _identities(estimator: Any) -> list[int]:
    return [id(value) for value in attributes_of(estimator).values()]


def _key(reading: Reading) -> tuple[str, int]:
    """What a part of the state is remembered under: its last name and its digest.

    By value, so that it holds for a copy too, and for a step that is read as part of its pipeline.
    """
    return reading.slot.name.rpartition(".")[2], reading.digest
