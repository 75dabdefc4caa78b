"""What a diagnosis says."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from bisect_repro.trace.events import Stack

SAME_INPUTS = "same inputs"  # the subject of an unexplained finding inside one op, which no seed can change


class Cause(StrEnum):
    RNG = "rng"
    CUDNN_ALGORITHM = "cudnn-algorithm"
    ATOMIC_REDUCTION = "atomic-reduction"
    STATE_REUSE = "state-reuse"
    KERNEL_CHOICE = "kernel-choice"
    THREADS = "threads"
    PLATFORM = "platform"
    PRECISION = "precision"
    DATA = "data"
    HASH_ORDER = "hash-order"
    CONFIG = "config"
    CONTROL_FLOW = "control-flow"
    UNINITIALIZED = "uninitialized"
    COLLECTIVE = "collective"
    CORRUPTION = "corruption"
    UNEXPLAINED = "unexplained"


class Confidence(StrEnum):
    PROVEN = "proven"
    LIKELY = "likely"
    POSSIBLE = "possible"


class Verdict(StrEnum):
    IDENTICAL = "identical"
    EQUIVALENT = "equivalent"
    DIVERGED = "diverged"
    INCOMPLETE = "incomplete"


@dataclass(frozen=True)
class Suspect:
    """A generator that may be behind a finding, and the line that made or seeded it."""

    generator: str
    made_at: Stack = ()
    seeding: str = ""


@dataclass(frozen=True)
class Explanation:
    """One rule's answer."""

    cause: Cause
    summary: str
    evidence: list[str]
    fix: list[str] = field(default_factory=list)
    origin: Stack = ()
    alternatives: list[Cause] = field(default_factory=list)  # other causes that fit the evidence too
    uncertain: bool = False
    subject: str = ""  # the generator, state or setting at fault
    suspects: list[Suspect] = field(default_factory=list)

    @property
    def confidence(self) -> Confidence:
        doubtful = self.uncertain or self.alternatives or self.cause is Cause.UNEXPLAINED
        return Confidence.POSSIBLE if doubtful else Confidence.LIKELY


@dataclass(frozen=True, kw_only=True)
class Finding:
    cause: Cause
    confidence: Confidence
    summary: str
    step: int
    rank: int
    phase: str
    op: str
    module: str | None
    stack: Stack
    origin: Stack
    evidence: list[str]
    fix: list[str]
    alternatives: list[Cause]
    subject: str
    difference: dict[str, Any] | None  # its size, at the nearest tensor whose values or sketch were kept
    loss_step: int | None
    events: tuple[int, int]  # in run A and run B
    suspects: list[Suspect] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "suspects"}
        return fields | {
            "cause": str(self.cause),
            "confidence": str(self.confidence),
            "alternatives": list(map(str, self.alternatives)),
            "stack": frames_to_json(self.stack),
            "origin": frames_to_json(self.origin),
            "events": list(self.events),
        }


def frames_to_json(stack: Stack) -> list[dict[str, Any]]:
    return [frame._asdict() for frame in stack]
