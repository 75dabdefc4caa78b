"""A kernel that writes through a pointer gives other results. Its inside is not seen, so its cause stays open."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.remedy import Remedy, ZerosAt
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import NO_EVENT, Kind, Role, Tag

_SUMMARY = "a custom kernel gives other results in each run"
_FIX = "Look in that kernel for atomics, autotuning and reads beyond its data, or try the plain PyTorch form of it."


class InCustomKernel(NamedTuple):
    seen: str

    def tell(self, symptom: Symptom) -> Story:
        unseen = "Triton kernels and extensions write through pointers, so no op shows what they do."
        return Story(_SUMMARY, [self.seen, unseen], [_FIX])


class NeverFilled:
    def tell(self, symptom: Symptom) -> Story:
        evidence = ["If no kernel fills it either, it holds whatever the memory held before."]
        return Story("memory is read before it is written", evidence, ["Allocate it with zeros."])


@rule(*AT_A_ROOT)
def kernel_differs(symptom: Symptom) -> Iterator[Hypothesis]:
    site, line = symptom.event.site, wording.line(symptom.stack)
    if Tag.CUSTOM in site.tags and not symptom.differing_inputs and not symptom.arguments:
        if Tag.PRESUMED not in site.tags:
            yield _open(f"What {site.op} writes at {line} differs, though none of its recorded inputs does.")
            return
        yield _open(f"No op fills the tensor allocated at {line}, and it differs when it is used.")
        if symptom.stack:
            zeros = Remedy(
                Cause.UNINITIALIZED, f"zeros in the memory allocated at {line}", ZerosAt(symptom.stack[0][:2])
            )
            yield Hypothesis(Cause.UNINITIALIZED, Support.REMOTE, NeverFilled(), remedies=(zeros,))
    elif _is_changed_within_layer(symptom):
        layer = wording.layer(site.module)
        yield _open(f"In both runs, the output of {layer} changed after the last op that wrote it, and then differs.")


def _open(seen: str) -> Hypothesis:
    facts = InCustomKernel(seen)
    return Hypothesis(
        Cause.UNEXPLAINED, Support.BARE, facts, sign=Sign.CUSTOM_KERNEL, also_fits=(Cause.ATOMIC_REDUCTION,)
    )


def _is_changed_within_layer(symptom: Symptom) -> bool:
    """Whether a layer's output on a device differs, though the op that last wrote it agrees.

    A digest from a device cannot be checked while the run goes on, so a write with no op shows only in this way.
    """
    read = symptom.untraced
    if read is None or symptom.kind is not Kind.LAYER or not (read.a.slot.digest and symptom.has_ops):
        return False
    return read.a.slot.role is Role.OUTPUT and NO_EVENT not in (read.a.source, read.b.source)


RULES = (kernel_differs,)
