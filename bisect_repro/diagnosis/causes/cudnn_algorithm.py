"""cuDNN ran the op with another algorithm, or with one that does not repeat."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.evidence.settings import KernelNames, has_unrecorded_inside, kernel_names, may_lie_in_kernel
from bisect_repro.diagnosis.hypothesis import Facts, Hypothesis, Story, Support
from bisect_repro.diagnosis.kernel_settings import blame_settings, remedies_for
from bisect_repro.diagnosis.openings import same_inputs
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Event, Frame, Phase, Stack, Tag
from bisect_repro.trace.facts import Fact

# Its algorithms may use TF32, and those built on transforms round more than a direct sum.
INFO = CauseInfo(Cause.CUDNN_ALGORITHM, "cuDNN's algorithm", only_rounds=True, rounds_like="tf32")


def _timed(symptom: Symptom) -> str:
    stack, _ = _turned_on(symptom)
    how = f"{wording.line(stack)} turns cudnn.benchmark on" if stack else "cudnn.benchmark is on"
    return f"{how}, so each process times the algorithms and keeps the fastest."


def _turned_on(symptom: Symptom) -> tuple[Stack, Frame | None]:
    sides = (symptom.pair.a, symptom.run()), (symptom.pair.b, symptom.run("B"))
    timing = [run for event, run in sides if event.setting(Fact.CUDNN_BENCHMARK)]
    return timing[0].noted.turned_on(Fact.CUDNN_BENCHMARK) if timing else ((), None)


def _fix(symptom: Symptom) -> list[str]:
    """Advise cuDNN's flags, and name the script's own line that would override them."""
    stack, _ = _turned_on(symptom)
    lead = [f"Stop {wording.line(stack)} from turning it on, and set:"] if stack else []
    return [*lead, *symptom.advice.fix(Topic.CUDNN)]


class OtherAlgorithm(NamedTuple):
    kernels: KernelNames
    timed: bool

    def tell(self, symptom: Symptom) -> Story:
        evidence = [same_inputs(symptom), self.kernels.sentence()]
        if self.timed:
            evidence.append(_timed(symptom))
        return Story("cuDNN chose different algorithms", evidence, _fix(symptom))


class UnorderedAlgorithm(NamedTuple):
    kernels: KernelNames | None
    timed: bool

    def tell(self, symptom: Symptom) -> Story:
        summary, evidence = "cuDNN's algorithm is nondeterministic", [same_inputs(symptom)]
        if self.kernels:
            evidence.append(f"The same kernels ran in both runs: {wording.listing(self.kernels.a, 2)}.")
        elif self.timed:
            summary = "cuDNN's algorithm is chosen by timing, or is nondeterministic"
            evidence.append(_timed(symptom))
        evidence.append("cudnn.deterministic is off, so cuDNN may use an algorithm that adds in no fixed order.")
        return Story(summary, evidence, _fix(symptom))


class FreeToChoose:
    def tell(self, symptom: Symptom) -> Story:
        evidence = [same_inputs(symptom), _timed(symptom), "Capture with --kernels to see which ones ran."]
        return Story("cuDNN was free to choose its algorithm", evidence, _fix(symptom))


@rule(*AT_A_ROOT)
def other_flags(symptom: Symptom) -> Iterator[Hypothesis]:
    yield from blame_settings(symptom, Cause.CUDNN_ALGORITHM, "cuDNN is set to choose its algorithm differently")


@rule(*AT_A_ROOT)
def algorithm_may_vary(symptom: Symptom) -> Iterator[Hypothesis]:
    """Blame cuDNN if other kernels ran, or if its flags allow another choice or a race."""
    events = symptom.events
    if not may_lie_in_kernel(symptom) or not symptom.has_tag_in_both(Tag.CUDNN):
        return
    kernels = kernel_names(symptom)
    timed = any(event.setting(Fact.CUDNN_BENCHMARK) for event in events)
    if kernels and kernels.a != kernels.b:
        yield _propose(symptom, OtherAlgorithm(kernels, timed), "choice")
    elif any(map(_may_add_in_any_order, events)):
        yield _propose(symptom, UnorderedAlgorithm(kernels, timed), "nondeterministic")
    elif timed and not kernels:
        yield _propose(symptom, FreeToChoose(), "choice")


def _may_add_in_any_order(event: Event) -> bool:
    if event.setting(Fact.CUDNN_DETERMINISTIC) or event.setting(Fact.DETERMINISTIC_ALGORITHMS) == "on":
        return False
    return event.site.phase is Phase.BACKWARD or Tag.TRANSPOSED in event.site.tags


def _propose(symptom: Symptom, facts: Facts, subject: str) -> Hypothesis:
    origin, library = _turned_on(symptom)
    return Hypothesis(
        Cause.CUDNN_ALGORITHM,
        Support.CONSISTENT,
        facts,
        origin=origin,
        arose_in=library,
        subject=subject,
        remedies=remedies_for(symptom, Cause.CUDNN_ALGORITHM),
        partial=has_unrecorded_inside(symptom),
    )


RULES = (other_flags, algorithm_may_vary)
