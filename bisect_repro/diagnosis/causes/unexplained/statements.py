"""The recorded statements show where a difference began. Why is a guess, unless another rule or an experiment says."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.comparison.statements.changes import Differs, how_it_differs
from bisect_repro.comparison.statements.origins import Origin
from bisect_repro.diagnosis import statement_words, wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.evidence.through_python import origin_of
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.knobs import knob_remedies
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import THROUGH_PYTHON, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Stack

_HASHES = re.compile(r"\b(set|frozenset|hash)\(")
_MOST_ADVISED = 2


class BeginsAt(NamedTuple):
    origin: Origin

    def tell(self, symptom: Symptom) -> Story:
        place, libraries = (
            statement_words.place_of(self.origin),
            statement_words.libraries_of(symptom.run(), self.origin),
        )
        summary = f"{place} gives another result in each run" + (f", through {libraries}" if libraries else "")
        untried = [remedy.name for remedy in knob_remedies(symptom)[:_MOST_ADVISED]]
        fix = f"Try {', or '.join(untried)}." if untried else f"Find what else decides the result of {place}."
        return Story(summary, opening(symptom), [fix])


class WasEdited(NamedTuple):
    origin: Origin

    def tell(self, symptom: Symptom) -> Story:
        ran = self.origin.ran
        what = statement_words.place_of(self.origin) if ran.is_rewritten else ran.statement.frame.file
        fix = "If the edit should not change the result, review it. Otherwise capture both runs from the same code."
        return Story(f"{what} was edited between the runs", opening(symptom), [fix])


@rule(*THROUGH_PYTHON)
def began_at_a_statement(symptom: Symptom) -> Iterator[Hypothesis]:
    origin = origin_of(symptom)
    if origin is None:
        return
    if origin.follows_an_edit:
        support = Support.CONSISTENT if origin.ran.is_rewritten else Support.GUESSED
        yield Hypothesis(Cause.UNEXPLAINED, support, WasEdited(origin), origin.stack, link=Link.TRACED, any_size=True)
        return
    causes = _causes_that_fit(origin)
    if not (causes and symptom.same_command):  # the line may only read what the user chose
        return
    yield Hypothesis(
        causes[0],
        Support.GUESSED,
        BeginsAt(origin),
        origin=stack_of(origin, causes[0]),
        subject=wording.line(origin.stack),
        link=Link.TRACED,
        sign=Sign.STATEMENT,
        also_fits=causes[1:],
        any_size=True,
    )


def stack_of(origin: Origin, cause: Cause) -> Stack:
    """The statement's own, and for a draw the line inside the compiled function that it calls."""
    drawn_at = [frame for callee in origin.ran.statement.callees for frame in callee.draws_at if cause is Cause.RNG]
    return (*drawn_at[:1], *origin.stack)


def _causes_that_fit(origin: Origin) -> tuple[Cause, ...]:
    """The likeliest first. None if the statement has no way to differ by itself, as far as the recording shows."""
    statement, visit = origin.ran.statement, origin.ran.visit
    differs = origin.value and how_it_differs(origin.value)
    has_a_set = any(value.kind.startswith(("set[", "frozenset[")) for value in visit.inputs.values())
    if (has_a_set or _HASHES.search(statement.frame.source)) and not statement.callees:
        return (Cause.HASH_ORDER,)
    if not (statement.callees or origin.unread_inputs or statement.is_incidental):
        return ()
    if differs is Differs.IN_ORDER:
        return Cause.DATA, Cause.HASH_ORDER, Cause.RNG
    if visit.others_ran:
        return (Cause.ATOMIC_REDUCTION,) if differs is Differs.IN_ROUNDING else (Cause.ATOMIC_REDUCTION, Cause.RNG)
    if differs is Differs.IN_ROUNDING:
        return Cause.HASH_ORDER, Cause.DATA
    return Cause.RNG, Cause.HASH_ORDER


RULES = (began_at_a_statement,)
