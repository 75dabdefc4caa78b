"""What `bisect_repro.load` returns: a capture's tensors by step and layer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from bisect_repro.errors import BisectReproError
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import Event, Holds, Kind, Operand, Role
from bisect_repro.trace.reader import Reader

_GROUPS = {
    Kind.INPUT: "input",
    Kind.LAYER: "activation",
    Kind.GRADIENT: "activation gradient",
    Kind.LOSS: "loss",
    Kind.RECORD: "record",
}


class MissingTensorError(BisectReproError, LookupError):
    """The capture does not hold the values that were asked for."""


def named_tensors(reader: Reader, step: int) -> Iterator[tuple[str, str, Event, Operand]]:
    """Each tensor of a step that may have values, with its group and the name a user knows it by."""
    for event in reader.events(step, Kind.STATE, *_GROUPS):
        for operand in event.of_role(Role.OUTPUT):
            if event.site.kind != Kind.STATE:
                yield _GROUPS[event.site.kind], tensor_name(event, operand), event, operand
            elif operand.slot.holds == Holds.GRADIENT:
                yield "parameter gradient", operand.slot.name, event, operand


def tensor_name(event: Event, operand: Operand) -> str:
    """A layer's first output goes by the layer's path, and its others by `path:position`."""
    if event.site.kind not in (Kind.LAYER, Kind.GRADIENT):
        return operand.slot.name
    path, position = event.site.module or "", operand.slot.name.removeprefix("output").lstrip(".")
    return path if position in ("", "0") else f"{path}:{position}"


class Trace:
    """A capture opened for reading. The model itself is the layer `""`."""

    def __init__(self, path: str | Path) -> None:
        self._reader = Reader(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Trace {self._reader.path}: {len(self.steps)} steps at the {self.level} level>"

    def close(self) -> None:
        self._reader.close()

    @property
    def level(self) -> str:
        return self._reader.level

    @property
    def steps(self) -> list[int]:
        return list(filter(self._reader.wants_step, self._reader.steps))

    @property
    def environment(self) -> dict[str, Any]:
        return dict(self._reader.environment)

    def layers(self, step: int) -> list[str]:
        """The layers that ran in a step, in the order they finished."""
        return list(dict.fromkeys(event.site.module or "" for event in self._reader.events(step, Kind.LAYER)))

    def activation(self, step: int, layer: str, *, call: int = 0) -> Array:
        """A layer's output. `call` chooses among several calls of the layer in one step."""
        return self._one("activation", step, layer, call)

    def activation_gradient(self, step: int, layer: str, *, call: int = 0) -> Array:
        """The gradient of a layer's output. `call` counts in the order of the backward pass."""
        return self._one("activation gradient", step, layer, call)

    def parameter_gradient(self, step: int, parameter: str) -> Array:
        """A parameter's gradient as the optimizer received it."""
        return self._one("parameter gradient", step, parameter, 0)

    def recorded(self, step: int, name: str, *, call: int = 0) -> Array:
        """What was passed to `run.record`."""
        return self._one("record", step, name, call)

    def activations(self, step: int) -> dict[str, Array]:
        """Each layer's first output in a step, where its values were kept."""
        return self._all("activation", step)

    def activation_gradients(self, step: int) -> dict[str, Array]:
        return self._all("activation gradient", step)

    def parameter_gradients(self, step: int) -> dict[str, Array]:
        return self._all("parameter gradient", step)

    def _operands(self, group: str, step: int) -> dict[str, list[Operand]]:
        if step not in self._reader.steps:
            steps = self.steps
            held = f"steps {steps[0]} to {steps[-1]}" if steps else "no step"
            raise MissingTensorError(f"Step {step} was not recorded. The capture holds {held}.")
        found: dict[str, list[Operand]] = {}
        for its_group, name, _, operand in named_tensors(self._reader, step):
            if its_group == group:
                found.setdefault(name, []).append(operand)
        return found

    def _all(self, group: str, step: int) -> dict[str, Array]:
        values = {name: self._reader.value(operands[0]) for name, operands in self._operands(group, step).items()}
        return {name: value for name, value in values.items() if value is not None}

    def _one(self, group: str, step: int, name: str, call: int) -> Array:
        found = self._operands(group, step)
        if name not in found:
            known = ", ".join(map(repr, list(found)[:20])) or "none"
            raise MissingTensorError(f"Step {step} has no {group} named {name!r}. It has: {known}.")
        if not -len(found[name]) <= call < len(found[name]):
            raise MissingTensorError(f"Step {step} has {len(found[name])} of {name!r}, so there is no call {call}.")
        value = self._reader.value(found[name][call])
        if value is None:
            raise MissingTensorError(
                f"The values of the {group} {name!r} at step {step} were not kept. "
                "Capture again with a larger budget, or with fewer steps or layers."
            )
        return value
