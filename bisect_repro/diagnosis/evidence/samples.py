"""Follows a batch that differs into its loader: to the sample, and the function whose result first differs."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.evidence import data_changes
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.events import Event, Role, Stack
from bisect_repro.trace.notes import Fetch, Stage
from bisect_repro.trace.reader import Reader


class Begins(Enum):
    IN_SAMPLER = auto()
    IN_SAMPLE = auto()
    IN_COLLATOR = auto()


class InLoader(NamedTuple):
    begins: Begins
    a: Fetch
    b: Fetch
    position: int = 0  # of the sample in the batch
    stage: Stage | None = None

    @property
    def stack(self) -> Stack:
        """The user's line that is closest to where it begins."""
        if self.begins is Begins.IN_COLLATOR:
            return self.a.collator_at
        return self.stage.stack if self.stage else ()

    def sentences(self) -> list[str]:
        if self.begins is Begins.IN_COLLATOR:
            where = f" at {wording.line(self.stack)}" if self.stack else ""
            return [f"The samples of this batch agree. The collator, {self.a.collator}{where}, makes them differ."]
        if self.begins is Begins.IN_SAMPLER:
            indices = wording.both(self.a.indices[self.position], self.b.indices[self.position])
            return [f"The loader picks other samples: position {self.position} of the batch has index {indices}."]
        index = f", which is index {self.a.indices[self.position]} of the data set" if self._has_index else ""
        lines = [f"The first sample that differs is at position {self.position} of the batch{index}."]
        if self.stage:
            where = f", at {wording.line(self.stage.stack)}" if self.stage.stack else ""
            lines.append(f"It first differs in what {self.stage.name} returns{where}.")
        return lines

    @property
    def _has_index(self) -> bool:
        return len(self.a.indices) == len(self.a.samples) == len(self.b.indices)


def in_loader(symptom: Symptom) -> InLoader | None:
    """Where in its loader a batch begins to differ.

    Returns None unless the symptom is data from a loader, and both runs noted how that batch was made.
    """
    if symptom.shape is not Shape.FROM_OUTSIDE:
        return None
    batch = data_changes.differing_batch(symptom)
    if batch is None:
        return None
    a, b = _fetch_of(symptom.run(), batch.a), _fetch_of(symptom.run("B"), batch.b)
    if a is None or b is None or len(a.samples) != len(b.samples) or not a.samples:
        return None
    if (position := _first_difference(a.indices, b.indices)) is not None:
        return InLoader(Begins.IN_SAMPLER, a, b, position)
    if (position := _first_differing_sample(a, b)) is not None:
        return InLoader(Begins.IN_SAMPLE, a, b, position, _first_differing_stage(a, b, position))
    every_sample_was_read = all(map(any, a.samples))
    return InLoader(Begins.IN_COLLATOR, a, b) if every_sample_was_read else None


def _fetch_of(run: Reader, batch: Event) -> Fetch | None:
    return run.noted.fetch_of({operand.digest for operand in batch.of_role(Role.OUTPUT)})


def _first_differing_sample(a: Fetch, b: Fetch) -> int | None:
    """The position of the first sample whose numbers differ or, if there is none, whose text does."""
    position = _first_difference([numbers for numbers, _ in a.samples], [numbers for numbers, _ in b.samples])
    return _first_difference(a.samples, b.samples) if position is None else position


def _first_difference(a: Sequence[object], b: Sequence[object]) -> int | None:
    return next((place for place, (first, second) in enumerate(zip(a, b, strict=False)) if first != second), None)


def _first_differing_stage(a: Fetch, b: Fetch, position: int) -> Stage | None:
    # A data set that makes all the samples of a batch in one call does not show where one ends.
    made_together = not any(stage.sample for stage in a.stages)
    of_a, of_b = ([stage for stage in each.stages if made_together or stage.sample == position] for each in (a, b))
    for first, second in zip(of_a, of_b, strict=False):
        if first.name != second.name:  # one run took another branch, so the next that both return tells
            return _first_to_differ_by_name(of_a, of_b)
        if first.digest != second.digest:
            return first
    return None


def _first_to_differ_by_name(of_a: list[Stage], of_b: list[Stage]) -> Stage | None:
    names, results = {stage.name for stage in of_b}, {(stage.name, stage.digest) for stage in of_b}
    return next((stage for stage in of_a if stage.name in names and (stage.name, stage.digest) not in results), None)
