"""The data follows what a folder lists, or the order in which a pool finishes its work."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.edits import KeepOrder, SortListing
from bisect_repro.diagnosis.evidence import data_changes
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.evidence.through_python import entry_points, link_to
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.remedy import Remedy, rewrite
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import THROUGH_PYTHON, Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Stack
from bisect_repro.trace.notes import FinishingOrder, Listing
from bisect_repro.trace.reader import Reader

_IN_ORDER = {
    "imap_unordered": "Use imap, which keeps the order, in place of imap_unordered at {}.",
    "as_completed": "Loop over the futures themselves, in place of as_completed at {}.",
}


class ListedApart(NamedTuple):
    a: Listing
    b: Listing

    @property
    def same_files(self) -> bool:
        return self.a.members == self.b.members

    @property
    def fix(self) -> str:
        return f"Wrap the listing at {wording.line(self.a.stack)} in sorted()."

    def remedies(self) -> tuple[Remedy, ...]:
        if self.a.size != self.b.size:  # else made-up parts of the names may be all that differs
            return ()
        name = f"a sorted listing at {wording.line(self.a.stack)}"
        return (rewrite(Cause.DATA, name, SortListing(self.a.stack[0][:2]), self.fix),)

    def tell(self, symptom: Symptom) -> Story:
        line = wording.line(self.a.stack)
        if self.same_files:
            listed = f"{line} lists the same {wording.count(self.a.size, 'name')} in both runs, in another order."
            evidence = [*opening(symptom), listed, "A folder's order depends on the file system and its history."]
            return Story("the data follows the order of a folder", evidence, [self.fix])
        counts = f"It has {wording.both(self.a.size, self.b.size)}." if self.a.size != self.b.size else ""
        evidence = [*opening(symptom), f"The folder that {line} lists holds other names in each run. {counts}".strip()]
        fix = f"Give both runs the same files in the folder that {line} lists."
        return Story("a folder holds other files in each run", evidence, [fix])


@rule(*THROUGH_PYTHON)
def listing_differs(symptom: Symptom) -> Iterator[Hypothesis]:
    of_b = _listings_by_line(symptom.run("B"))
    for line, listings in _listings_by_line(symptom.run()).items():
        pairs = [ListedApart(a, b) for a, b in zip(listings, of_b.get(line, ()), strict=False) if a.order != b.order]
        if pairs:
            yield from _blame(symptom, pairs[0], pairs[0].a.stack)


def _listings_by_line(run: Reader) -> dict[tuple[str, ...], list[Listing]]:
    """Group listings by the text of their lines, since the script may have been edited between the runs."""
    by_line = defaultdict(list)
    for listing in run.noted.listings:
        by_line[tuple(frame.source for frame in listing.stack)].append(listing)
    return by_line


class CollectedAsFinished(NamedTuple):
    order: FinishingOrder

    @property
    def fix(self) -> str:
        fix = _IN_ORDER.get(self.order.call, "Collect the results at {} in a fixed order.")
        return fix.format(wording.line(self.order.stack))

    def remedies(self) -> tuple[Remedy, ...]:
        name = f"results in the order of their tasks at {wording.line(self.order.stack)}"
        return (rewrite(Cause.DATA, name, KeepOrder(self.order.stack[0][:2]), self.fix),)

    def tell(self, symptom: Symptom) -> Story:
        call, line = self.order.call, wording.line(self.order.stack)
        evidence = [*opening(symptom), f"{call} at {line} gives results as they finish, which varies from run to run."]
        return Story("the data follows the order in which a pool finishes", evidence, [self.fix])


@rule(*THROUGH_PYTHON)
def pool_keeps_no_order(symptom: Symptom) -> Iterator[Hypothesis]:
    for order in symptom.noted.finishing_orders:
        yield from _blame(symptom, CollectedAsFinished(order), order.stack)


def _blame(symptom: Symptom, facts: ListedApart | CollectedAsFinished, source: Stack) -> Iterator[Hypothesis]:
    """Propose a line that puts data in an outside order, with the support that its link to the symptom earns.

    Scripts list logs and checkpoints too, so a source counts only if its line reaches the symptom unsorted.
    """
    targets = entry_points(symptom)
    link = link_to(symptom, source, targets) if targets else Link.NONE
    if link <= Link.WEAK:
        return
    rearranged = data_changes.change_of(symptom).pattern in data_changes.REARRANGED
    if symptom.shape not in (Shape.FROM_OUTSIDE, Shape.OTHER_OUTPUT) or not (rearranged or link >= Link.TRACED):
        support = Support.REMOTE
    elif link is Link.AT_ORIGIN:
        support = Support.CONSISTENT
    else:
        support = Support.GUESSED
    yield Hypothesis(
        Cause.DATA,
        support,
        facts,
        origin=source,
        subject="order",
        remedies=facts.remedies(),
        link=link.by_names_alone,
        sign=Sign.OUTSIDE_ORDER,
        independent=True,
    )


RULES = (listing_differs, pool_keeps_no_order)
