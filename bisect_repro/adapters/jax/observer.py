"""What the adapter's hooks share: the recorder, and what is known of each array."""

from collections.abc import Iterable, Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from bisect_repro.adapters.jax import advice, places, private, settings
from bisect_repro.adapters.jax.arrays import Seen, examine, keep_from_device, slot_of, storage_of, to_numpy
from bisect_repro.adapters.jax.device import JaxDevice
from bisect_repro.adapters.jax.originals import Originals
from bisect_repro.adapters.jax.places import Place
from bisect_repro.recording.compiled.xla_queue import XlaQueue
from bisect_repro.recording.context import Context
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.hooking.hooks import Hooks
from bisect_repro.trace.events import Entry, Holds, Kind, Phase, Role, Setting, Site, Tag

_MEMORY = "_bisect_repro_seen"  # kept on the array, so that it lasts exactly as long
_NOWHERE = Place()
_COPY = frozenset({Tag.COPY})


class Value(NamedTuple):
    """A value under the name that it has in one event."""

    name: str
    seen: Seen
    array: Any
    holds: Holds = Holds.NOTHING

    def reading(self, role: Role, queue: XlaQueue | None = None) -> Reading:
        name, seen, array, holds = self
        slot = slot_of(role, name, seen.spec, holds, seen.is_key)
        keep = partial(keep_from_device, queue, array) if queue and seen.spec.digest else None
        return Reading(slot, seen.digest, seen.source, partial(to_numpy, array), keep)


class Observer(Hooks):
    advice = advice.ADVICE

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.stacks = context.recorder.stacks
        self.tracks_layers = context.recorder.options.level != "steps"
        self.initialising = False
        self._token = object()
        self._memory = f"{_MEMORY}_{len(self.board.members)}"  # threads share arrays, and each has its own events
        self.queue = XlaQueue(context.recorder, JaxDevice(self.unheard))
        self._originals = Originals(self.queue)

    def describe(self) -> dict[str, Setting]:
        return settings.describe_platform()

    def listening(self) -> bool:
        if super().listening():
            return True
        # Callbacks run in other threads while the recorded one waits for their call.
        if self.attached and not (self.muted or self.guard.depth):
            self.context.threads.passed_by()
        return False

    def place(self, frame: FrameType | None) -> Place:
        """Where eager work is being done."""
        libraries = set(map(places.library_of, places.library_files(frame, self.stacks)))
        place = places.within(_NOWHERE, private.current_name_stack())
        node = self.stacks.at(frame)
        phase = Phase.SETUP if self.initialising else place.phase
        if phase is None and "optax" in libraries:
            phase = Phase.OPTIMIZER
        return Place(
            phase,
            place.scopes,
            node.frames,
            place.differentiated,
            place.recomputed,
            False,
            "keras" in libraries,
            node.library,
        )

    def eager_place(self, frame: FrameType | None) -> Place | None:
        """The same, and None too under a transformation or wherever nothing is to be recorded."""
        if private.outside_transformations() and self.listening():
            with self.guard:
                place = self.place(frame)
                return None if place.by_keras else place
        return None

    def site(self, kind: Kind, op: str, place: Place) -> Site:
        self.advise()
        phase = place.phase or self.recorder.phase
        if phase is Phase.OPTIMIZER and not self.recorder.training.has_begun:
            phase = Phase.SETUP
        elif place.recomputed:
            phase = Phase.BACKWARD
        return Site(kind, op, phase, (), place.stack, place.module, place.model, library=place.library)

    def known(self, value: Any) -> Seen | None:
        seen: Seen | None = getattr(storage_of(value), self._memory, None)
        return seen if seen is not None and seen.owner is self._token else None

    def on_host(self, value: Any) -> Seen:
        """What is known of a value, with a digest that is there at once. Any thread or finalizer may ask."""
        known = self.known(value)
        if known and not known.spec.digest:
            return known
        seen = examine(value)
        if known:
            seen.source = known.source
        return seen

    def see(self, value: Any, place: Place, keep: Keep = Keep.ENTRY) -> Seen:
        """What is known of a value that is about to be read. One that no recorded op wrote enters here."""
        seen = self.known(value)
        if seen is None:
            seen = examine(value, self.queue)
            if seen.spec.device and self.tracks_ops:
                self._enter(value, seen, place, keep)
            self.remember(value, seen)
        return seen

    def _enter(self, value: Any, seen: Seen, place: Place, keep: Keep) -> None:
        readings = [Value("values", seen, value).reading(Role.OUTPUT, self.queue)]
        site = self.site(Kind.ENTRY, Entry.NEW, place)
        if original := self._originals.of(value, seen):
            readings.insert(0, Value("original", original, None).reading(Role.INPUT))
            seen.derived = original.derived
            site = site._replace(tags=_COPY, derived=seen.derived)
        seen.source = self.recorder.emit(site, readings, keep=keep)

    def remember(self, value: Any, seen: Seen) -> None:
        stored = storage_of(value)
        if type(stored) is private.Array:
            seen.owner = self._token
            setattr(stored, self._memory, seen)

    def written(self, outputs: Iterable[Value], event: int, derived: bool, place: Place | None = None) -> None:
        """Note the writer of real results."""
        self._originals.make_room()
        by_digest = self._originals.by_digest
        for _, seen, array, _ in outputs:
            seen.source, seen.derived, seen.place = event, derived, place
            self.remember(array, seen)
            if seen.spec.digest:
                self._originals.add_unread(seen)
            else:
                by_digest[seen.digest] = seen

    def emit(self, site: Site, inputs: Sequence[Value], outputs: Sequence[Value]) -> int:
        return self.recorder.emit(site, _digests(Role.INPUT, inputs) + _digests(Role.OUTPUT, outputs))

    def look(self, site: Site, values: Sequence[Value], keep: Keep = Keep.NOTHING) -> None:
        arrays = [value for value in values if value.seen.spec.device]
        if arrays and keep is Keep.NOTHING:
            self.emit(site, (), arrays)
        elif arrays:
            with self.queue:
                self.recorder.emit(site, [value.reading(Role.OUTPUT, self.queue) for value in arrays], keep=keep)


def _digests(role: Role, values: Iterable[Value]) -> list[Any]:
    """Readings whose values are not kept. There are several for each parameter in each step, so plain tuples."""
    return [
        (slot_of(role, name, seen.spec, holds, seen.is_key), seen.digest, seen.source, None, None)
        for name, seen, _, holds in values
    ]
