"""Between an eager command and a compiled one, tells rounding from a kernel that the compiler got wrong."""

import time
from dataclasses import replace
from typing import Any

from bisect_repro.analysis.compiled import compiled_jump
from bisect_repro.analysis.outcome import diagnose
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import LIMITS, DriftMeter, Tolerance
from bisect_repro.diagnosis.causes.kernel_choice import COMPILER
from bisect_repro.diagnosis.findings import Confidence, Finding
from bisect_repro.diagnosis.remedy import Remedy
from bisect_repro.experiments.replay import Replayed, save_and_replay
from bisect_repro.experiments.trials import Trial, Trials
from bisect_repro.plan import OpToSave
from bisect_repro.trace.events import Event, Kind
from bisect_repro.trace.reader import Reader

_MAX_KERNELS = 3  # each costs a run
_WORSE_THAN_EAGER = 30  # where values cancel, eager code is far from float64 too


def try_the_compiler(trials: Trials, trial: Trial, finding: Finding, remedies: list[Remedy]) -> Replayed:
    offset = trial.outcome.compared["step_offset"]
    with trial.readers(finding.rank) as (a, b):
        outcome = diagnose(a, b, offset=offset, tolerance=Tolerance())
        if not outcome.findings:
            passes = "Only rounding separates their layers and gradients in these steps, so compare --tolerant passes."
            return Replayed(
                replace(finding, evidence=[*finding.evidence, passes], fix=["Compile both runs or neither."])
            )
        finding, layers = outcome.findings[0], Runs(a, b, offset, layers_only=True)
        drift = DriftMeter(layers, Tolerance()).run()
        jump = drift.first_too_large and drift.is_jump and compiled_jump(layers, drift.first_too_large)
        if not jump or finding.subject != COMPILER:
            return Replayed(finding)
        suspects = [_to_save(layers.side(jump.side), kernel) for kernel in jump.kernels[:_MAX_KERNELS]]
    command = trials.commands[0 if jump.side == "A" else -1]
    for wanted in suspects:
        began = time.monotonic()
        printed, files = save_and_replay(trials, trial, command, remedies, wanted)
        if isinstance(printed, str):
            trials.note(f"replay {wanted.op}", f"it could not be replayed: {printed}", began)
            continue
        sizes = ", ".join(f"{name} {max(errors):.1e}" for name, errors in printed["errors"].items())
        trials.note(f"replay {wanted.op} against float64", f"relative errors: {sizes}", began)
        if _is_wrong(printed, "the recorded kernel"):
            return Replayed(_proven(finding, wanted.op, printed), files)
        faithful = f"{wanted.op} computes its own ops within rounding, so it is not at fault."
        finding = replace(finding, evidence=[*finding.evidence, faithful])
    advice = "Look for another constant or branch there. Failing that, a pass of the compiler rewrote the graph."
    return Replayed(replace(finding, fix=[advice]))


def _to_save(run: Reader, kernel: Event) -> OpToSave:
    calls = run.events(kernel.step, Kind.CALL)
    before = sum(call.site.op == kernel.site.op and call.index < kernel.index for call in calls)
    return OpToSave(kernel.step, kernel.site.op, before, "", run.rank)


def _is_wrong(printed: dict[str, Any], which: str) -> bool:
    results = zip(printed["errors"][which], printed["errors"]["eager"], printed["dtypes"], strict=True)
    return any(
        dtype in LIMITS and error > max(LIMITS[dtype], _WORSE_THAN_EAGER * eager) for error, eager, dtype in results
    )


def _proven(finding: Finding, kernel: str, printed: dict[str, Any]) -> Finding:
    wrong, eager = (max(printed["errors"][name]) for name in ("the recorded kernel", "eager"))
    measured = (
        f"On its own inputs, {kernel} is {wrong:.1e} from float64, where the same ops run eagerly are {eager:.1e}."
    )
    if _is_wrong(printed, "compiled here"):
        alone = "Compiled alone in a new process, those ops are wrong too."
    else:
        alone = (
            "Compiled alone in a new process, those ops are right, so the fault needs your options or its neighbours."
        )
    return replace(
        finding,
        confidence=Confidence.PROVEN,
        alternatives=[],
        op=kernel,
        summary="the compiler generated a wrong kernel",
        evidence=[*finding.evidence, measured, alone],
        fix=["Report it to PyTorch with the reproducer. Until then, put that code under torch.compiler.disable."],
    )
