"""Values that enter from outside differ, and nothing recorded says why."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.comparison.rows import Pattern
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import data_changes
from bisect_repro.diagnosis.evidence.draws import has_traced_draw
from bisect_repro.diagnosis.evidence.samples import in_loader
from bisect_repro.diagnosis.evidence.through_python import origin_of
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import after_loader_fix, how_rows_differ, missing_parts, opening
from bisect_repro.diagnosis.remedy import from_recipe
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Kind
from bisect_repro.trace.facts import Fact

_VALUES_DIFFER = "the values that enter the run differ"
_SUMMARIES = {
    Pattern.REORDERED: "the same rows arrive in another order",
    Pattern.MOVED: "the same rows arrive in other batches",
    Pattern.COLUMNS: "the same columns arrive in another order",
    Pattern.RELABELLED: "the same classes have other numbers",
    Pattern.RESHAPED: "the data has another shape or type",
}
_FIXES = {
    Pattern.REORDERED: (
        "Find what puts the rows in this order, such as a query, a dict or work done in parallel, and fix that order."
    ),
    Pattern.MOVED: ("Find what puts the rows in this order and into batches, and make it the same in both runs."),
    Pattern.COLUMNS: "Fix the order in which the columns are listed.",
    Pattern.RELABELLED: "Number the classes from a sorted list.",
}


class DataDiffers(NamedTuple):
    pattern: Pattern

    def tell(self, symptom: Symptom) -> Story:
        evidence = opening(symptom) if symptom.shape is Shape.FROM_OUTSIDE else how_rows_differ(symptom)
        general = f"Find what {wording.line(symptom.stack)} reads, and make it the same in both runs."
        if origin := origin_of(symptom):
            general = f"Find what {wording.line(origin.stack)} reads, and make it the same in both runs."
        elif (inside := in_loader(symptom)) and inside.stack:
            function = inside.stage.name if inside.stage else inside.a.collator
            general = f"Find what {function} at {wording.line(inside.stack)} reads, and make it the same in both runs."
        elif symptom.fork:
            lines = wording.listing(wording.line(writer.site.stack) for writer in symptom.writers.values())
            general = f"Have both runs take this tensor from the same place. It comes from {lines}."
        fix = after_loader_fix(symptom, _FIXES.get(self.pattern, general))
        return Story(_SUMMARIES.get(self.pattern, _VALUES_DIFFER), evidence, [fix])


class OtherParts:
    def tell(self, symptom: Symptom) -> Story:
        name = symptom.op
        fix = f"Find what decides the keys or the length of {name} at {wording.line(symptom.stack)}."
        return Story(f"{name} has other parts in each run", missing_parts(symptom), [fix])


@rule(Shape.FROM_OUTSIDE)
def enters_from_outside(symptom: Symptom) -> Iterator[Hypothesis]:
    if symptom.by_hand and symptom.operands is None:
        yield Hypothesis(Cause.DATA, Support.BARE, OtherParts())
        return
    pattern = data_changes.change_of(symptom).pattern
    noticed, root = symptom.scan.noticed, symptom.pair
    # What enters after the model has shown a difference may have been computed from the model.
    before_the_model = root.kind is Kind.ENTRY and noticed is not None and root.a.index < noticed.a.index
    facts = DataDiffers(pattern)
    inside = in_loader(symptom)
    began = origin_of(symptom)
    origin = began.stack if began else (inside and inside.stack) or symptom.stack
    yield Hypothesis(Cause.DATA, Support.BARE, facts, origin, pattern, independent=before_the_model)


@rule(Shape.UNTRACED)
def record_is_rearranged(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect the data when a value that the script recorded as a result has the same rows in another order."""
    if not symptom.by_hand or symptom.kind is not Kind.RECORD:
        return
    pattern = data_changes.change_of(symptom).pattern
    if pattern in data_changes.REARRANGED:
        partial = pattern is not Pattern.REORDERED
        yield Hypothesis(Cause.DATA, Support.BARE, DataDiffers(pattern), symptom.stack, pattern, partial=partial)


class UnorderedPipeline:
    def tell(self, symptom: Symptom) -> Story:
        unordered = "Its dataset has a parallel stage and deterministic=False, so elements arrive as they finish."
        fix = [*symptom.advice.fix(Topic.PARALLEL_STAGE), "Or drop deterministic=False."]
        return Story("the data pipeline yields its elements in no fixed order", ["The batch differs.", unordered], fix)


@rule(*AT_A_ROOT)
def pipeline_keeps_no_order(symptom: Symptom) -> Iterator[Hypothesis]:
    batch = symptom.pair
    if batch.kind is not Kind.BATCH or batch.a.setting(Fact.ORDERED) is not False or has_traced_draw(symptom):
        return
    recipes = symptom.advice.recipes(Topic.PARALLEL_STAGE)
    remedies = tuple(from_recipe(Cause.DATA, recipe) for recipe in recipes)
    yield Hypothesis(
        Cause.DATA, Support.CONSISTENT, UnorderedPipeline(), subject=Topic.PARALLEL_STAGE, remedies=remedies
    )


RULES = (enters_from_outside, record_is_rearranged, pipeline_keeps_no_order)
