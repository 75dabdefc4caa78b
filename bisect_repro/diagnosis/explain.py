"""The table of rules. The first whose evidence is present explains a root."""

from collections.abc import Callable, Collection
from pkgutil import resolve_name

from bisect_repro.diagnosis import compiled, wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import SAME_INPUTS, Cause, Explanation
from bisect_repro.diagnosis.rules import files, kernels, sets
from bisect_repro.trace.events import Kind, Note

# Each is a file in `rules`, and a function in it.
RULES = (
    "by_hand.recorded_by_hand",
    "memory.corruption",
    "collective.differing_result",
    "state.inherited",
    "config.hyperparameters",
    "state.not_restored",
    "config.mode",
    "rng.differing_state",
    "rng.redrawn_in_backward",
    "keys.differing_key",
    "calls.arguments",
    "precision.argument",
    "calls.drawn_for_call",
    "precision.other_dtype",
    "memory.uninitialized",
    "paths.compiled_against_eager",
    "sets.reordered_work",
    "state.stale_gradients",
    "state.left_by_other_work",
    "state.seen_between_looks",
    "rng.draw_inside_layer",
    "state.differed_at_start",
    "pipelines.parallel_stage",
    "data.from_outside",
    "config.arguments",
    "paths.other_backend",
    "paths.control_flow",
    "programs.other_program",
    "programs.other_graph",
    "calls.other_variables",
    "calls.unseen_input",
    "kernels.same_inputs",
)
_FUNCTIONS: list[Callable[[Case], Explanation | None]] = [
    resolve_name(f"bisect_repro.diagnosis.rules.{name.replace('.', ':')}") for name in RULES
]


def explain(case: Case, ruled_out: Collection[Cause] = ()) -> Explanation:
    explanations = (rule(case) for rule in _FUNCTIONS)
    best = next((found for found in explanations if found and found.cause not in ruled_out), None)
    if best is None:
        return _unexplained(case)
    return files.left_by_earlier_run(case, best) or (
        best if Cause.HASH_ORDER in ruled_out else sets.with_doubt(case, best)
    )


def _unexplained(case: Case) -> Explanation:
    pair = case.pair
    if case.same_inputs:
        evidence = [
            wording.same_inputs(pair.a),
            "No recorded setting that can affect it differs"
            + (", and it is not known to race." if pair.kind is Kind.OP else "."),
            *kernels.cudnn_not_involved(case),
        ]
    else:
        what = wording.tensor(pair, case.operands) if case.operands else wording.work(pair.a)
        evidence = [wording.sentence(f"{what} differs, and nothing recorded before it does")]
    if any(operand.slot.note is Note.UNSEEN for operand in pair.a.operands):
        evidence.append("One of its tensors could not be read.")
    if compiled.only_the_real_call_differs(case):
        fix = ["Split the compiled function into smaller ones, and capture again to see which of them differs."]
        return Explanation(Cause.UNEXPLAINED, "the difference is inside the compiled step", evidence, fix)
    if pair.kind is Kind.CALL and case.runs.a.advice.get("looks inside") and not _both_looked_inside(case):
        fix = [compiled.LOOK_INSIDE]
    elif pair.kind is Kind.CALL:
        fix = ["The difference arises inside compiled code. Capture both runs uncompiled to see its ops."]
    elif not case.runs.traced and pair.kind is not Kind.RECORD:
        fix = [
            f"Capture both runs with --level ops --steps {max(pair.a.step - 1, 0)}:{pair.a.step + 1} to see the ops."
        ]
    else:
        fix = []
    subject = SAME_INPUTS if case.same_inputs and pair.kind is Kind.OP else ""
    return Explanation(Cause.UNEXPLAINED, "no known cause fits the evidence", evidence, fix, subject=subject)


def _both_looked_inside(case: Case) -> bool:
    return all(run.run.get("inside") for run in (case.runs.a, case.runs.b))
