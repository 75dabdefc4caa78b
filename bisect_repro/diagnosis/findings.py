"""What a diagnosis says."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, TypedDict

from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.arguments import Change
from bisect_repro.diagnosis.evidence.libraries import InLibrary
from bisect_repro.diagnosis.hypothesis import Confidence, Suspect
from bisect_repro.diagnosis.remedy import Remedy
from bisect_repro.diagnosis.table import info_of
from bisect_repro.trace.events import Stack

_NOT_IN_JSON = ("suspects", "remedies", "settings", "changes", "inside_one_op", "same_inputs", "device", "case")


class Verdict(StrEnum):
    IDENTICAL = "identical"
    EQUIVALENT = "equivalent"
    DIVERGED = "diverged"
    INCOMPLETE = "incomplete"


class FrameJson(TypedDict):
    file: str
    line: int
    function: str
    source: str


class OutputJson(TypedDict):
    """A printed or written value that differs."""

    file: str | None  # None if it was printed
    part: str
    a: str | None
    b: str | None


class StatementJson(TypedDict):
    """The statement that had equal inputs and gave another result."""

    stack: list[FrameJson]
    variable: str | None
    differs: str | None  # in order, in rounding, in size or in values
    libraries: list[str]  # that it calls, each with its version


class BlamedEdit(TypedDict):
    """What has changed since a baseline was recorded, as it is written."""

    name: str | None
    old: str | None  # empty if it was not there, and None if that is not known
    new: str
    file: str | None  # None for an argument of the command
    line: int | None
    commit: str | None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One difference between two runs, with its cause in words."""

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
    in_result: bool = False  # they first differ in what they save, read out or end with
    output: OutputJson | None = None
    statement: StatementJson | None = None  # if statements were recorded
    library: InLibrary | None = None  # the line of a library beneath `stack`
    origin_library: InLibrary | None = None  # and beneath `origin`
    edit: BlamedEdit | None = None  # only `verify` finds one
    suspects: list[Suspect] = field(default_factory=list)
    remedies: tuple[Remedy, ...] = field(default=(), repr=False)  # for `check` to try, the narrowest first
    settings: tuple[str, ...] = field(default=(), repr=False)  # the names of the settings that it rests on
    changes: tuple[Change, ...] = field(default=(), repr=False)  # the values at fault, as they were recorded
    inside_one_op: bool = field(default=False, repr=False)  # whose inputs were the same in both runs
    same_inputs: bool = field(default=False, repr=False)  # of an op, a layer or a compiled call
    device: str = field(default="", repr=False)
    case: Case | None = field(default=None, repr=False, compare=False)  # its evidence, until it goes into a report

    def saying(self, *sentences: str) -> "Finding":
        """The finding with more evidence, which stays if it is decided again."""
        case = self.case and replace(self.case, remarks=(*self.case.remarks, *sentences))
        return replace(self, evidence=[*self.evidence, *sentences], case=case)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name not in _NOT_IN_JSON}
        for optional in ("edit", "statement"):
            if fields[optional] is None:
                del fields[optional]
        return fields | {
            "cause": str(self.cause),
            "confidence": str(self.confidence),
            "alternatives": list(map(str, self.alternatives)),
            "stack": frames_to_json(self.stack),
            "origin": frames_to_json(self.origin),
            "library": _library_to_json(self.library),
            "origin_library": _library_to_json(self.origin_library),
            "events": list(self.events),
            "docs": info_of(self.cause).page,
        }


def _library_to_json(library: InLibrary | None) -> dict[str, Any] | None:
    if library is None:
        return None
    return library.frame._asdict() | {"distribution": library.distribution, "version": library.version}


def frames_to_json(stack: Stack) -> list[FrameJson]:
    return [FrameJson(file=file, line=line, function=function, source=source) for file, line, function, source in stack]
