"""Lines up two captures, and refuses those that cannot be compared."""

from bisect_repro.analysis import paired_names
from bisect_repro.comparison.inheritance import Inheritance, find_inheritance
from bisect_repro.comparison.joined_steps import join_all_calls, join_dry_update, join_extra_calls, makes_updates
from bisect_repro.comparison.names import NameMap
from bisect_repro.comparison.pieces.recognising import overlap_if_cut_otherwise
from bisect_repro.comparison.pieces.runs import PieceRuns
from bisect_repro.comparison.ports import PortRuns, are_different_frameworks
from bisect_repro.comparison.refactors import RefactorRuns, are_two_programs
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import LOOKS, has_model
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.errors import NotComparableError
from bisect_repro.trace.events import Kind, Look, Role, bare_path
from bisect_repro.trace.reader import Reader


def line_up(
    a: Reader, b: Reader, offset: int | None, tolerance: Tolerance | None = None
) -> tuple[Runs, Inheritance | None]:
    """Choose how the steps and events of two captures pair, or refuse captures that cannot be compared."""
    if a.is_from_before_masks != b.is_from_before_masks:
        older, newer = (a, b) if a.is_from_before_masks else (b, a)
        newer.redact_like(older)
    if tolerance and (tolerance.names is not None or are_different_frameworks(a, b) or are_two_programs(a, b)):
        names = tolerance.names
        port = RefactorRuns(a, b, offset or 0) if names is None else PortRuns(a, b, offset or 0, NameMap(names))
        _check_comparable(port)
        paired_names.check_names(port)
        return port, None
    if a.looks_at_results != b.looks_at_results:  # one is of the first format
        newer = a if a.looks_at_results else b
        newer.count_steps_as_format_1()
    join_dry_update(a, b)
    inheritance = find_inheritance(a, b)
    if offset is None:
        offset = inheritance.offset if inheritance else 0
    if tolerance and not offset and overlap_if_cut_otherwise(a, b):
        pieces = PieceRuns([a], [b])
        _check_comparable(pieces)
        _check_related(pieces)
        return pieces, None
    if not offset:
        join_extra_calls(a, b)
    elif inheritance and offset == inheritance.offset and not makes_updates(heir := a if offset < 0 else b):
        join_all_calls(heir)
    runs = Runs(a, b, offset)
    _check_comparable(runs)
    _check_related(runs)
    return runs, inheritance


def _check_comparable(runs: Runs) -> None:
    if runs.a.mask != runs.b.mask:
        raise NotComparableError(
            f"{(runs.a if runs.a.mask else runs.b).path} comes from a bundle without values. Its digests "
            "are masked, so it compares only with the other capture of that bundle. "
            "A bundle made with --include-values has no such limit."
        )
    for run in (runs.a, runs.b):
        if not run.count:
            raise NotComparableError(f"{run.path} holds no events, so there is nothing to compare.")
    if not any(runs.a.wants_step(step) and runs.b.wants_step(step - runs.offset) for step in runs.steps):
        spans = [_span(run) for run in (runs.a, runs.b)]
        raise NotComparableError(
            f"The captures share no step: {spans[0]}, and {spans[1]}. Use --step-offset to line them up."
        )


def _span(run: Reader) -> str:
    steps = list(filter(run.wants_step, run.steps))
    return f"{run.path} has steps {min(steps)} to {max(steps)}" if steps else f"{run.path} reached no chosen step"


def _check_related(runs: Runs) -> None:
    frameworks = [run.advice.framework for run in (runs.a, runs.b)]
    if all(frameworks) and frameworks[0] != frameworks[1]:
        raise NotComparableError(
            f"{runs.a.path} and {runs.b.path} come from different frameworks, which never agree bit for bit. "
            "Compare them with --tolerant."
        )
    names = [_named_tensors(run) for run in (runs.a, runs.b)]
    lines = [{frame.source for site in run.sites for frame in site.stack[:1]} for run in (runs.a, runs.b)]
    if all(names) and names[0].isdisjoint(names[1]) and len(lines[0] & lines[1]) < min(map(len, lines)) / 2:
        raise _unrelated(runs)


def _named_tensors(run: Reader) -> set[object]:
    looks = [site for site in run.sites if site.kind is Kind.RECORD or site.op in (Look.MODEL, Look.UPDATE)]
    return {(bare_path(slot.name), slot.shape) for site in looks for slot in site.slots if slot.role is Role.OUTPUT}


def check_something_was_paired(runs: Runs) -> None:
    """Refuse two finished runs that have no work in common, since agreement must rest on something."""
    if not (runs.a.finished and runs.b.finished):
        return
    if runs.a.has_output and runs.b.has_output and not (runs.a.has_work and runs.b.has_work):
        return  # it must then rest on their output
    kinds = (*LOOKS, Kind.STATE) if has_model(runs) else set(Kind) - {Kind.SEED, Kind.DRAW}
    if not any(any(runs.pairs(step, *kinds)) for step in runs.steps) and not all(map(runs.agree_at, runs.steps)):
        raise _unrelated(runs)


def _unrelated(runs: Runs) -> NotComparableError:
    return NotComparableError(
        f"{runs.a.path} and {runs.b.path} share no layer, weight or recorded tensor. "
        "They seem to come from unrelated programs. If one is a refactor or a port of the other, compare them with "
        "--tolerant, which pairs layers by their weights and values, or pair their names with --map."
    )
