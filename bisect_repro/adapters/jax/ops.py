"""Single ops, eager or in a shadow run, and the layer outputs and gradients that pass between them."""

from collections.abc import Collection, Sequence
from typing import Any

from bisect_repro.adapters.jax import catalog, settings
from bisect_repro.adapters.jax.arrays import examine
from bisect_repro.adapters.jax.observer import Observer, Value
from bisect_repro.adapters.jax.places import Place
from bisect_repro.recording.compiled import xla_flags
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import NO_EVENT, Kind, Phase, Settings, Tag

_NAMES = ("x", "y", "z")
_NO_TAGS: frozenset[str] = frozenset()


def operand_name(position: int) -> str:
    return _NAMES[position] if position < len(_NAMES) else f"operand {position}"


def result_name(position: int) -> str:
    return f"result {position}" if position else "result"


def results_of(observer: Observer, arrays: Sequence[Any]) -> list[Value]:
    """Digest and name what an op returned."""
    with observer.queue as queue:
        return [Value(result_name(number), examine(array, queue), array) for number, array in enumerate(arrays)]


def racing_tags(outputs: Sequence[Value]) -> frozenset[str]:
    """For work that scatters. XLA does that with atomics on a GPU, and in order on a CPU."""
    on_gpu = any(value.seen.spec.device.startswith("cuda") and is_inexact(value.seen.spec.dtype) for value in outputs)
    return frozenset({Tag.RACING}) if on_gpu and not settings.asks_for_determinism() else _NO_TAGS


def autotuning(tags: Collection[str], outputs: Sequence[Value]) -> Settings:
    """The settings of work that holds ops with these tags, if it ran on a GPU."""
    if Tag.MATMUL not in tags and Tag.CONVOLUTION not in tags:
        return ()
    if not any(value.seen.spec.device.startswith("cuda") for value in outputs):
        return ()
    return xla_flags.autotuning(tags, is_on=xla_flags.autotunes())


class Ops:
    def __init__(self, observer: Observer, tags: frozenset[str] = _NO_TAGS, phase: Phase | None = None) -> None:
        self._observer = observer
        self._tags = tags  # of every event
        self._phase = phase  # of ops that show no other

    def record(
        self,
        op: str,
        place: Place,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        arguments: Settings = (),
        kind: Kind = Kind.OP,
        scatters: bool = False,
        on_weights: bool = False,
    ) -> tuple[int, bool]:
        """Returns the event, and whether the outputs are computed from the model."""
        observer = self._observer
        derived = any(value.seen.derived for value in inputs)
        updating = place.phase in (None, Phase.OPTIMIZER) and any(value.seen.is_gradient for value in inputs)
        for value in outputs:
            value.seen.is_gradient = updating or place.phase is Phase.BACKWARD
        if place.phase is None:
            place = place._replace(phase=Phase.OPTIMIZER if updating else self._phase)
        if not observer.tracks_ops and kind is Kind.OP and not on_weights:
            return NO_EVENT, derived
        tags = catalog.tags_of(op) | self._tags
        if Tag.RANDOM in tags and not self._tags and not any(value.seen.is_key for value in outputs):
            tags |= {Tag.LEAVES}  # a permutation often goes on to index a NumPy array
        if on_weights:
            tags |= {Tag.ON_WEIGHTS}
        if scatters or catalog.races_on_gpus(op):
            tags |= racing_tags(outputs)
        site = observer.site(kind, op, place)
        in_force = settings.in_force() + autotuning(tags, outputs)
        site = site._replace(arguments=arguments, settings=in_force, tags=tags, derived=derived)
        return observer.emit(site, inputs, outputs), derived

    def note_crossings(self, inputs: Sequence[Value], reader: Place) -> None:
        """A layer's output is what it writes and work outside it reads. Its gradient goes the other way.

        Marking either inside the program would change what is compiled.
        """
        for value in inputs:
            writer = value.seen.place
            if writer is None or writer.scopes == reader.scopes or writer.recomputed or reader.recomputed:
                continue
            if writer.phase is Phase.BACKWARD and reader.phase is Phase.BACKWARD:
                self._show(Kind.GRADIENT, value, reader, [path for path in reader.layers if path not in writer.layers])
            elif writer.phase in (Phase.FORWARD, None) and reader.phase is not Phase.BACKWARD:
                left = [path for path in reversed(writer.layers) if path not in reader.layers]
                self._show(Kind.LAYER, value, writer, left)

    def _show(self, kind: Kind, value: Value, place: Place, layers: list[str]) -> None:
        observer, seen = self._observer, value.seen
        if not is_inexact(seen.spec.dtype):
            return
        for path in layers:
            if path not in seen.shown and observer.recorder.options.wants_layer(path):
                seen.shown += (path,)
                site = observer.site(kind, "module", place)._replace(module=path, tags=self._tags, derived=True)
                observer.look(site, [Value("output", seen, value.array)], Keep.VALUES)
