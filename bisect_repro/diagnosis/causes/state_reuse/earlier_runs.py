"""A run starts from what an earlier one left: its weights, other state in the same process, or a file."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.comparison.inheritance import Inheritance
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import work
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.evidence.state import NamedState
from bisect_repro.diagnosis.evidence.through_python import entry_points, link_to, support_of
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, THROUGH_PYTHON, Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Holds, Kind, Stack
from bisect_repro.trace.notes import LeftoverFile

_START_FRESH = "Build the model and the optimizer anew for each run, and remove any checkpoint that the last run left."


class InheritedWeights(NamedTuple):
    inheritance: Inheritance
    loaded_at: Stack

    def tell(self, symptom: Symptom) -> Story:
        heir, updates, update, _ = self.inheritance
        other = OTHER[heir]
        is_final = updates == symptom.run(other).last_step
        when = "ended with" if is_final else f"had after {wording.count(updates, 'update')}"
        where = f"{wording.lines(update.site.stack)}, in step {update.step} of run {other}"
        evidence = [
            f"Run {heir} starts from the very weights that run {other} {when}, {symptom.state} among them.",
            f"They were last changed by the update at {where}.",
        ]
        if self.loaded_at:
            evidence.append(f"Only run {heir} loads them, at {wording.lines(self.loaded_at)}, as from a checkpoint.")
        return Story(f"run {heir} starts from run {other}'s trained weights", evidence, [_START_FRESH])


def _inherited_weights(symptom: Symptom) -> InheritedWeights | None:
    """The facts, if the symptom is the place where one run takes over the weights that the other trained."""
    inheritance, fork = symptom.inheritance, symptom.fork
    if inheritance is None or symptom.resumed or symptom.step or symptom.state is None:
        return None
    if fork is None:
        enters_here = symptom.kind is Kind.ENTRY or symptom.by_hand or not symptom.has_ops
        return InheritedWeights(inheritance, ()) if enters_here else None
    if not any(event.site.kind is Kind.ENTRY for _, event in fork.events()):
        return None
    if not symptom.run(inheritance.heir).from_start:  # then they were loaded before the capture
        return InheritedWeights(inheritance, ())
    lines = (event.site.stack for event in fork.unpaired[inheritance.heir])
    return InheritedWeights(inheritance, next(filter(None, lines), ()))


@rule(*AT_A_ROOT)
def starts_from_trained_weights(symptom: Symptom) -> Iterator[Hypothesis]:
    if facts := _inherited_weights(symptom):
        origin = facts.loaded_at or facts.inheritance.update.site.stack
        yield Hypothesis(Cause.STATE_REUSE, Support.OBSERVED, facts, origin, "weights")


class LeftFromEarlierWork(NamedTuple):
    state: NamedState

    def tell(self, symptom: Symptom) -> Story:
        evidence = [wording.sentence(f"{self.state} already differs when the captures begin")]
        return Story(f"{self.state} is left from earlier work", evidence, [_START_FRESH])


@rule(Shape.BEFORE_RECORDING)
def state_predates_the_capture(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect earlier work when state other than weights already differs as the capture begins.

    Buffers and an optimizer's moments start out alike, unlike weights. So earlier work has changed them.
    """
    state = symptom.state
    if state is None or state.holds is Holds.PARAMETER:
        return
    if not work.follows_unrecorded_steps(symptom.runs, symptom.event):
        yield Hypothesis(Cause.STATE_REUSE, Support.BARE, LeftFromEarlierWork(state), subject=str(state))


class ReadsLeftoverFile(NamedTuple):
    side: str
    file: LeftoverFile
    weights: InheritedWeights | None

    def tell(self, symptom: Symptom) -> Story:
        path = self.file.path
        read = f"Run {self.side} read {path} at {wording.lines(self.file.stack)}, and run {OTHER[self.side]} wrote it."
        effect = self.weights.tell(symptom).evidence if self.weights else opening(symptom)
        fix = f"Remove {path} before each run, or give each run a folder of its own."
        return Story(f"one run reads the {path} that another left", [read, *effect], [fix])


@rule(*THROUGH_PYTHON)
def reads_leftover_file(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect a file that one run wrote and the other read, where its contents could enter.

    A cache that holds the right values explains no draw and no race. A resumed run is meant to read a file.
    """
    targets = _where_a_file_could_enter(symptom)
    if symptom.resumed or not targets:
        return
    for side in "AB":
        files = symptom.run(side).noted.files_left_by(symptom.run(OTHER[side]).noted)
        if symptom.shape is Shape.OTHER_ARGUMENT and symptom.is_estimator_call:
            files = [file for file in files if not file.by_library]  # a pipeline's cache sets no parameter
        if files:
            yield from _blame_a_file(symptom, side, files, targets)


def _blame_a_file(symptom: Symptom, side: str, files: list[LeftoverFile], targets: list[Stack]) -> Iterator[Hypothesis]:
    links = [(link_to(symptom, file.stack, targets, side), file) for file in files]
    link, file = max(links, key=lambda entry: entry[0])
    weights = _inherited_weights(symptom)
    sign = Sign.SOURCE_OF_STATE
    if weights:
        support = Support.OBSERVED
    elif link is Link.NONE:
        return
    elif link >= Link.TRACED and symptom.shape is Shape.CARRIED_STATE:
        support = Support.CONSISTENT
    else:
        support, sign = support_of(link, symptom), Sign.NEW_FILE
    if file.by_library and not weights:  # libraries keep caches of many things, most of which change no result
        support, link, sign = min(support, Support.GUESSED), min(link, Link.UNKNOWN), Sign.NEW_FILE
    facts = ReadsLeftoverFile(side, file, weights)
    yield Hypothesis(Cause.STATE_REUSE, support, facts, file.stack, file.path, link=link, sign=sign)


def _where_a_file_could_enter(symptom: Symptom) -> list[Stack]:
    if symptom.shape not in (Shape.CARRIED_STATE, Shape.BEFORE_RECORDING):
        return entry_points(symptom)
    return [symptom.stack, *(writer.site.stack for writer in symptom.writers.values())]


RULES = (starts_from_trained_weights, state_predates_the_capture, reads_leftover_file)
