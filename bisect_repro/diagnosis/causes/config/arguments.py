"""The work is given another argument, constant, set of variables or number of ranks."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.arguments import Change, ChangedArguments
from bisect_repro.diagnosis.evidence.collectives import differing_result
from bisect_repro.diagnosis.evidence.programs import ProgramDifference, Traced
from bisect_repro.diagnosis.evidence.settings import DifferingSetting, differing_settings
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import argument_lines, opening
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Event, Holds, Kind, Phase, Role
from bisect_repro.trace.facts import Fact

_TRAINED = (Holds.PARAMETER, Holds.BUFFER, Holds.OPTIMIZER)
_MOST_DIGITS_TYPED = 4


class OtherArgument(NamedTuple):
    arguments: ChangedArguments
    differing_tensors: list[str]

    def tell(self, symptom: Symptom) -> Story:
        work, names = self.arguments.work, wording.listing(self.arguments.names)
        op, line = work.a.site.op, wording.line(work.a.site.stack)
        evidence = argument_lines(self.arguments)
        if self.differing_tensors:
            evidence.append(f"The input {wording.listing(self.differing_tensors)} differs too.")
        if symptom.by_hand:
            fix = f"Find where {names} at {line} comes from, and make it the same in both runs."
            return Story(f"the runs differ in {names}", evidence, [fix])
        if work.kind is Kind.CALL and not work.a.setting(Fact.AT_A_GRAPH_BREAK):
            fix = f"Give {op} the same {names} in both runs at {line}."
        else:
            fix = f"Find where the value used at {line} comes from, and make it the same in both runs."
        own_fix = symptom.advice.fix(Topic.ARGUMENT, self.arguments.names[0].rpartition(".")[2])
        return Story(f"an argument of {op} differs", evidence, own_fix or [fix])


@rule(Shape.OTHER_ARGUMENT)
def other_argument(symptom: Symptom) -> Iterator[Hypothesis]:
    arguments = symptom.arguments
    if arguments is None or symptom.is_estimator_call:
        return
    tensors = [read.name for read in symptom.differing_inputs] if symptom.by_hand else []
    is_call = arguments.work.kind is Kind.CALL
    on_command_line = any(_is_on_command_lines(symptom.runs, change) for change in arguments.changes)
    yield Hypothesis(
        Cause.CONFIG,
        Support.OBSERVED if on_command_line else Support.BARE,
        OtherArgument(arguments, tensors),
        origin=arguments.work.a.site.stack,
        subject=wording.listing(arguments.names) if is_call else arguments.names[0],
        changes=arguments.changes,
        partial=bool(tensors),
        independent=all(map(_looks_typed, arguments.changes)),
    )


def _is_on_command_lines(runs: Runs, change: Change) -> bool:
    """Whether each run's command gives its value, and the other run's does not."""
    numbers_a, numbers_b = _numbers_in(runs.a.command), _numbers_in(runs.b.command)
    return change.a in numbers_a - numbers_b and change.b in numbers_b - numbers_a


def _numbers_in(command: list[str]) -> set[float]:
    """The numbers with a fraction or an exponent in a command. A whole number is too often there by chance."""
    words = (word.rpartition("=")[2] for word in command)
    return {float(word) for word in words if re.fullmatch(r"-?(\d*\.\d+(e-?\d+)?|\d+e-?\d+)", word)}


def _looks_typed(change: Change) -> bool:
    """Whether both values are short decimals, as a person writes them and a computation hardly ever gives."""
    values = [value for value in (change.a, change.b) if value is not None]  # a default is left out
    if not all(isinstance(value, float) for value in values):
        return False
    return all(float(f"{value:.{_MOST_DIGITS_TYPED}g}") == value for value in values)


class OtherConstant(NamedTuple):
    program: ProgramDifference
    settings: list[DifferingSetting]

    def tell(self, symptom: Symptom) -> Story:
        evidence = [*opening(symptom), *(setting.sentence() for setting in self.settings)]
        fix = [setting.fix() for setting in self.settings] or [self._fix()]
        if self.program.what is Traced.SOMETHING:
            return Story("the runs compile different programs", evidence, fix)
        return Story("a value that was fixed when the function was traced differs", evidence, fix)

    def _fix(self) -> str:
        if self.program.change is None:
            return wording.LOOK_INSIDE
        if self.program.change.shown.phase == Phase.OPTIMIZER:
            return "Make the optimizer's learning rate and other settings the same in both runs."
        return f"Make the value used at {wording.line(self.program.stack)} the same in both runs."


@rule(Shape.OTHER_PROGRAM)
def other_constant(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect a constant or a setting when a function is traced into another program.

    Python runs once, while a function is traced, so the values that it uses are compiled in.
    """
    program = symptom.program
    if program is None:
        return
    settings = differing_settings(symptom.runs, [program.call.a], [program.call.b])
    settings = [setting for setting in settings if setting.cause is Cause.CONFIG]
    is_constant = program.what in (Traced.CONSTANT, Traced.SOMETHING)
    if not is_constant and not settings:
        return
    yield Hypothesis(
        Cause.CONFIG,
        Support.BARE if is_constant else Support.REMOTE,
        OtherConstant(program, settings),
        origin=program.stack,
        subject=program.change.shown.op if program.change else "",
        settings=tuple(setting.fact for setting in settings),
        also_fits=(Cause.CONTROL_FLOW,) if program.what is Traced.SOMETHING else (),
    )


class OtherVariables(NamedTuple):
    only_in: dict[str, list[str]]

    def tell(self, symptom: Symptom) -> Story:
        op = symptom.op
        evidence = [
            f"Only in run {side} does {op} use {wording.listing(names)}." for side, names in self.only_in.items()
        ]
        fix = "Use the same layers and optimizer in both runs. Compiling a model again starts a fresh optimizer."
        return Story("the runs use different variables", evidence, [fix])


@rule(Shape.UNTRACED)
def other_variables(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect the set-up when a compiled call reads weights or optimizer state in only one run."""
    call = symptom.pair
    if call.kind is not Kind.CALL or call.differing(Role.INPUT):
        return
    only_in: dict[str, list[str]] = {}
    for side, read in call.unmatched(Role.INPUT):
        if read.slot.holds in _TRAINED:
            only_in.setdefault(side, []).append(read.slot.name)
    if only_in:
        yield Hypothesis(Cause.CONFIG, Support.CONSISTENT, OtherVariables(only_in), partial=True)


class OtherRanks(NamedTuple):
    result: Event

    def tell(self, symptom: Symptom) -> Story:
        evidence = [
            wording.sentence(f"{self.result.site.op} gave this rank different values"),
            f"The number of ranks is {wording.both(symptom.run('A').ranks, symptom.run('B').ranks)}.",
        ]
        return Story("the runs have different numbers of ranks", evidence, ["Use as many ranks in both runs."])


@rule(*AT_A_ROOT)
def other_number_of_ranks(symptom: Symptom) -> Iterator[Hypothesis]:
    result = differing_result(symptom.root)
    if result and symptom.run("A").ranks != symptom.run("B").ranks:
        yield Hypothesis(Cause.CONFIG, Support.OBSERVED, OtherRanks(result))


RULES = (other_argument, other_constant, other_variables, other_number_of_ranks)
