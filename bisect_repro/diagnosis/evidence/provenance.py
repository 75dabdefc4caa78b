"""Ties one line's result to another line, where the value passes through plain Python and no op leads back."""

from enum import IntEnum

from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Root, Tracer
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan
from bisect_repro.trace.events import Kind, Role, Stack, Tag
from bisect_repro.trace.notes import Reach
from bisect_repro.trace.reader import Reader


class Link(IntEnum):
    """How well one line's result is tied to another line."""

    NONE = 0
    WEAK = 1  # only through text, or by being passed to the same call
    UNKNOWN = 2  # it goes where the source was not followed
    TRACED = 3  # assignments, arguments and conditions in the source lead there
    SAME_LINE = 4  # it was made while that line ran
    AT_ORIGIN = 5  # it was made by the statement at which the recorded statements show that the difference began

    @property
    def by_names_alone(self) -> "Link":
        """The link from a line whose result is only supposed to differ. That it shares a line then shows no more."""
        return self if self is Link.AT_ORIGIN else min(self, Link.TRACED)


def link_between(run: Reader, source: Stack, target: Stack, *, as_text: bool = False) -> Link:
    """With `as_text`, the target prints or writes, so it is enough that text made from the value gets there."""
    if not source or not target:
        return Link.UNKNOWN
    if source[0][:2] == target[0][:2]:
        return Link.SAME_LINE
    best = Link.NONE
    for frame in source:  # a value that is returned goes on from the caller's line
        reach = run.noted.reaches.get((frame.file, frame.line))
        if reach is None:
            return max(best, Link.UNKNOWN)
        if as_text and not (reach.shown | reach.weakly).isdisjoint(_lines_in(frame.file, target)):
            return Link.TRACED
        best = max(best, _link_within_file(frame.file, reach, target))
        if not reach.returned:
            break
    return best


def _link_within_file(file: str, reach: Reach, target: Stack) -> Link:
    lines = _lines_in(file, target)
    if not reach.lines.isdisjoint(lines) or not reach.in_arguments.isdisjoint(_lines_in(file, target[:1])):
        return Link.TRACED
    if reach.leaves_file or (reach.exported and target[0].file != file):
        return Link.UNKNOWN
    return Link.NONE if reach.weakly.isdisjoint(lines) else Link.WEAK


def _lines_in(file: str, stack: Stack) -> list[int]:
    return [frame.line for frame in stack if frame.file == file]


def behind_round_trips(runs: Runs, scan: Scan, root: Root) -> tuple[Root, bool]:
    """Follow a root back through NumPy or Python, to the tensor that already differed when it left.

    Also returns whether any part of that way is known only from names in the source.
    """
    by_name = False
    while left := _where_it_left(runs, scan, root):
        roots = Tracer(runs).roots(left)
        if not roots:
            break
        by_name |= not _came_back_unchanged(left, root.pair) and left.a.site.stack[:1] != root.pair.a.site.stack[:1]
        root = min(roots, key=lambda found: found.order)
    return root, by_name


def _where_it_left(runs: Runs, scan: Scan, root: Root) -> Pair | None:
    """The latest earlier op whose differing result may be what comes in at the root."""
    back = root.pair
    comes_from_python = back.kind is Kind.ENTRY or (back.kind is Kind.OP and back.differing(Role.SCALAR))
    if root.fork or not comes_from_python:
        return None
    differed = [pair for each in scan.aside.values() for pair in (each.first, each.latest)]
    for pair in sorted(differed, key=lambda pair: pair.a.index, reverse=True):
        if pair.a.index >= back.a.index or pair.kind not in (Kind.OP, Kind.CALL) or not pair.differing(Role.OUTPUT):
            continue
        if Tag.ESTIMATOR in pair.a.site.tags and pair.differing(Role.INPUT):
            continue  # it only passes on a difference in the data, which the rows of a batch describe better
        if _came_back_unchanged(pair, back):
            return pair
        # The indices that a library draws are left to the rules, which describe the rows and the loader too.
        left_by_user = Tag.LEAVES in pair.a.site.tags and not pair.a.site.via
        if left_by_user and link_between(runs.a, pair.a.site.stack, back.a.site.stack) >= Link.TRACED:
            return pair
    return None


def _came_back_unchanged(left: Pair, back: Pair) -> bool:
    went = {(out.a.digest, out.b.digest) for out in left.differing(Role.OUTPUT)}
    came = {(both.a.digest, both.b.digest) for both in back.operands if both.differ}
    return back.kind is Kind.ENTRY and not went.isdisjoint(came)
