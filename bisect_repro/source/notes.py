"""Adds to a closed capture what its source suggests, while that is at hand: a reader may not have it."""

import ast
import contextlib
import linecache
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from bisect_repro.errors import CaptureFileError
from bisect_repro.source import candidates
from bisect_repro.source.flow import Flow, Follow
from bisect_repro.source.outline import Outline
from bisect_repro.source.syntax import kept_between_captures, parse
from bisect_repro.trace import notes
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.declaring import CaptureNote
from bisect_repro.trace.events import Frame, Kind, Phase, Site, Stack, Tag
from bisect_repro.trace.journal import append_notes
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.secrets.scrubber import SecretScrubber

_LONGEST_LINE = 300
_MOST_FOLLOWED = 300  # lines; each takes time in proportion to its file. Any further one may lead anywhere
_CANDIDATES: dict[type[notes.LineNote], Callable[[ast.AST], set[int]]] = {
    notes.OrdersASet: kept_between_captures(candidates.lines_that_order_a_set),
    notes.HashesAString: kept_between_captures(candidates.lines_that_hash),
    notes.ReadsAClock: kept_between_captures(candidates.lines_that_read_a_clock),
}
_outline = kept_between_captures(Outline)


def add_source_notes(capture: Path, full_name: Callable[[str], str] = str) -> None:
    """`full_name` gives the file that a frame's name stands for, where that is no path from the run's folder."""
    with contextlib.suppress(CaptureFileError, RecursionError):  # generated code can nest thousands of terms
        with Reader(capture) as run:
            found = list(_SourceReader(run, full_name).read())
        append_notes(capture, found)


class _SourceReader:
    def __init__(self, run: Reader, full_name: Callable[[str], str]) -> None:
        self._run = run
        self._full_name = full_name
        self._tree_of = cache(lambda name: parse(self._path_of(name)))
        self._reaches: dict[tuple[str, int], notes.Reach] = {}
        self._scrubber = SecretScrubber()
        self._scripts = [
            os.path.normpath(word).removeprefix(f"{run.folder}/") for word in run.command if word.endswith(".py")
        ]

    def read(self) -> Iterator[CaptureNote]:
        run, noted = self._run, self._run.noted
        for listing in noted.listings:
            self._follow(listing.stack, "", Follow.ORDER)
        for order in noted.finishing_orders:
            self._follow(order.stack, order.call, Follow.ORDER)
        for stack in (*(use.stack for use in noted.entropy_uses), *(file.stack for file in noted.of(notes.FileRead))):
            self._follow(stack, "", Follow.ANY_VALUE)
        for file in self._files():
            yield from self._candidates_in(file)
        sites = list(filter(_leaves_no_trail, run.sites))
        for site in sites:
            self._follow(site.stack, "" if site.via else site.op.rpartition(".")[2], Follow.NUMBER)
        for frame in dict.fromkeys(site.stack[0] for site in sites if site.via and site.stack):
            yield from self._arguments_of(frame)
        yield from self._reaches.values()

    def _path_of(self, name: str) -> str:
        full_name = self._full_name(name)
        return full_name if full_name != name or name.startswith("<") else os.path.join(self._run.folder, name)

    def _frame(self, file: str, line: int) -> Frame:
        source = linecache.getline(self._path_of(file), line).strip()[:_LONGEST_LINE]
        return Frame(*self._scrubber.json(Frame(file, line, "", source)))

    def _files(self) -> list[str]:
        """Those on a stack, and those beside them that they import, as a helper that builds a vocabulary is."""
        files = dict.fromkeys([*self._scripts, *(frame.file for site in self._run.sites for frame in site.stack)])
        for file in list(files):
            beside = (os.path.join(os.path.dirname(file), f"{module}.py") for module in _imports(self._tree_of(file)))
            files |= dict.fromkeys(name for name in beside if os.path.isfile(self._path_of(name)))
        return list(files)

    def _candidates_in(self, file: str) -> Iterator[CaptureNote]:
        tree = self._tree_of(file)
        if tree is None:
            return
        for kind, find in _CANDIDATES.items():
            for line in sorted(find(tree)):
                frame = self._frame(file, line)
                self._reach_of(frame, "", Follow.ANY_VALUE)
                yield kind(frame)

    def _follow(self, stack: Stack, call: str, follow: Follow) -> None:
        """Follow a value from its line and, for as long as it is returned, from the lines of its callers."""
        for frame in stack:
            reach = self._reach_of(frame, call, follow)
            if reach is None or not reach.returned:
                return
            call = frame.function

    def _reach_of(self, frame: Frame, call: str, follow: Follow) -> notes.Reach | None:
        place, tree = (frame.file, frame.line), self._tree_of(frame.file)
        if tree and place not in self._reaches and len(self._reaches) < _MOST_FOLLOWED:
            reach = Flow(_outline(tree), frame.line, call, follow).reach(is_imported=frame.file not in self._scripts)
            self._reaches[place] = replace(reach, file=frame.file, line=frame.line)
        return self._reaches.get(place)

    def _arguments_of(self, frame: Frame) -> Iterator[notes.ArgumentMade]:
        """A library that draws during a call may have been told to by the line that made that call's argument."""
        tree = self._tree_of(frame.file)
        if tree and (line := _outline(tree).line_that_made_argument(frame.line)):
            yield notes.ArgumentMade(frame, self._frame(frame.file, line))


def _imports(tree: ast.Module | None) -> Iterable[str]:
    """The modules that a file imports, as paths without their ending."""
    if tree is None:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.replace(".", "/") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.replace(".", "/")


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
