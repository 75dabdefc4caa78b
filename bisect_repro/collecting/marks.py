"""Reads the marks that the command's Python processes left on what they printed and wrote."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bisect_repro.trace.events import Frame, Stack


class Caller(NamedTuple):
    folder: str  # from which its frames name their files
    stack: Stack
    is_user: bool
    is_concurrent: bool


class Mark(NamedTuple):
    caller: Caller
    rank: int
    step: int


class MarkedLine(NamedTuple):
    mark: Mark
    stream: str  # the identity of a standard stream, or the path of a log file
    text: str


class MarkedFile(NamedTuple):
    mark: Mark
    start: int  # where the run began to append


@dataclass
class AllMarks:
    processes: list[int] = field(default_factory=list)
    callers: list[Caller] = field(default_factory=list)
    lines: list[MarkedLine] = field(default_factory=list)
    files: dict[str, MarkedFile] = field(default_factory=dict)  # in the order in which they were first written


def read_marks(spool: Path, *, counts_updates: bool) -> AllMarks:
    """The marks of all processes, in the order that those started."""
    marks = AllMarks()
    for file in sorted(spool.glob("marks-*.jsonl"), key=lambda file: (len(file.name), file.name)):
        callers: dict[int, Caller] = {}
        for kind, *fields in _entries(file):
            if kind == "process":
                marks.processes += fields
            elif kind == "caller":
                number, folder, frames, *facts = fields
                callers[number] = Caller(folder, tuple(map(Frame._make, frames)), *facts)
            elif fields[0] in callers:  # else its process lost a batch
                number, (rank, step, is_update), *details = fields
                # Model calls count only until an optimizer appears, and then all belong to its step 0.
                mark = Mark(callers[number], rank, step if is_update or not counts_updates else 0)
                _add(marks, kind, mark, *details)
        marks.callers += callers.values()
    return marks


def _add(marks: AllMarks, kind: str, mark: Mark, name: str, detail: Any) -> None:
    if kind == "text":
        marks.lines.append(MarkedLine(mark, name, detail))
    else:
        earlier = marks.files.get(name)
        marks.files[name] = MarkedFile(mark, min(detail, earlier.start) if earlier else detail)


def _entries(file: Path) -> list[list[Any]]:
    entries = []
    for batch in file.read_bytes().splitlines():
        try:
            entries += json.loads(batch)
        except ValueError:  # the disk was full, or the process was killed as it wrote
            continue
    return entries
