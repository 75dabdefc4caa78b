"""Between an eager command and a compiled one, tells rounding from a kernel that the compiler got wrong."""

import time
from dataclasses import replace
from typing import Any, NamedTuple

from bisect_repro.analysis.outcome import diagnose
from bisect_repro.comparison.limits import LIMITS
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.kernel_choice.compiler import COMPILER
from bisect_repro.diagnosis.describe import case_of, revised
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Facts, Story
from bisect_repro.diagnosis.remedy import Remedy
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.experiments.replay import Replayed, save_and_replay
from bisect_repro.experiments.trials import Trial, Trials
from bisect_repro.plan import OpToSave
from bisect_repro.trace.events import Event, Kind
from bisect_repro.trace.reader import Reader

_MAX_KERNELS = 3  # each costs a run
_WORSE_THAN_EAGER = 30  # where values cancel, eager code is far from float64 too


class WrongKernel(NamedTuple):
    earlier: Facts  # about the jump
    printed: dict[str, Any]  # by the kernel's reproducer
    kernel: str

    def tell(self, symptom: Symptom) -> Story:
        wrong, eager = (max(self.printed["errors"][name]) for name in ("the recorded kernel", "eager"))
        measured = (
            f"On its own inputs, {self.kernel} is {wrong:.1e} from float64, "
            f"where the same ops run eagerly are {eager:.1e}."
        )
        if _is_wrong(self.printed, "compiled here"):
            alone = "those ops are wrong too"
        else:
            alone = "those ops are right, so the fault needs your options or its neighbours"
        evidence = [*self.earlier.tell(symptom).evidence, measured, f"Compiled alone in a new process, {alone}."]
        fix = "Report it to PyTorch with the reproducer. Until then, put that code under torch.compiler.disable."
        return Story("the compiler generated a wrong kernel", evidence, [fix])


def try_the_compiler(trials: Trials, trial: Trial, finding: Finding, remedies: list[Remedy]) -> Replayed:
    """Compare a trial's runs tolerantly, and replay the kernels at which the error jumps against float64."""
    runs = case_of(finding).symptom.runs
    outcome = diagnose(runs.a, runs.b, offset=runs.offset, tolerance=Tolerance())
    if not outcome.findings:
        passes = "Only rounding separates their layers and gradients in these steps, so compare --tolerant passes."
        return Replayed(replace(finding.saying(passes), fix=["Compile both runs or neither."]))
    return replay_kernels(trials, trial, outcome.findings[0], remedies)


def replay_kernels(trials: Trials, trial: Trial, finding: Finding, remedies: list[Remedy]) -> Replayed:
    """For a finding of a tolerant comparison. One that does not blame the compiler is returned as it is."""
    runs, excess = case_of(finding).symptom.runs, case_of(finding).symptom.excess
    if excess is None or excess.compiled is None or finding.subject != COMPILER:
        return Replayed(finding)
    jump = excess.compiled
    suspects = [_to_save(runs.side(jump.side), kernel) for kernel in jump.kernels[:_MAX_KERNELS]]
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
        finding = finding.saying(faithful)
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


def _about_the_jump(case: Case) -> Facts:
    return next(each.facts for each in case.hypotheses if each.cause is Cause.KERNEL_CHOICE)


def _proven(finding: Finding, kernel: str, printed: dict[str, Any]) -> Finding:
    case = case_of(finding)
    wrong_kernel = replace(
        case.best, cause=Cause.KERNEL_CHOICE, facts=WrongKernel(_about_the_jump(case), printed, kernel)
    )
    return replace(revised(finding, case.with_proof_of(wrong_kernel)), op=kernel)
