"""Facts from the user's source, noted while it is at hand: a reader of the capture may not have it."""

import ast
import functools
import inspect
import os
import sys
from pathlib import Path

from bisect_repro.recording.recorder import Recorder
from bisect_repro.recording.set_order import lines_ordering_a_set
from bisect_repro.recording.source_flow import Flow, parse
from bisect_repro.trace.events import Phase, Tag


class SourceNotes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._flows: dict[str, Flow | None] = {}
        self._sets: set[tuple[str, int]] = set()
        self._exported_sets: dict[str, dict[int, set[str]]] = {}
        self._parse_helper = functools.cache(parse)
        self._noted: set[tuple[str, int]] = set()

    def write(self) -> None:
        stacks, writer = self._recorder.stacks, self._recorder.writer
        for file in stacks.user_files[len(self._flows) :]:
            tree = parse(file)
            self._flows[file] = flow = Flow(tree) if tree else None
            if tree and flow:
                imported = {other: self._parse_helper(other) for other in self._own_imports(tree)}
                for line in lines_ordering_a_set(tree, filter(None, imported.values())):
                    self._note_set(file, line)
                    self._note_reach(stacks.frame(file, line, "").file, line)
                self._follow_imported_sets(file, flow, imported)
        while self._recorder.lines_to_follow:
            self._note_reach(*self._recorder.lines_to_follow.pop()[:2])
        for site in writer.new_sites:
            leaves_no_trail = not site.tags.isdisjoint((Tag.RANDOM, Tag.LEAVES)) and Tag.POLLED not in site.tags
            if leaves_no_trail and site.stack and site.phase not in (Phase.BACKWARD, Phase.OPTIMIZER):
                self._note_reach(site.stack[0].file, site.stack[0].line)

    def _note_set(self, file: str, line: int) -> None:
        if (file, line) not in self._sets:
            self._sets.add((file, line))
            self._recorder.writer.note("set order", self._recorder.stacks.frame(file, line, ""))

    def _follow_imported_sets(self, file: str, flow: Flow, imported: dict[str, ast.Module | None]) -> None:
        """A helper that builds a vocabulary in plain Python is on no op's stack."""
        folder = self._recorder.stacks.folder
        for other, its_tree in imported.items():
            if other not in self._exported_sets:
                lines = lines_ordering_a_set(its_tree) if its_tree else []
                its_flow = Flow(its_tree) if its_tree and lines else None
                self._exported_sets[other] = {line: its_flow.exports(line) for line in lines} if its_flow else {}
            for line, names in self._exported_sets[other].items():
                if lines := flow.reach_of_imports(Path(other).stem, names):
                    self._note_set(other, line)
                    start = {"file": other.removeprefix(folder), "line": line}
                    self._recorder.writer.note(
                        "reach across", start | {"into": file.removeprefix(folder), "lines": lines}
                    )

    def _own_imports(self, tree: ast.Module) -> list[str]:
        names = []
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        # Read past `__getattr__`, through which a lazy module would load itself.
        files = {inspect.getattr_static(sys.modules.get(name), "__file__", None) for name in names}
        return sorted(file for file in files if isinstance(file, str) and self._recorder.stacks.is_own(file))

    def _note_reach(self, file: str, line: int) -> None:
        flow = self._flows.get(file) or self._flows.get(os.path.join(self._recorder.stacks.folder, file))
        if flow and (file, line) not in self._noted:
            self._noted.add((file, line))
            self._recorder.writer.note("reach", {"file": file, "line": line, **flow.reach(line)._asdict()})
