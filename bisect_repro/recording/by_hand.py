"""Events that a script describes itself, from Python or through a stream, where no adapter can see its ops."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bisect_repro.recording.core.recorder import Reading, Recorder, scalar_reading
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.events import (
    NO_EVENT,
    Holds,
    Kind,
    Look,
    Note,
    Phase,
    Role,
    Setting,
    Settings,
    Site,
    Stack,
    Tag,
)
from bisect_repro.trace.secrets.names import is_secret

_TAGS = frozenset({Tag.BY_HAND})
_REMEMBERED_TENSORS = 100_000
_LOOKS = {
    "state": (Look.MODEL, Holds.BUFFER, Phase.FORWARD, Keep.SKETCH),
    "parameters": (Look.MODEL, Holds.PARAMETER, Phase.FORWARD, Keep.SKETCH),
    "gradients": (Look.GRADIENTS, Holds.GRADIENT, Phase.BACKWARD, Keep.VALUES),
    "step": (Look.UPDATE, Holds.PARAMETER, Phase.OPTIMIZER, Keep.SKETCH),
}


class Given(NamedTuple):
    """What a piece of work was given: tensors and numbers, and other arguments."""

    readings: Sequence[Reading] = ()
    arguments: Settings = ()


def given(tensors: Sequence[Reading], plain: Mapping[str, Setting], holds: Holds = Holds.NOTHING) -> Given:
    readings = [tensor._replace(slot=tensor.slot._replace(role=Role.INPUT)) for tensor in tensors]
    arguments = []
    for name, value in plain.items():
        fits = type(value) is float or (type(value) is int and -(2**63) <= value < 2**63)
        # As a number it would be stored in the clear. As text it is scrubbed.
        is_pin = type(value) is int and is_secret(name, str(value))
        if fits and not is_pin:
            readings.append(scalar_reading(name, value, holds))  # type: ignore[arg-type]
        else:
            arguments.append((name, str(value)))
    return Given(readings, tuple(arguments))


class HandRecorder:
    """No op ties one tensor to the next, so an operand's source is the latest event that gave the same values."""

    def __init__(self, recorder: Recorder) -> None:
        self.settings: Settings = ()
        self._recorder = recorder
        self._writers: dict[tuple[object, ...], int] = {}
        self._set_up = False

    def data(self, name: str, tensors: Sequence[Reading], stack: Stack) -> None:
        site = Site(Kind.RECORD, name, Phase.DATA, stack=stack, tags=_TAGS | {Tag.DATA})
        self._emit(site, tensors, Keep.BATCH)

    def record(self, name: str, tensors: Sequence[Reading], inputs: Given, phase: Phase, stack: Stack) -> None:
        scope = self._recorder.scope
        # Work with named inputs is what a layer is to a framework.
        module = name if scope.model is None and any(inputs) else scope.module
        self._work(Site(Kind.RECORD, name, phase, (), stack, module, scope.model), tensors, inputs, Keep.BATCH)

    def layer(self, path: str, op: str, tensors: Sequence[Reading], inputs: Given, stack: Stack) -> None:
        self._work(Site(Kind.LAYER, op, Phase.FORWARD, (), stack, path, derived=True), tensors, inputs, Keep.VALUES)

    def layer_gradient(self, path: str, op: str, tensors: Sequence[Reading], stack: Stack) -> None:
        self._work(
            Site(Kind.GRADIENT, op, Phase.BACKWARD, (), stack, path, derived=True), tensors, Given(), Keep.VALUES
        )

    def look(self, what: str, tensors: Sequence[Reading], stack: Stack) -> None:
        """`what` is "state", "parameters", "gradients", or "step" for the parameters after an update."""
        look, holds, phase, keep = _LOOKS[what]
        if look is Look.MODEL and not self._set_up and not self._recorder.steps.number:
            phase = Phase.SETUP
        held = [self._sourced(tensor._replace(slot=tensor.slot._replace(holds=holds))) for tensor in tensors]
        self._emit(Site(Kind.STATE, look, phase, stack=stack, settings=self.settings, tags=_TAGS), held, keep)

    def config(self, values: Mapping[str, Setting], stack: Stack) -> None:
        readings, arguments = given((), values, Holds.HYPERPARAMETER)
        site = Site(Kind.STATE, Look.OPTIMIZER, Phase.OPTIMIZER, stack=stack, arguments=arguments, tags=_TAGS)
        self._emit(site, readings, Keep.NOTHING)

    def _work(self, site: Site, tensors: Sequence[Reading], inputs: Given, keep: Keep) -> None:
        self._set_up = True
        site = site._replace(arguments=inputs.arguments, settings=self.settings, tags=_TAGS)
        self._emit(site, [*map(self._sourced, inputs.readings), *tensors], keep)

    def _sourced(self, reading: Reading) -> Reading:
        if reading.source != NO_EVENT or reading.slot.role is Role.SCALAR:
            return reading
        return reading._replace(source=self._writers.get(_identity(reading), NO_EVENT))

    def _emit(self, site: Site, readings: Sequence[Reading], keep: Keep) -> None:
        index = self._recorder.emit(site, readings, keep=keep)
        if len(self._writers) > _REMEMBERED_TENSORS:
            self._writers = dict(list(self._writers.items())[-_REMEMBERED_TENSORS // 2 :])
        for reading in readings:
            if reading.slot.role is Role.OUTPUT and reading.slot.note is Note.NONE:
                self._writers.pop(_identity(reading), None)  # so that the order is that of the last use
                self._writers[_identity(reading)] = index


def _identity(reading: Reading) -> tuple[object, ...]:
    return reading.digest, reading.slot.dtype, reading.slot.shape
