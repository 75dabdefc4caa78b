"""The outputs of each layer, at the rows and tokens that both runs have."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bisect_repro.comparison.pieces.assembly import Joined, fit
from bisect_repro.comparison.pieces.calls import Call, Share
from bisect_repro.comparison.pieces.names import Names
from bisect_repro.comparison.pieces.overlap import Overlap
from bisect_repro.comparison.pieces.parts import Piece
from bisect_repro.comparison.pieces.rows import at_shared_places
from bisect_repro.comparison.pieces.tensors import Tensor
from bisect_repro.trace.events import Event, Note, Role, bare_path

ByCall = dict[Call, list[Piece]]
_WITHIN_A_MODEL = (Joined.COPIES, Joined.SUM)  # a layer that is cut along its inputs gives each rank a partial sum


@dataclass
class LayerTensors:
    tensors: list[Tensor] = field(default_factory=list)
    left_out: set[str] = field(default_factory=set)  # layers of which no output could be compared
    has_outputs: bool = False  # the model's own output was compared, for every sequence


def tensors_at(
    overlap: Overlap, name: str, by_call: Mapping[Call, Sequence[Piece]], *, decides: bool
) -> Iterator[Tensor]:
    for a, b in at_shared_places(overlap, by_call):
        if found := fit(a.parts, b.parts, (Joined.COPIES,) if decides else _WITHIN_A_MODEL):
            yield Tensor(name, found, {"A": a.pieces, "B": b.pieces}, decides, a.numbers, by_call)


def layer_tensors(overlap: Overlap, names: Names) -> LayerTensors:
    """In the order in which run A computes them."""
    outputs: dict[tuple[str, int, int, str], ByCall] = defaultdict(lambda: defaultdict(list))
    outermost: dict[str, set[str]] = {"A": set(), "B": set()}
    layers: dict[str, set[str]] = {"A": set(), "B": set()}
    for side in "AB":
        for call in overlap.shared_calls(side):
            for share in call.shares:
                by_name = _layers_by_name(share, names)
                layers[side].update(by_name)
                outermost[side].update(
                    [] if share.is_passed_on else [names.of(share.run, share.layers[-1].site.module)]
                )
                for key, piece in _outputs(share, by_name):
                    outputs[key][call].append(piece)
    found, compared = LayerTensors(), set()
    decided: set[int] = set()
    is_whole_model = (outermost["A"] | outermost["B"]).__contains__
    for (layer, _, _, name), by_call in sorted(outputs.items(), key=lambda item: is_whole_model(item[0][0])):
        call, pieces = next(iter(by_call.items()))
        is_a_cache = call.are_tokens and len(pieces[0].shape) > 3
        for tensor in tensors_at(overlap, name, by_call, decides=is_whole_model(layer) and not is_a_cache):
            found.tensors.append(tensor)
            compared.add(layer)
            decided.update(overlap.match_numbers[tensor.numbers].tolist() if tensor.decides else ())
    found.left_out = (layers["A"] & layers["B"]) - compared
    found.has_outputs = 0 < len(decided) == len(overlap.matches)
    return found


def _layers_by_name(share: Share, names: Names) -> dict[str, list[Event]]:
    """Without a wrapper's inner layer, which is the wrapper's own once more, and without what a stage hands on."""
    by_name = defaultdict(list)
    for layer in share.layers:
        path = layer.site.module or ""
        is_wrapped = bool(path) and not bare_path(path.rpartition(".")[2]) and layer is not share.layers[-1]
        if not is_wrapped and (bare_path(path) or not share.is_passed_on):
            by_name[names.of(share.run, path)].append(layer)
    return by_name


def _outputs(share: Share, by_name: dict[str, list[Event]]) -> Iterator[tuple[tuple[str, int, int, str], Piece]]:
    """A layer that runs another number of times, as an expert may, gets other keys."""
    for name, events in by_name.items():
        for number, event in enumerate(events):
            for operand in event.of_role(Role.OUTPUT):
                if operand.slot.shape and operand.slot.note is Note.NONE:
                    yield (name, number, len(events), operand.slot.name), Piece(share.run, event, operand)


def output_gradient(overlap: Overlap) -> Tensor | None:
    """The gradient with which the backward pass enters the model."""
    by_call: ByCall = defaultdict(list)
    for call in overlap.by_call:
        for share in (each for each in call.shares if not each.is_passed_on):
            first = next((each for each in share.gradients() if each.operands[0].slot.shape), None)
            by_call[call] += [Piece(share.run, first, first.operands[0])] if first else []
    return next(tensors_at(overlap, "", {call: each for call, each in by_call.items() if each}, decides=True), None)
