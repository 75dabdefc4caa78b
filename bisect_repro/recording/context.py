"""What an adapter is given, and what it must provide."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from bisect_repro.plan import OpToSave
from bisect_repro.recording.generator_events import GeneratorEvents
from bisect_repro.recording.generators import GeneratorWatch
from bisect_repro.recording.imports import ImportWatcher
from bisect_repro.recording.recorder import Reading, Recorder


@dataclass(frozen=True)
class Context:
    recorder: Recorder
    generators: GeneratorWatch
    generator_events: GeneratorEvents
    imports: ImportWatcher
    from_start: bool  # the recording began with the process
    become_worker: Callable[[str], None]
    on_fork: list[Callable[[], None]]  # called in a forked child, which records nothing
    start_again: Callable[[], None]  # until this says that it has become a rank, or trains a model of its own
    adapters: "list[Adapter]"  # all that are attached, for a library that runs on top of another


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
