"""What an adapter is given, and what it must provide."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from bisect_repro.plan import OpToSave
from bisect_repro.recording.chance.generator_events import GeneratorEvents
from bisect_repro.recording.chance.generators import GeneratorWatch
from bisect_repro.recording.core.recorder import Reading, Recorder
from bisect_repro.recording.data.workers import WorkerLog
from bisect_repro.recording.hooking.imports import ImportWatcher
from bisect_repro.recording.state.attributes import Attributes
from bisect_repro.recording.state.snapshots import Snapshots
from bisect_repro.recording.threads import Task, Threads

T = TypeVar("T")


class Shared:
    """What the adapters of all threads have one of between them."""

    def __init__(self) -> None:
        self._things: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._things:
            self._things.setdefault(key, make())
        thing: T = self._things[key]
        return thing


@dataclass(frozen=True)
class Context:
    """Each recorded thread has one, and an instance of each adapter."""

    recorder: Recorder
    task: Task
    threads: Threads
    shared: Shared
    generators: GeneratorWatch
    generator_events: GeneratorEvents
    snapshots: Snapshots
    attributes: Attributes
    imports: ImportWatcher
    from_start: bool  # the recording began with the process, so it has seen every object being made
    become_worker: Callable[[str], WorkerLog]
    on_fork: list[Callable[[], None]]  # called in a forked child, which records nothing
    start_again: Callable[[], None]  # until this says that it has become a rank, or trains a model of its own
    adapters: "list[Adapter]"  # all that are attached, for a library that runs on top of another

    @property
    def has_tensors(self) -> bool:
        """Whether a framework with tensors of its own is attached, as opposed to a library that works on NumPy's."""
        return any(not getattr(adapter, "works_on_numpy", False) for adapter in self.adapters)


class Adapter(Protocol):
    """Each adapter package has `adapter.FrameworkAdapter`, built from a `Context`."""

    def attach(self) -> None: ...

    def owns(self, value: Any) -> bool:
        """Whether a value is one of this framework's tensors."""

    def reading(self, name: str, tensor: Any) -> Reading: ...

    def name_model(self, model: Any) -> bool:
        """Take layer paths from this model. Returns False if it belongs to another framework."""

    def finish(self) -> None:
        """Record the state in which the run ends."""

    def detach(self) -> None: ...


@runtime_checkable
class SavesOps(Protocol):
    """An adapter whose advice says "saves ops"."""

    def save_op(self, wanted: OpToSave) -> None:
        """Write a reproducer for one op when it runs."""


@runtime_checkable
class TestsRounding(Protocol):
    """An adapter whose advice says "takes grafts"."""

    def take_grafts(self, folder: Path) -> None:
        """Put the tensors that are listed there in place of the layers' own."""

    def coarsen(self, most_bits: int) -> None:
        """Compute the model with a bit less than each type has, and with at most so many."""
