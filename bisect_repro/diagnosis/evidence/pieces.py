"""Questions about an error between runs that cut one computation differently."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.pieces.overlap import Overlap
from bisect_repro.comparison.pieces.runs import Step
from bisect_repro.comparison.pieces.tensors import Tensor
from bisect_repro.comparison.pieces.tokens import errors_by_row, in_sequences, scores_among
from bisect_repro.comparison.regions import work_behind
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import NO_EVENT, Event, Holds, Kind, Look, Role, Stack


class Beyond(NamedTuple):
    """The first tensor that is beyond the limit, as it was put together."""

    tensor: Tensor
    step: Step
    limit: float
    side: str  # the run that is cut into more pieces

    @property
    def overlap(self) -> Overlap | None:
        return self.step.overlap

    @property
    def is_a_gradient(self) -> bool:
        return self.tensor.pieces["A"][0].operand.slot.holds is Holds.GRADIENT

    def failing(self, tensor: Tensor | None = None) -> Array:
        """The shared positions at which a layer's output is beyond the limit."""
        tensor = tensor or self.tensor
        return np.zeros(0, np.intp) if tensor.numbers is None else tensor.numbers[errors_by_row(tensor) > self.limit]

    def earlier_layers(self) -> Iterator[Tensor]:
        """The latest first."""
        tensors = self.step.layers.tensors
        return reversed(tensors[: tensors.index(self.tensor)] if self.tensor in tensors else [])


def beyond_the_limit(symptom: Symptom) -> Beyond | None:
    runs, excess = symptom.rebatched, symptom.excess
    if runs is None or excess is None:
        return None
    measured = excess.measured
    step = runs.step(measured.pair.a.step)
    calls = {side: len(step.overlap.shared_calls(side)) if step.overlap else 0 for side in "AB"}
    side = max("BA", key=lambda each: (len(runs.ranks[each]), calls[each]))
    return Beyond(runs.tensor_behind(measured.pair, measured.operands), step, measured.limit, side)


def first_token_beyond(beyond: Beyond) -> tuple[int, int] | None:
    """The sequence and the position of the earliest token that differs there, if the model scores tokens."""
    failing, overlap = beyond.failing(), beyond.overlap
    is_inference = not beyond.step.results.by_look[Look.GRADIENTS]
    if overlap is None or not (is_inference and len(failing)) or not scores_among(overlap, beyond.step.layers.tensors):
        return None
    sequences, positions = in_sequences(overlap, failing)
    return int(sequences[positions.argmin()]), int(positions.min())


def line_of_the_loss(symptom: Symptom) -> Stack:
    """Where the run that is cut into more pieces works out its loss, if the error is in a gradient."""
    beyond = beyond_the_limit(symptom)
    if not (beyond and beyond.is_a_gradient and symptom.rebatched):
        return ()
    for run in symptom.rebatched.ranks[beyond.side]:
        for loss in run.events(beyond.tensor.pieces[beyond.side][0].event.step, Kind.LOSS):
            writer = loss.operands[0].source
            return (writer != NO_EVENT and run.event(writer).site.stack) or loss.site.stack
    return ()


def work_in_layer(symptom: Symptom) -> list[Event]:
    """Run A's ops between the layer whose output is beyond the limit, and those before it."""
    if symptom.kind is not Kind.LAYER or symptom.operands is None:
        return []
    layers = symptom.run().events(symptom.run().step_of(symptom.event.index), Kind.LAYER)
    earlier = [layer for layer in layers if layer.index < symptom.event.index]
    return work_behind(symptom.run(), symptom.operands.a.source, earlier)


def draw_in_layer(symptom: Symptom) -> Event | None:
    return next((op for op in work_in_layer(symptom) if op.of_role(Role.GENERATOR)), None)


def run_with_unmasked_padding(overlap: Overlap) -> str | None:
    """The letter of a run that gives the model padding, and no mask."""
    for match in overlap.matches:
        for side, own, other in (("A", match.a, match.b), ("B", match.b, match.a)):
            if own.is_unmasked and match.is_padded and len(own.values) > len(other.values):
                return side
    return None
