"""Runs edited copies in place of some source files, which themselves stay as they are.

The code keeps the line numbers of the original, so that whatever is found in it points into the user's own file.
"""

import ast
import builtins
import os
import sys
from difflib import SequenceMatcher
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from bisect_repro.recording.hooking.imports import ImportWatcher
from bisect_repro.recording.hooking.patches import Patches


class EditedSources:
    def __init__(self, copies: dict[str, str], spool: Path) -> None:
        """`copies` has the copy for the real path of each original."""
        self._copies = copies
        self._spool = spool
        self._patches = Patches()

    def install(self, imports: ImportWatcher) -> None:
        get_code = SourceFileLoader.get_code

        def get_edited_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            return self._compile(loader.get_filename(name)) or get_code(loader, name)

        def run_edited_script(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "cpython.run_file":
                self._run_script(arguments[0])

        self._patches.replace(SourceFileLoader, "get_code", get_edited_code)
        imports.when_imported("runpy", self._watch_runpy)
        run_edited_script.__cantrace__ = True  # type: ignore[attr-defined]
        sys.addaudithook(run_edited_script)

    def _watch_runpy(self, runpy: ModuleType) -> None:
        """A spawned worker runs the main script again through `runpy.run_path`."""

        def compile(source: Any, file: str, *args: Any, **kwargs: Any) -> Any:
            return self._compile(file) or builtins.compile(source, file, *args, **kwargs)

        self._patches.replace(runpy, "compile", compile)

    def _run_script(self, file: str) -> None:
        """Python reads its main script with no hook, so run the copy just before it does, and then end."""
        code = self._compile(file)
        if code is None:
            return
        variables = vars(sys.modules["__main__"])
        variables.update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
        exec(code, variables)
        raise SystemExit(0)

    def _compile(self, file: str) -> CodeType | None:
        copy = self._copies.get(os.path.realpath(file))
        if copy is None:
            return None
        (self._spool / Path(copy).name).touch()  # tells the launcher that the copy ran
        source = Path(copy).read_bytes()
        tree = ast.parse(source, file)
        _renumber(tree, _original_lines(Path(file).read_bytes(), source))
        return builtins.compile(tree, file, "exec", dont_inherit=True)


def _original_lines(original: bytes, edited: bytes) -> list[int]:
    """For each line of the edited source, the number of the original's line that it is, or that it stands before."""
    before, after = ([line.strip() for line in source.splitlines()] for source in (original, edited))
    numbers = []
    for _, start, stop, edited_start, edited_stop in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        length = edited_stop - edited_start
        # Lines are added before a changed one more often than after it, so count from the end.
        numbers += [max(stop - length + offset, start) + 1 for offset in range(length)]
    return numbers


def _renumber(tree: ast.AST, numbers: list[int]) -> None:
    node: Any
    for node in ast.walk(tree):
        if getattr(node, "end_lineno", None):
            node.lineno, node.end_lineno = numbers[node.lineno - 1], numbers[node.end_lineno - 1]
            if node.lineno == node.end_lineno:
                node.end_col_offset = max(node.col_offset, node.end_col_offset)
