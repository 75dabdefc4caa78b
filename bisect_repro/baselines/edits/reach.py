"""Whether names in today's source lead from an edit to a line."""

import ast
import warnings
from collections.abc import Iterator, Mapping
from functools import cache

from bisect_repro.baselines.edits.edit import Edit
from bisect_repro.baselines.sources import Source
from bisect_repro.source.flow import Flow, Follow
from bisect_repro.source.outline import Outline, Statement
from bisect_repro.trace.events import Frame, Stack


class Reaches:
    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources
        self._outline = cache(self._read_outline)
        self._lines_reached = cache(self._follow)

    def is_at(self, edit: Edit, frame: Frame) -> bool:
        """Whether the statement at a line was itself edited, or uses the edited value by its name."""
        return any(frame.line in statement.lines for statement in self._starts(edit, frame.file))

    def leads_to(self, edit: Edit, stack: Stack) -> bool:
        for frame in stack:
            for statement in self._starts(edit, frame.file):
                if frame.line in self._lines_reached(frame.file, statement.node.lineno):
                    return True
        return False

    def _starts(self, edit: Edit, file: str) -> Iterator[Statement]:
        """Where the edit enters a file. By its name, it also does as a field, an option or an import."""
        outline = self._outline(file)
        if outline is None:
            return
        if edit.place and edit.place.file == file:
            yield from (statement for statement in outline.statements if edit.place.line in statement.lines)
        name = identifier_of(edit.name)
        yield from (statement for statement in outline.users.get(name, []) if _reads(statement, name))

    def _follow(self, file: str, line: int) -> frozenset[int]:
        outline = self._outline(file)
        assert outline is not None
        reach = Flow(outline, line, follow=Follow.INTO_OUTPUT).reach()
        return reach.lines | reach.in_arguments

    def _read_outline(self, file: str) -> Outline | None:
        if file not in self._sources:
            return None
        try:
            with warnings.catch_warnings(action="ignore"):
                return Outline(ast.parse(self._sources[file].path.read_bytes()))
        except (OSError, SyntaxError, ValueError, RecursionError):
            return None


def identifier_of(name: str) -> str:
    """What code calls an option or a setting: `gae_lambda` for --gae-lambda, and `lr` for optimizer.lr."""
    return name.lstrip("-+").replace("-", "_").rpartition(".")[2]


def _reads(statement: Statement, name: str) -> bool:
    """Whether a statement that mentions a name does more than assign to it."""
    parts = (part for expression in statement.head for part in ast.walk(expression))
    return any(
        name in (getattr(part, "id", None), getattr(part, "attr", None), getattr(part, "value", None))
        and not isinstance(getattr(part, "ctx", None), ast.Store)
        for part in parts
    )
