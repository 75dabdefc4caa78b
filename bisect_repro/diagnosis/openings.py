"""A symptom in words: the sentences with which the evidence of most causes begins."""

from bisect_repro.comparison.outlines import Equation
from bisect_repro.comparison.roots import Fork
from bisect_repro.comparison.rows import Pattern
from bisect_repro.diagnosis import output_words, wording
from bisect_repro.diagnosis.evidence import data_changes
from bisect_repro.diagnosis.evidence.arguments import ChangedArguments
from bisect_repro.diagnosis.evidence.programs import ProgramDifference, Traced, unseen_inputs
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.events import Event, Holds, Kind, Phase, Role
from bisect_repro.trace.facts import Argument

_MAX_ARGUMENTS = 6
# Nobody who writes `a * b` knows PyTorch's names for the two.
_OPERANDS = {"self": "first operand", "other": "second operand"}


def opening(symptom: Symptom) -> list[str]:
    """The sentences that say what differs, and claim no cause."""
    pair = symptom.pair
    if symptom.output:
        return output_words.both_values(symptom.output)
    if symptom.shape is Shape.FROM_OUTSIDE:
        return [*_how_it_enters(symptom), *how_rows_differ(symptom), *_loader_settings(symptom)]
    if symptom.arguments:
        return argument_lines(symptom.arguments)
    if symptom.program:
        return _program_lines(symptom, symptom.program)
    if symptom.fork:
        return [_what_ran(symptom.fork, side) for side in "AB"]
    if symptom.shape is Shape.SAME_INPUTS:
        return [same_inputs(symptom)]
    if pair.kind is Kind.CALL and (unseen := unseen_inputs(pair)):
        also = f"it also depends on {wording.listing(unseen)}, which could not be observed"
        return [wording.sentence(f"{wording.work(pair.a)} gave different outputs, and {also}")]
    if symptom.operands is None:
        return [wording.sentence(f"{wording.work(pair.a)} differs")]
    return [wording.sentence(f"{symptom.state or wording.tensor(pair, symptom.operands)} differs")]


def same_inputs(symptom: Symptom) -> str:
    work = wording.work(symptom.event)
    if symptom.by_hand:
        return f"The named inputs of {work} are identical in both runs, and its result is not."
    if symptom.shape is not Shape.SAME_INPUTS:
        return "The forward pass agrees, and the backward pass does not."
    return wording.sentence(f"{work} had identical inputs in both runs and gave different outputs")


def argument_lines(arguments: ChangedArguments) -> list[str]:
    """A sentence with both values for each argument that differs."""
    work = wording.work(arguments.work.a)
    shown = arguments.changes[:_MAX_ARGUMENTS]
    return [f"The {_argument(name, arguments.work.kind)} of {work} is {wording.both(a, b)}." for name, a, b in shown]


def _argument(name: str, kind: Kind) -> str:
    if kind is Kind.RECORD:
        return f"input {name}"
    if kind is Kind.OP and name in _OPERANDS:
        return _OPERANDS[name]
    return f"argument {name}"


def _how_it_enters(symptom: Symptom) -> list[str]:
    pair, line = symptom.pair, wording.line(symptom.stack)
    if symptom.fork:
        a, b = (wording.line_and_step(writer) for writer in symptom.writers.values())
        return [f"The runs use different tensors here, made at {a if a == b else wording.both(a, b)}."]
    if changes := pair.differing_arguments():
        name, first, second = changes[0]
        return [f"{pair.a.site.op} picks other rows: its {name} is {wording.both(first, second)}."]
    if pair.kind not in (Kind.ENTRY, Kind.OP):
        return []
    if symptom.state:
        return [f"The values that become {symptom.state} already differ when they arrive at {line}."]
    return [f"The data already differs when it arrives at {line}, before any op has worked on it."]


def how_rows_differ(symptom: Symptom) -> list[str]:
    """A sentence that says whether the data is reordered, relabelled or changed."""
    view = data_changes.clearest_view(symptom)
    if view is None:
        return []
    change = view.change
    tensor = wording.tensor(view.pair, view.operands)
    rows = wording.listing(map(str, change.differing), 6)
    match change.pattern:
        case Pattern.REORDERED:
            also = ", or the labels have other numbers" if change.also_relabelled else ""
            text = f"the same {change.rows:,} rows are reordered within the batch{also} (at positions {rows})"
        case Pattern.MOVED:
            same_step = change.seen_at == view.pair.a.step
            where = "in another batch of this step" if same_step else f"in step {change.seen_at}"
            text = f"rows are reordered across batches: some that run B has here, run A has {where}"
        case Pattern.COLUMNS:
            text = "the same columns are reordered"
        case Pattern.RELABELLED:
            text = "the classes are relabelled: each number in run A always stands for one other number in run B"
        case Pattern.CHANGED if change.rows > 1:
            text = f"there are changed values in {len(change.differing):,} of {wording.count(change.rows, 'row')}"
            if len(change.differing) < change.rows:
                text += f" ({rows})"
        case Pattern.CHANGED:
            text = "there are changed values"
        case Pattern.RESHAPED:
            return [f"The data is {wording.both_types(view.operands)}."]
        case Pattern.UNKNOWN:
            return [f"The values of {tensor} were not kept, so its rows could not be compared."]
    return [f"In {tensor}, {text}."]


def _loader_settings(symptom: Symptom) -> list[str]:
    settings = data_changes.loader_settings(symptom)
    if not settings:
        return []
    changed = [f"The loader's {name} is {wording.both(a, b)}." for name, a, b in settings if a != b]
    shared = ", ".join(f"{name}={a}" for name, a, b in settings if a == b)
    return [*changed, f"The loader has {shared}."]


def after_loader_fix(symptom: Symptom, fix: str) -> str:
    """Put the advice to set both loaders alike before a fix, if they are set differently."""
    changed = data_changes.changed_loader_settings(symptom)
    if not changed or symptom.shape is not Shape.FROM_OUTSIDE:
        return fix
    first = f"Give the loader the same {wording.listing(changed)} in both runs."
    return f"{first} If they still differ, {fix[0].lower()}{fix[1:]}"


def _what_ran(fork: Fork, side: str) -> str:
    events, writer = fork.unpaired[side], fork.writers[side]
    written_at = wording.line(writer.site.stack)
    if not events and writer.site.kind is not Kind.ENTRY:
        return f"Run {side} takes the tensor from {wording.work(writer)} at {written_at}."
    if all(event.site.kind is Kind.ENTRY for event in events):
        return f"In run {side} no op computed the tensor. It enters at {written_at}."
    lines = wording.listing((wording.line(event.site.stack) for event in reversed(events)), 3)
    return f"Only run {side} ran {wording.ops(events)}, at {lines}."


def _program_lines(symptom: Symptom, program: ProgramDifference) -> list[str]:
    if program.change is None:
        return [_call_differs(symptom), *_graph_lines(program)]
    a, b = program.change.a, program.change.b
    first = f"{symptom.op} had identical inputs in both runs, but was traced into different programs."
    if a is None or b is None or a.op != b.op:
        return [first, f"Where they first differ, run A has {_equation(a)} and run B has {_equation(b)}."]
    if a.types != b.types:
        return [first, f"The precision of {_equation(a)} is {wording.both(a.types[0], b.types[0])}."]
    if a.numbers != b.numbers:
        return [first, f"A constant of {_equation(a)} is {wording.both(', '.join(a.numbers), ', '.join(b.numbers))}."]
    name = program.change.changed_arguments()[0]
    noun = name if name == Argument.PRECISION else f"argument {name}"
    return [first, f"The {noun} of {_equation(a)} is {wording.both(a.arguments.get(name), b.arguments.get(name))}."]


def _call_differs(symptom: Symptom) -> str:
    return wording.sentence(f"{wording.work(symptom.event)} had identical inputs and gave different outputs")


def _graph_lines(program: ProgramDifference) -> list[str]:
    """Say how two programs differ, where the capture has only their digests and no outline."""
    if program.types:
        return [f"Its graph computes in {wording.both(*program.types)}."]
    if program.what is Traced.OPS:
        return ["The runs traced it into graphs with different ops."]
    if program.what is Traced.CONSTANT:
        return ["Its graph has the same ops in both runs, and other constants: values from Python or NumPy."]
    return ["The runs traced it into different programs."]


def _equation(equation: Equation | None) -> str:
    if equation is None:
        return "nothing more"
    words = [equation.op]
    if equation.module:
        words.append(f"in layer {equation.module}")
    elif equation.phase == Phase.OPTIMIZER:
        words.append("in the optimizer")
    if equation.stack:
        words.append(f"at {wording.line(equation.stack)}")
    return " ".join(words)


def missing_parts(symptom: Symptom) -> list[str]:
    """Say which items only one run has, in a recorded list or dict."""
    lines = []
    for side in "AB":
        names = [operand.slot.name for owner, operand in symptom.pair.unmatched(Role.OUTPUT) if owner == side]
        if names:
            lines.append(f"Only run {side} has {wording.listing(names)}.")
    return lines


def name_of_record(symptom: Symptom) -> str:
    """What to call the state or input that differs in a script's own record."""
    assert symptom.operands is not None
    if symptom.state is None:
        return f"the input {symptom.operands.name} of {wording.work(symptom.event)}"
    if symptom.state.holds is Holds.BUFFER:
        return f"the state {symptom.state.name}"
    return str(symptom.state)


def holds_result_of(symptom: Symptom, side: str, record: Event) -> str:
    gave = f"{wording.work(record)} gave at {wording.lines(record.site.stack)}, in step {record.step}"
    return f"In run {side}, {name_of_record(symptom)} holds what {gave}. Run {OTHER[side]} did not do that work."
