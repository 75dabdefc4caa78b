"""Facts from the user's source, noted while it is at hand: a reader of the capture may not have it."""

import ast
import functools
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType, ModuleType

from msgspec.structs import replace

from bisect_repro.recording.chance.outside import OutsideWatch
from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.recording.hooking.imports import file_of
from bisect_repro.recording.source.flow import Flow, Follow, lines_using
from bisect_repro.recording.source.outline import Outline
from bisect_repro.recording.source.set_elements import Elements, ElementTypes
from bisect_repro.recording.source.set_order import sets_put_in_order
from bisect_repro.recording.source.syntax import kept_between_captures, parse
from bisect_repro.recording.source.unwatched import lines_that_hash, lines_that_read_a_clock, unseeded_numba_draws
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.declaring import DECLARED, CaptureNote
from bisect_repro.trace.events import Frame, Kind, Phase, Site, Stack, Tag
from bisect_repro.trace.notes import (
    DrawsInNumba,
    EntropyUse,
    FileRead,
    FinishingOrder,
    HashesAString,
    LineNote,
    Listing,
    OrdersASet,
    OrdersASetOfText,
    Reach,
    ReachAcross,
    ReadsAClock,
)

_outline = kept_between_captures(Outline)


class SourceNotes:
    def __init__(self, recorder: Recorder, outside: OutsideWatch) -> None:
        self._recorder = recorder
        self._outside = outside
        self._outside_noted = 0
        self._files_read = 0
        self._tree_of = functools.cache(parse)
        self._outline_of = functools.cache(self._make_outline)
        self._sets_exported_by = functools.cache(self._find_exported_sets)
        self._noted_sets: set[tuple[str, int]] = set()
        self._reaches: dict[tuple[str, int], Reach | None] = {}

    def write(self) -> None:
        """Note what has come up since the last call."""
        recorder = self._recorder
        new_notes = self._outside.notes[self._outside_noted :]
        self._outside_noted += len(new_notes)
        for name, fields in new_notes:
            self._note_outside(DECLARED[name].from_stored(fields))
        new_files = recorder.stacks.user_files[self._files_read :]
        self._files_read += len(new_files)
        for file in new_files:
            self._note_sets(file)
            self._note_unwatched(file)
        for site in filter(_leaves_no_trail, recorder.writer.new_sites):
            self._follow_result(site.stack, "" if site.via else site.op.rpartition(".")[2], Follow.NUMBER)

    def _note_outside(self, note: CaptureNote) -> None:
        """Note something that the user's code took from outside, and where it can go."""
        self._recorder.note(note)
        match note:
            case Listing():
                self._follow_result(note.stack, "", Follow.ORDER)
            case FinishingOrder():
                self._follow_result(note.stack, note.call, Follow.ORDER)
            case EntropyUse() | FileRead():
                self._follow_result(note.stack, "", Follow.ANY_VALUE)

    def _make_outline(self, file: str) -> Outline | None:
        tree = self._tree_of(file)
        return _outline(tree) if tree else None

    def _follow_result(self, stack: Stack, call: str, follow: Follow) -> None:
        """Follow a value from its line and, for as long as it is returned, from the lines of its callers."""
        for frame in stack:
            reach = self._note_reach(frame, call, follow)
            if reach is None or not reach.returned:
                return
            call = frame.function

    def _note_reach(self, frame: Frame, call: str = "", follow: Follow = Follow.ANY_VALUE) -> Reach | None:
        place = frame.file, frame.line
        if place in self._reaches:
            return self._reaches[place]
        reach = self._reaches[place] = self._reach_of(
            self._recorder.stacks.full_name(frame.file), frame.line, call, follow
        )
        if reach:
            self._recorder.note(replace(reach, file=frame.file, line=frame.line))
        return reach

    def _reach_of(self, file: str, line: int, call: str = "", follow: Follow = Follow.ANY_VALUE) -> Reach | None:
        outline = self._outline_of(file)
        if outline is None:
            return None
        is_imported = file != file_of(sys.modules.get("__main__"))
        try:
            return Flow(outline, line, call, follow).reach(is_imported=is_imported)
        except RecursionError:  # generated code can hold an expression of thousands of terms
            return None

    def _note_sets(self, file: str) -> None:
        tree = self._tree_of(file)
        if tree is None:
            return
        imported = self._own_imports(tree)
        for line, elements in self._ordered_sets(file, imported).items():
            self._note_reach(self._note_set(file, line, elements))
        for other in imported:
            self._follow_imported_sets(file, tree, other)

    def _note_unwatched(self, file: str) -> None:
        tree = self._tree_of(file)
        if tree is None:
            return
        found: dict[type[LineNote], Iterable[int]] = {
            HashesAString: lines_that_hash(tree),
            DrawsInNumba: unseeded_numba_draws(tree),
            ReadsAClock: lines_that_read_a_clock(tree),
        }
        for kind, lines in found.items():
            for line in sorted(lines):
                frame = self._recorder.stacks.frame(file, line, "")
                self._recorder.note(kind(frame))
                self._note_reach(frame)

    def _ordered_sets(self, file: str, imported: list[str]) -> dict[int, Elements]:
        """The lines that put a set in order, unless it surely holds numbers."""
        tree = self._tree_of(file)
        sets = sets_put_in_order(tree, tuple(filter(None, map(self._tree_of, imported)))) if tree else []
        if tree is None or not sets:
            return {}
        types = ElementTypes(tree, _variables_of(file))
        by_line = [(node.lineno, types.of(node)) for node in sets]
        return {line: elements for line, elements in by_line if elements is not Elements.NUMBERS}

    def _note_set(self, file: str, line: int, elements: Elements) -> Frame:
        frame = self._recorder.stacks.frame(file, line, "")
        if (file, line) not in self._noted_sets:
            self._noted_sets.add((file, line))
            self._recorder.note(OrdersASet(frame))
            if elements is Elements.TEXT:
                self._recorder.note(OrdersASetOfText(frame))
        return frame

    def _find_exported_sets(self, file: str) -> list[tuple[int, Elements, set[str]]]:
        """Each line that puts a set in order, with the names through which another file gets the result."""
        sets = self._ordered_sets(file, [])
        outline = self._outline_of(file) if sets else None
        if outline is None:
            return []
        return [
            (line, elements, Flow(outline, line, follow=Follow.ANY_VALUE).exports()) for line, elements in sets.items()
        ]

    def _follow_imported_sets(self, file: str, tree: ast.Module, other: str) -> None:
        """A helper that builds a vocabulary in plain Python is on no op's stack."""
        for line, elements, names in self._sets_exported_by(other):
            uses = lines_using(tree, Path(other).stem, names)
            reaches = [self._reach_of(file, use) for use in uses]
            if lines := frozenset(each for reach in reaches if reach for each in reach.lines):
                start = self._note_set(other, line, elements)
                into = self._recorder.stacks.frame(file, 0, "").file
                self._recorder.note(ReachAcross(start.file, line, into, lines))

    def _own_imports(self, tree: ast.Module) -> list[str]:
        files = {file_of(sys.modules.get(name)) for name in _imported_names(tree)}
        return sorted(file for file in files if file and self._recorder.stacks.is_own(file))


@kept_between_captures
def _imported_names(tree: ast.Module) -> list[str]:
    """The full name of each thing that a file imports, and of each module that it imports from."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return names


def _leaves_no_trail(site: Site) -> bool:
    """Whether the result of this draw or op can go on as a Python value, where no op would follow it."""
    if site.kind is Kind.DRAW:
        return Tag.POLLED not in site.tags
    if site.phase in (Phase.BACKWARD, Phase.OPTIMIZER):
        return False
    if Tag.LEAVES in site.tags:
        return True
    fills_a_weight = site.writes_in_place() and any(is_inexact(slot.dtype) for slot in site.slots if slot.shape)
    return Tag.RANDOM in site.tags and not (site.model or fills_a_weight)


def _variables_of(file: str) -> dict[str, object]:
    """The globals of the module that is running this file, if it is on the stack or has been imported."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_filename == file:
            return frame.f_globals
        frame = frame.f_back
    module = sys.modules.get(Path(file).stem)
    return vars(module) if type(module) is ModuleType and file_of(module) == file else {}
