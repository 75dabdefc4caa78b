"""Chooses the comparisons that need all the ranks of both runs at once."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from bisect_repro.analysis import missing
from bisect_repro.analysis.outcome import Gather, Outcome, Progress, diagnose_by_name, not_lined_up
from bisect_repro.comparison.inheritance import find_inheritance
from bisect_repro.comparison.pieces.named import NamedRuns
from bisect_repro.comparison.pieces.recognising import have_other_layouts
from bisect_repro.comparison.pieces.runs import OwnCalls, PieceRuns
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.diagnosis import wording
from bisect_repro.errors import NotComparableError
from bisect_repro.trace.events import Missing
from bisect_repro.trace.reader import Reader

Files = Mapping[int, Path]


def diagnose_layouts(
    a: Files, b: Files, tolerance: Tolerance | None, progress: Progress, gather: Gather | None
) -> Outcome | None:
    """None if the runs are to be compared rank by rank."""
    first_a, first_b = a[min(a)], b[min(b)]
    if len(a) == len(b) and not (tolerance and (len(a) > 1 or tolerance.only or tolerance.is_of_one_run)):
        return None
    with ExitStack() as opened:
        leads = [opened.enter_context(Reader(file)) for file in (first_a, first_b)]
        if tolerance is None:
            return _of_other_sizes(*leads) if leads[0].ranks != leads[1].ranks else None
        ranks_a, ranks_b = (
            [lead, *(opened.enter_context(Reader(files[rank])) for rank in files if lead.rank < rank < lead.ranks)]
            for lead, files in zip(leads, (a, b), strict=True)
        )
        if tolerance.only:
            return diagnose_by_name(NamedRuns(ranks_a, ranks_b, tolerance.only), tolerance, progress, gather)
        if tolerance.is_of_one_run:
            return diagnose_by_name(OwnCalls(ranks_a), tolerance, progress, gather)
        if leads[0].ranks == leads[1].ranks and not (len(a) == len(b) and have_other_layouts(ranks_a, ranks_b)):
            return None
        if lacking := next((ranks for ranks in (ranks_a, ranks_b) if len(ranks) < ranks[0].ranks), None):
            text = f"Only {len(lacking)} of the {lacking[0].ranks} ranks' captures are beside {lacking[0].path}."
            return not_lined_up(
                Runs(leads[0], leads[1]), missing.entry(Missing.LAYOUT, f"{text} Put them in one folder.")
            )
        if (inheritance := find_inheritance(*leads)) and inheritance.offset:
            raise NotComparableError("One run resumes the other on another number of ranks. Compare them with --only.")
        return diagnose_by_name(PieceRuns(ranks_a, ranks_b), tolerance, progress, gather)


def _of_other_sizes(a: Reader, b: Reader) -> Outcome:
    ranks = wording.both(a.ranks, b.ranks)
    text = f"The number of ranks is {ranks}, so their bits need not agree. Compare them with --tolerant."
    return not_lined_up(Runs(a, b), missing.entry(Missing.LAYOUT, text))
