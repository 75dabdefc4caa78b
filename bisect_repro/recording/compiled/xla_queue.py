"""Digests, sketches and values that XLA works out on a device. They are fetched together, just before a commit."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, Self

from bisect_repro.recording.compiled import xla_math
from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.layout import Form

MAX_TOGETHER = 64  # arrays in one launch. A longer program is slow to compile, and less often the same as another
_MAX_LAUNCHES = 2**12  # whose results wait on a device
_MAX_BYTES_FOR_ROWS = 2**22
_LARGEST_STATE = 4  # numbers


def is_needed_at_once(dtype: str, shape: Sequence[int]) -> bool:
    """Whether a variable may be a count, a hyperparameter or a generator's state, whose value the recorder reads."""
    return not shape or ("int" in dtype and math.prod(shape) <= _LARGEST_STATE)


class Job(Enum):
    DIGEST = auto()
    SKETCH = auto()
    COPY = auto()


class Part(NamedTuple):
    """An array on one device, and where it lies in the whole of which it is a shard."""

    array: Any
    device: Hashable
    start: tuple[int, ...]
    whole: tuple[int, ...]


class Device(Protocol):
    """What the queue needs from a framework."""

    def launch(self, job: Job, parts: Sequence[Part]) -> list[Any]:
        """Start work on parts that share a device, and do not wait for it.

        Gives one matrix with a row of sums for each digest, two arrays for each sketch, or one for each copy.
        """

    def to_host(self, arrays: Sequence[Any]) -> list[Array]: ...


class Later:
    """Stands in for a digest. `int()` gives its value, and waits for the device if no commit has yet."""

    __slots__ = ("_fetch", "_value", "sums")

    def __init__(self, fetch: Callable[[], None], count: int) -> None:
        self._fetch = fetch
        self._value: int | None = None
        self.sums: list[Any] = [None] * count  # of each part

    def __index__(self) -> int:
        if self._value is None:
            if any(sums is None for sums in self.sums):
                self._fetch()
            self._value = xla_math.digest_of(self.sums)
            self.sums = []
        return self._value


class _Shard(NamedTuple):
    """Where the sums of one part go."""

    later: Later
    number: int


class _Operand(NamedTuple):
    """Where a sketch or a copy goes."""

    event: int
    position: int
    form: Form


class _Launch(NamedTuple):
    job: Job
    targets: list[Any]
    results: list[Any]


class XlaQueue:
    """Work is launched at once or, within `with queue:`, together at the end of that block.

    So no array is held, or left unread, by the time that the script can donate or overwrite it.
    """

    def __init__(self, recorder: Recorder, device: Device) -> None:
        self._recorder = recorder
        self._device = device
        self._where = recorder.options.digest
        self._depth = 0
        self._waiting: dict[tuple[Job, Hashable], list[tuple[Part, Any]]] = defaultdict(list)
        self._launches: list[_Launch] = []
        recorder.commits.before.append(self.fetch)

    def takes(self, device: str) -> bool:
        """Whether arrays on this device are to be digested there."""
        if device == "cpu":
            return self._where == "device"
        return self._where != "host"

    def __enter__(self) -> Self:
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._waiting and not self._depth:
            self._launch_all()

    def digest(self, parts: Sequence[Part]) -> int:
        later = Later(self.fetch, len(parts))
        with self._recorder.lock, self:
            if len(self._launches) >= _MAX_LAUNCHES:
                self.fetch()
            for number, part in enumerate(parts):
                self._add(Job.DIGEST, part, _Shard(later, number))
        return later  # type: ignore[return-value]

    def keep(self, whole: Part, size: int, event: int, position: int, what: Keep) -> None:
        """Store what the budget allows of an array of `size` bytes."""
        with self._recorder.lock, self:
            for form in self._recorder.values.forms(size, what):
                if form is Form.SKETCH:
                    self._add(Job.SKETCH, whole, _Operand(event, position, form))
                elif form is Form.FULL or size <= _MAX_BYTES_FOR_ROWS:
                    self._add(Job.COPY, whole, _Operand(event, position, form))
                    self._recorder.writer.pending_bytes += size

    def keep_from_host(
        self, read: Callable[[], Array | None], size: int, event: int, position: int, what: Keep
    ) -> None:
        """As `keep`, for an array that must first be copied to the host. This waits."""
        forms = self._recorder.values.forms(size, what)
        values = read() if forms else None
        for form in forms:
            self._recorder.values.store(event, position, values, form)

    def _add(self, job: Job, part: Part, target: object) -> None:
        key = job, part.device
        self._waiting[key].append((part, target))
        if len(self._waiting[key]) >= MAX_TOGETHER:
            self._launch(key)

    def _launch_all(self) -> None:
        with self._recorder.lock:
            for key in list(self._waiting):
                self._launch(key)

    def _launch(self, key: tuple[Job, Hashable]) -> None:
        job, _ = key
        parts, targets = zip(*self._waiting[key], strict=True)
        self._launches.append(_Launch(job, list(targets), self._device.launch(job, parts)))
        del self._waiting[key]

    def fetch(self) -> None:
        if not (self._waiting or self._launches):
            return
        with self._recorder.lock:
            self._launch_all()
            launches = self._launches
            arrays = iter(self._device.to_host([result for launch in launches for result in launch.results]))
            fetched = [launch._replace(results=[next(arrays) for _ in launch.results]) for launch in launches]
            # A Ctrl-C from here on can lose a sketch. It cannot lose a digest, or have anything stored twice.
            for launch in fetched:
                if launch.job is Job.DIGEST:
                    _deliver(launch)
            self._launches = []
            for launch in fetched:
                self._store(launch)

    def _store(self, launch: _Launch) -> None:
        job, targets, results = launch
        if job is Job.SKETCH:
            for (event, position, form), usual, huge in zip(targets, results[::2], results[1::2], strict=True):
                self._recorder.writer.keep(event, position, form, xla_math.sketch_of(usual, huge))
        elif job is Job.COPY:
            for (event, position, form), values in zip(targets, results, strict=True):
                self._recorder.values.store(event, position, values, form)


def _deliver(launch: _Launch) -> None:
    for (later, number), sums in zip(launch.targets, launch.results[0], strict=True):
        if later.sums:
            later.sums[number] = sums
