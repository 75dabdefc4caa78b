"""What the adapter's hooks share: the recorder, the memory map, and a safe way to look at tensors."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType, TracebackType
from typing import Any

import torch

from bisect_repro.adapters.pytorch import advice, private, settings
from bisect_repro.adapters.pytorch.device.pending import DeviceQueue
from bisect_repro.adapters.pytorch.memory.blocks import written_by
from bisect_repro.adapters.pytorch.memory.digests import Digests
from bisect_repro.adapters.pytorch.memory.layouts import PLAIN, Spec, layout_of, locate
from bisect_repro.adapters.pytorch.memory.tensors import (
    digest_of_array,
    digest_of_parts,
    host_digest,
    resolved,
    shared_array,
    to_array,
)
from bisect_repro.adapters.pytorch.memory.writers import Memory
from bisect_repro.adapters.pytorch.ops.collectives import Launch
from bisect_repro.recording.context import Context
from bisect_repro.recording.core.recorder import Reading, Recorder
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.hooking.guard import Guard
from bisect_repro.recording.hooking.hooks import Hooks
from bisect_repro.recording.objects.named import leaves
from bisect_repro.trace.events import NO_EVENT, Entry, Holds, Kind, Note, Role, Setting, Site, Slot, Stack, Tag
from bisect_repro.trace.notes import Environment


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)  # `isinstance` would ask a proxy for its class


_NOTHING = Holds.NOTHING
_new_tuple = tuple.__new__  # a named tuple's own `__new__` is slow
_READ_BY_THE_UPDATE = (Holds.GRADIENT, Holds.OPTIMIZER, Holds.PARAMETER)


class TensorGuard(Guard):
    """Hides our own tensor work from the user's modes and subclasses, and our own errors from their training."""

    __slots__ = ("_dispatch", "_function", "_queue")

    def __init__(self, recorder: Recorder, queue: DeviceQueue) -> None:
        super().__init__(recorder)
        self._queue = queue

    def __enter__(self) -> None:
        self._function, self._dispatch = private.no_torch_function(), private.no_dispatch()
        self._function.__enter__()
        self._dispatch.__enter__()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        try:
            if self._queue.unsettled:
                self._queue.settle()
        except Exception as failure:
            self._recorder.fail(failure)
        finally:
            self._dispatch.__exit__(None, None, None)
            self._function.__exit__(None, None, None)
        if isinstance(error, Exception):
            self._recorder.fail(error)
        return isinstance(error, Exception)


class Observer(Hooks):
    advice = advice.ADVICE

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.stacks = context.recorder.stacks
        self.digests = Digests(context.recorder)
        self.memory = Memory(self.digests, self)
        self.after_backward = False
        self.backward_passes = 0  # that are running
        self._devices = {"cpu"}

    @property
    def guard(self) -> Guard:  # type: ignore[override]
        """A new one each time, since autograd's device threads use it too."""
        return TensorGuard(self.recorder, self.digests.queue)

    def describe(self) -> dict[str, Setting]:
        return settings.describe_build()

    def hide(self, function: Callable[..., Any]) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        private.hide_from_dynamo(function)

    def listening(self) -> bool:
        if self.muted or not self.recorder.alive or private.is_jit_tracing():
            return False
        if self._here.task is self.task or self.on_device_thread():
            return True
        self.context.threads.passed_by()
        return False

    def on_device_thread(self) -> bool:
        """Whether this is a thread in which autograd runs the recorded thread's backward pass."""
        return self._here.task is None and self.backward_passes > 0 and private.in_backward()

    @contextmanager
    def in_future_callback(self) -> Iterator[None]:
        if not self.listening():
            yield
            return
        self.recorder.gaps.blind_spot(
            "Ops in the callbacks of futures, as in DDP's communication hooks, were not observed."
        )
        self.muted = True
        try:
            yield
        finally:
            self.muted = False

    def site(self, kind: Kind, op: str, frame: FrameType | Stack | None) -> Site:
        scope = self.recorder.scope
        stack = frame if isinstance(frame, tuple) else self.stacks.at(frame).frames
        return Site(kind, op, self.recorder.phase, (), stack, scope.module, scope.model, settings=scope.settings)

    def look(self, name: str, tensor: torch.Tensor, role: Role = Role.OUTPUT, holds: Holds = Holds.NOTHING) -> Reading:
        """Digest a tensor in row-major order, so that a look compares across layouts and levels."""
        return self.look_at_each([(name, tensor, holds)], role)[0]

    def look_at_each(self, tensors: Iterable[tuple[str, torch.Tensor, Holds]], role: Role) -> list[Reading]:
        """As `look`. The usual tensor, whose memory NumPy could take as it is, is read here and now."""
        if not self.digests.reads_the_host_directly():
            return [self._look_at_any(name, tensor, role, holds) for name, tensor, holds in tensors]
        readings, slots = [], self.digests.slots
        read = self.memory.recall if self.tracks_ops else digest_of_array
        for name, tensor, holds in tensors:
            found = read(tensor) if type(tensor) in PLAIN and not tensor.is_neg() else None
            if found is None:
                readings.append(self._look_at_any(name, tensor, role, holds))
                continue
            layout, digest, source = found
            fields = slots[role, name, layout.plain, holds], digest, source, partial(shared_array, tensor, layout), None
            readings.append(_new_tuple(Reading, fields))
        return readings

    def _look_at_any(self, name: str, tensor: torch.Tensor, role: Role, holds: Holds) -> Reading:
        if type(tensor) not in PLAIN:
            local = private.local_tensor(tensor)
            if local is None:
                return Reading(self.digests.slot(role, name, (layout_of(tensor), Note.IGNORED), holds), 0)
            tensor = local
        view = self.memory.read(tensor, False, holds in _READ_BY_THE_UPDATE) if self.tracks_ops else None
        plain = resolved(tensor)
        if view is not None and view.spec[1] is not Note.PERMUTED and plain is tensor:
            digest, spec = view.digest, view.spec
        else:
            located = locate(plain)
            found = self.digests.of(plain, *located, False) if located else self.digests.of_parts(plain)
            layout = located[1][1] if located else layout_of(plain)
            digest, spec = (0, (layout, Note.UNSEEN)) if found is None else (found, (layout, Note.NONE))
        if not spec[0].is_cpu:
            self.note_device(spec[0].device)
        slot = self.digests.slot(role, name, spec, holds)
        return self.digests.reading(slot, digest, view.source if view else NO_EVENT, plain, spec[0])

    def remembered(self, name: str, tensor: torch.Tensor) -> Reading | None:
        """A tensor as it was last read, though a kernel has since changed it."""
        located, block = locate(tensor), self.memory.block_of(tensor)
        view = block.views.get(located[1]) if located and block is not None else None
        if view is None:
            return None
        return Reading(self.digests.slot(Role.INPUT, name, view.spec), view.digest, view.source)

    def look_quietly(self, name: str, tensor: torch.Tensor, holds: Holds = Holds.NOTHING) -> Reading:
        """As `look`, but it records and remembers nothing, so that any thread and any finalizer may call it.

        For the same reason it digests on the host.
        """
        local = tensor if type(tensor) in PLAIN else private.local_tensor(tensor)
        plain = resolved(tensor if local is None else local)
        layout, located = layout_of(plain), locate(plain)
        slot = Slot(Role.OUTPUT, name, layout.dtype, layout.shape, layout.strides or (), layout.device, holds=holds)
        if local is None:
            return Reading(slot._replace(note=Note.IGNORED), 0)
        digest = host_digest(plain, *located, False) if located else digest_of_parts(plain)
        if digest is None:
            return Reading(slot._replace(note=Note.UNSEEN), 0)
        return Reading(slot, digest, self.memory.writer_of(local), partial(to_array, plain))

    def may_be_derived(self, tensor: torch.Tensor) -> bool:
        """Only the ops level can tell that a tensor is not computed from a model."""
        block = self.memory.block_of(tensor)
        return block is None or block.derived

    def look_inside(self, named: Iterable[tuple[str, Any]], role: Role = Role.OUTPUT) -> list[Reading]:
        tensors = []
        for name, value in named:
            if is_tensor(value):
                tensors.append((name, value, _NOTHING))
            elif value is not None:
                tensors += [(*leaf, _NOTHING) for leaf in leaves(value, name, is_tensor)]
        return self.look_at_each(tensors, role)

    def record_call(
        self,
        site: Site,
        inputs: list[Reading],
        outputs: list[tuple[str, torch.Tensor]],
        link: int,
        *,
        from_model: bool = True,
        counts: bool = True,
    ) -> int:
        """Record work whose inside was not seen, as the writer of its outputs.

        Unless it `counts`, a difference in them matters only once other work reads it.
        """
        touched = (
            [self.memory.wrote(tensor, from_model or tensor.requires_grad) for _, tensor in outputs]
            if self.tracks_ops
            else []
        )
        readings = [self.look(name, tensor)._replace(source=NO_EVENT) for name, tensor in outputs]
        device = readings[0].slot.device if readings else "cpu"
        in_force = settings.common_settings(settings.common_state()) + settings.kernel_settings(None, device)
        in_force += self.digests.streams.setting()
        site = site._replace(settings=site.settings + in_force, derived=from_model and counts)
        index = self.recorder.emit(site, [*inputs, *readings], link)
        written_by(index, touched)
        return index

    def note_device(self, device: str) -> None:
        if device not in self._devices:
            self._devices.add(device)
            self.recorder.note(Environment(settings.describe_device(device)))

    def entered(self, tensor: torch.Tensor, how: Entry, digest: int, spec: Spec, last_touched: int) -> int:
        site = self.site(Kind.ENTRY, how, sys._getframe())
        reading = self.digests.reading(
            self.digests.slot(Role.OUTPUT, "values", spec), digest, NO_EVENT, tensor, spec[0]
        )
        return self.recorder.emit(site._replace(settings=()), [reading], last_touched, Keep.ENTRY)

    def landed(self, launch: Launch, digest: int, spec: Spec) -> int:
        result = Reading(self.digests.slot(Role.OUTPUT, "result", spec), digest)
        return self.recorder.emit(
            launch.site._replace(tags=launch.site.tags | {Tag.RESULT}), [*launch.inputs, result], launch.event
        )
