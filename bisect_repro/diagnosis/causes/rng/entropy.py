"""Chance that no seed covers: `uuid`, `os.urandom`, `secrets`, and the clock taken for a seed."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import data_changes
from bisect_repro.diagnosis.evidence.provenance import Link, link_between
from bisect_repro.diagnosis.evidence.through_python import entry_points, link_to
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import THROUGH_PYTHON, Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Stack
from bisect_repro.trace.notes import EntropyUse

_ASKS_THE_SYSTEM = re.compile(r"uuid|urandom|secrets|token_|SystemRandom")


class FromTheSystem(NamedTuple):
    use: EntropyUse

    def tell(self, symptom: Symptom) -> Story:
        call, line = self.use.call, wording.line(self.use.stack)
        evidence = [
            *opening(symptom),
            f"{call} at {line} takes its value from the operating system, whatever the seed.",
        ]
        fix = f"At {line}, use a counter or a seeded generator in place of {call}."
        if not _is_written_there(self.use):
            fix = f"Seed what {line} calls, so that it has no need of {call}."
        return Story(f"the data depends on {call}", evidence, [fix])


def _is_written_there(use: EntropyUse) -> bool:
    """Otherwise a library makes the call for that line."""
    return bool(use.stack) and _ASKS_THE_SYSTEM.search(use.stack[0].source) is not None


@rule(*THROUGH_PYTHON)
def entropy_reaches_the_data(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect a line that takes random bytes from the system, if the source leads from it to the symptom.

    Scripts name their runs with a uuid too. That is done once, and the name goes on only as text.
    """
    targets = entry_points(symptom)
    for use in symptom.noted.entropy_uses:
        if symptom.output and use.call.startswith("uuid") and not use.is_repeated:
            continue  # the run's name is printed and saved beside its results
        if symptom.runs.trail and not _is_written_there(use):
            continue  # the statements name that library
        link = link_to(symptom, use.stack, targets)
        if link >= Link.TRACED or (link > Link.NONE and use.is_repeated and _may_key_the_rows(symptom)):
            yield Hypothesis(
                Cause.RNG,
                Support.GUESSED,
                FromTheSystem(use),
                origin=use.stack,
                subject=use.call,
                link=link.by_names_alone,
                sign=Sign.SYSTEM_ENTROPY,
            )


def _may_key_the_rows(symptom: Symptom) -> bool:
    if symptom.shape is not Shape.FROM_OUTSIDE:
        return False
    return data_changes.change_of(symptom).pattern in data_changes.REARRANGED


def source_of_seed(symptom: Symptom, seeded_at: Stack) -> list[str]:
    """The evidence that a seed was taken from the system or the clock, if the source leads from there to its line."""
    run = symptom.run()
    sources = [(f"{use.call} at {wording.line(use.stack)}", use.stack) for use in run.noted.entropy_uses]
    sources += [
        (f"the clock or the process's id, read at {wording.line((line,))}", (line,)) for line in run.noted.clocks
    ]
    links = {what: link_between(run, stack, seeded_at) for what, stack in sources}
    best = max(links, key=links.__getitem__, default=None)
    if best is None or links[best] < Link.TRACED:
        return []
    return [f"By the names in the source, the seed comes from {best}."]


RULES = (entropy_reaches_the_data,)
