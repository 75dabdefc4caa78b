"""Turns the place where a difference begins, or an error that is too large, into a symptom."""

from dataclasses import replace

from bisect_repro.comparison.inheritance import Inheritance
from bisect_repro.comparison.output.differences import Difference
from bisect_repro.comparison.output.lines import shape_of_name
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.pieces.runs import PieceRuns
from bisect_repro.comparison.ports import PortRuns
from bisect_repro.comparison.roots import Fork, Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan, counted_operands
from bisect_repro.comparison.tolerance import Drift
from bisect_repro.diagnosis.evidence import work
from bisect_repro.diagnosis.evidence.arguments import ChangedArguments, changed_arguments
from bisect_repro.diagnosis.evidence.compiled_jumps import compiled_jump
from bisect_repro.diagnosis.evidence.estimators import outer_call_to_blame
from bisect_repro.diagnosis.evidence.kernels import narrowed_to_kernel
from bisect_repro.diagnosis.evidence.programs import program_difference, unseen_inputs
from bisect_repro.diagnosis.evidence.provenance import behind_round_trips
from bisect_repro.diagnosis.evidence.size import size_of
from bisect_repro.diagnosis.evidence.state import name_state
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Excess, OwnError, Shape, Symptom, Unlike, is_by_hand
from bisect_repro.trace.events import NO_EVENT, Event, Holds, Kind, Look, Phase, Role, Site, Tag


def observe(runs: Runs, scan: Scan, root: Root, inheritance: Inheritance | None = None) -> Symptom:
    """The symptom at a root of an exact comparison."""
    root, found_by_name = behind_round_trips(runs, scan, root)
    root = narrowed_to_kernel(runs, outer_call_to_blame(runs, root))
    if is_by_hand(root):
        root = Root(root.pair, untraced=_first_difference(root.pair), leads_to=root.leads_to)
    elif batch := _batch_behind_loss(runs, root.pair):
        root = Root(batch)
    operands = _tensor_to_explain(root)
    symptom = Symptom(
        runs=runs,
        scan=scan,
        root=root,
        inheritance=inheritance,
        shape=Shape.UNTRACED,
        operands=operands,
        state=name_state(runs, root, operands),
        arguments=changed_arguments(runs, root),
        program=program_difference(runs, root),
        size=size_of(runs, scan, root),
        found_by_name=found_by_name,
    )
    return replace(symptom, shape=_shape(symptom))


def observe_excess(runs: Runs, drift: Drift, own: OwnError | None = None) -> Symptom:
    """The symptom of a tolerant comparison in which an error is beyond the limit."""
    beyond = drift.first_too_large
    assert beyond is not None
    is_one_program = not isinstance(runs, PortRuns | PieceRuns)
    compiled = compiled_jump(runs, beyond) if drift.is_jump and is_one_program else None
    shape = Shape.ERROR_JUMPS if drift.is_jump else Shape.ERROR_GROWS
    is_first_weights = beyond.pair.a.site.op == Look.MODEL and beyond.pair.a.step == runs.steps[0]
    if is_first_weights and isinstance(runs, PieceRuns):
        shape = Shape.OTHER_FIRST_WEIGHTS
    excess = Excess(beyond, drift, compiled, own)
    return Symptom(runs=runs, scan=Scan(), root=Root(beyond.pair), shape=shape, operands=beyond.operands, excess=excess)


def observe_output(runs: Runs, scan: Scan, difference: Difference) -> Symptom:
    """The symptom of runs whose events agree. It is placed at the end of its step, which is all that is known."""
    step = max((step for step in runs.steps if step <= difference.step), default=runs.steps[0])
    name = shape_of_name(difference.file) or "the printed text"
    site = Site(Kind.OUTPUT, name, Phase.USE, stack=difference.origin.stack)
    a, b = (Event(span.stop - 1, step, site, (), NO_EVENT) for span in runs.spans(step))
    root = Root(Pair(replace(a, step=max(step, difference.step)), b))
    return Symptom(runs=runs, scan=scan, root=root, shape=Shape.OTHER_OUTPUT, operands=None, output=difference)


def observe_changed_value(runs: Runs, changed: ChangedArguments) -> Symptom:
    """The symptom of a tolerant comparison in which an argument or a hyperparameter differs by more than rounding."""
    root = Root(changed.work)
    return Symptom(runs=runs, scan=Scan(), root=root, shape=Shape.CHANGED_VALUE, operands=None, arguments=changed)


def between_unlike_runs(symptom: Symptom, unlike: Unlike) -> Symptom:
    """The symptom as it reads once it is known that the bits of the runs need not agree."""
    builds_the_model = symptom.phase is Phase.SETUP or symptom.op == Look.MODEL
    if unlike is Unlike.PROGRAMS and builds_the_model and symptom.shape in AT_A_ROOT:
        return replace(symptom, unlike=unlike, shape=Shape.OTHER_MODEL)
    return replace(symptom, unlike=unlike)


def _first_difference(record: Pair) -> Operands | None:
    """The first tensor of a record that differs. An input goes before the result that it explains."""
    return next(iter(record.differing(Role.INPUT) or record.differing(Role.OUTPUT)), None)


def _batch_behind_loss(runs: Runs, pair: Pair) -> Pair | None:
    """The differing batch behind a differing loss, in a capture with no ops.

    Labels pass through no layer, so below the ops level the loss is the first look that shows them.
    """
    if runs.traced or pair.kind is not Kind.LOSS:
        return None
    batches = [batch for batch in runs.pairs(pair.a.step, Kind.BATCH) if batch.differing(Role.OUTPUT)]
    return batches[-1] if batches else None


def _tensor_to_explain(root: Root) -> Operands | None:
    if root.fork:
        return root.fork.operands
    if root.untraced:
        return root.untraced
    return next(iter(counted_operands(root.pair) or root.pair.differing(Role.OUTPUT)), None)


def _shape(symptom: Symptom) -> Shape:
    runs = symptom.runs
    if not (runs.a.wants_step(symptom.step) and runs.b.wants_step(symptom.step - runs.offset)):
        return Shape.IN_UNRECORDED_STEP
    if symptom.by_hand:
        return _shape_of_record(symptom)
    if symptom.fork:
        return _shape_of_fork(symptom, symptom.fork)
    if symptom.pair.differing(Role.GENERATOR):
        return Shape.OTHER_DRAW
    if _predates_the_recording(symptom):
        return Shape.BEFORE_RECORDING
    if _enters_here(symptom):
        return Shape.FROM_OUTSIDE
    if symptom.arguments:
        return Shape.OTHER_ARGUMENT
    if symptom.program:
        return Shape.OTHER_PROGRAM
    if symptom.kind is Kind.CALL and unseen_inputs(symptom.pair):
        return Shape.UNTRACED
    if work.has_same_inputs(symptom.root):
        return Shape.SAME_INPUTS
    return Shape.UNTRACED


def _shape_of_record(symptom: Symptom) -> Shape:
    """The script recorded this value itself, so only what it named is known."""
    pair = symptom.pair
    if symptom.arguments:
        return Shape.OTHER_ARGUMENT
    if Tag.DATA in pair.a.site.tags:
        return Shape.FROM_OUTSIDE
    if symptom.state and pair.a.site.op == Look.MODEL:
        return Shape.CARRIED_STATE
    if pair.of_role(Role.INPUT) and not (pair.differing(Role.INPUT) or pair.unmatched(Role.INPUT)):
        return Shape.SAME_INPUTS
    return Shape.UNTRACED


def _shape_of_fork(symptom: Symptom, fork: Fork) -> Shape:
    """The shape of a symptom where each run got the tensor from another writer."""
    if symptom.arguments:
        return Shape.OTHER_ARGUMENT
    if _is_carried(symptom, fork):
        return Shape.CARRIED_STATE
    if _is_ready_made(symptom, fork):
        return Shape.FROM_OUTSIDE
    return Shape.OTHER_WORK


def _is_carried(symptom: Symptom, fork: Fork) -> bool:
    """Whether the tensor outlives the work that wrote it, to be read by a later step or call."""
    runs, root, state = symptom.runs, symptom.root, symptom.state
    if state and state.holds is Holds.GRADIENT:
        return False
    is_result = symptom.kind is Kind.STATE and symptom.op != Look.MODEL
    if is_result and state and state.holds in (Holds.PARAMETER, Holds.SAVED, Holds.COPY):  # no later work reads these
        return False
    for side, writer in fork.writers.items():
        from_earlier_step = writer.site.derived and writer.step < symptom.event_in(side).step
        if from_earlier_step or work.written_by_extra_call(runs, root, side):
            return True
    if state is None or work.is_reordered(runs, fork):
        return False
    being_initialised = all(writer.site.phase is Phase.SETUP for writer in fork.writers.values())
    return not being_initialised


def _is_ready_made(symptom: Symptom, fork: Fork) -> bool:
    """Whether the runs only picked different tensors, and computed neither from the model."""
    writers = fork.writers.values()
    if any(writer.site.derived for writer in writers) or work.has_traded_weights(fork, symptom.state):
        return False
    # A loader worker's ops are not recorded, so its batch arrives ready-made.
    batches = [each for each in writers if each.site.kind in (Kind.ENTRY, Kind.BATCH) and each.site.phase is Phase.DATA]
    if batches and symptom.state is None:
        return True
    return all(work.only_moves_values(event) for _, event in fork.events())


def _predates_the_recording(symptom: Symptom) -> bool:
    """Whether this is the model's state, made or changed at a time that was not recorded."""
    runs, event = symptom.runs, symptom.event
    first_look = not runs.traced and event.site.op == Look.MODEL and event.step == runs.steps[0]
    if symptom.state is None or not (event.site.kind is Kind.ENTRY or first_look):
        return False
    return work.follows_unrecorded_steps(runs, event) or not runs.a.from_start


def _enters_here(symptom: Symptom) -> bool:
    """Whether the root is where values from plain Python, NumPy or a loader come in."""
    pair, untraced = symptom.pair, symptom.untraced
    if pair.kind in (Kind.ENTRY, Kind.BATCH):
        return True
    if pair.kind is Kind.INPUT:
        return not symptom.has_ops or symptom.has_tag(Tag.EXPORTED)
    site = pair.a.site
    if pair.kind is not Kind.OP or site.derived or untraced or Tag.EXACT not in site.tags:
        return False
    same_shapes = all(out.a.slot.shape == out.b.slot.shape for out in pair.of_role(Role.OUTPUT))
    if Tag.VIEW in site.tags and same_shapes:  # a slice of other rows
        return True
    # A slice can also find other values in memory that was too large to be digested whole.
    unread = [read for read in pair.of_role(Role.INPUT) if not read.comparable and read.a.source != NO_EVENT]
    return bool(unread) and not pair.differing_arguments()
