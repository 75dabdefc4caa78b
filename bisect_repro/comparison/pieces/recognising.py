"""Whether two runs cut one computation differently, so that their events cannot be paired one by one."""

from collections.abc import Sequence

from bisect_repro.comparison.pieces.calls import main_argument, read_calls, shares_of_calls
from bisect_repro.comparison.pieces.overlap import Overlap, overlap_of
from bisect_repro.comparison.pieces.runs import trains
from bisect_repro.trace.events import Holds, Kind, Look, Operand, bare_path
from bisect_repro.trace.reader import Reader


def have_other_layouts(ranks_a: Sequence[Reader], ranks_b: Sequence[Reader]) -> bool:
    """For runs with the same number of ranks: whether those hold other shards, or are dealt the same rows otherwise."""
    a, b = ranks_a[0], ranks_b[0]
    own, other = _trained_shapes(a), _trained_shapes(b)
    has_stages = own != _trained_shapes(ranks_a[-1]) or other != _trained_shapes(ranks_b[-1])
    if own != other and (has_stages or own.keys() == other.keys()):
        return True
    first_a, first_b = _first_batch(a), _first_batch(b)
    if first_a is None or first_b is None or first_a[1].digest == first_b[1].digest:
        return False
    overlap = _overlap(ranks_a, ranks_b, [first_a[0]], [first_b[0]])
    return overlap is not None and overlap.is_whole


def _trained_shapes(run: Reader) -> dict[str | None, tuple[int, ...]]:
    slots = [slot for site in run.sites if site.op in (Look.UPDATE, Look.FINAL) for slot in site.slots]
    return {bare_path(slot.name): slot.shape for slot in slots if slot.holds is Holds.PARAMETER}


def overlap_if_cut_otherwise(a: Reader, b: Reader) -> Overlap | None:
    """The rows or tokens that two processes share, if they give those to the model in other batches or calls.

    Training must share all of its first step's, since any further row changes the weights.
    """
    first_a, first_b = _first_batch(a), _first_batch(b)
    if first_a is None or first_b is None:
        return None
    has_other_shapes = first_a[1].slot.shape != first_b[1].slot.shape
    if trains(a) or trains(b):
        overlap = _overlap([a], [b], [first_a[0]], [first_b[0]]) if has_other_shapes else None
        is_shared = overlap is not None and overlap.is_whole and first_a[0] == first_b[0]
    else:
        may_be_tokens = "int" in first_a[1].slot.dtype
        overlap = _overlap([a], [b], list(a.steps), list(b.steps)) if has_other_shapes or may_be_tokens else None
        is_shared = overlap is not None and bool(overlap.matches)
    if overlap is None or not is_shared:
        return None
    return overlap if not overlap.is_cut_alike or any(match.part_ways for match in overlap.matches) else None


def _overlap(a: Sequence[Reader], b: Sequence[Reader], steps_a: list[int], steps_b: list[int]) -> Overlap | None:
    calls = read_calls(shares_of_calls(a, steps_a), shares_of_calls(b, steps_b))
    return overlap_of(*calls) if calls else None


def _first_batch(run: Reader) -> tuple[int, Operand] | None:
    if not run.sites_of(Kind.INPUT).any():
        return None
    entry = next((event for step in run.steps for event in run.events(step, Kind.INPUT)), None)
    argument = main_argument(entry) if entry else None
    return (entry.step, argument) if entry and argument else None
