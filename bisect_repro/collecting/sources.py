"""The user's source files, and the lines in them that name a file."""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from bisect_repro.source.outline import Outline, Statement
from bisect_repro.source.surroundings import SurroundingsFlow
from bisect_repro.source.syntax import called_name, measures, names_the_run, other_names_of_clocks, parse, text_of
from bisect_repro.trace.events import Frame

_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%[-+ #\d.]*[sdfgr]")
_LONGEST_PATH = 300
_FEWEST_LETTERS = 3  # of a name with placeholders, which otherwise fits any file


class Literal(NamedTuple):
    text: str  # with {} for each value that is put into it
    frame: Frame


class SourceFile:
    def __init__(self, name: str, path: str, tree: ast.Module) -> None:
        self.name = name
        self.tree = tree
        self.outline = Outline(tree)
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            self.lines = file.readlines()

    @cached_property
    def times(self) -> SurroundingsFlow:
        aliases = other_names_of_clocks(self.tree)
        return SurroundingsFlow(self.outline, lambda node: measures(node) or called_name(node) in aliases)

    @cached_property
    def names(self) -> SurroundingsFlow:
        return SurroundingsFlow(self.outline, names_the_run)

    def frame(self, line: int) -> Frame:
        return Frame(self.name, line, "", self.lines[line - 1].strip()[:_LONGEST_PATH])

    def statements_at(self, line: int) -> list[Statement]:
        return [statement for statement in self.outline.statements if line in statement.lines]

    def literals(self) -> Iterator[Literal]:
        for node in ast.walk(self.tree):
            text = template_of(node)
            if text and len(text) < _LONGEST_PATH and "\n" not in text and "\0" not in text:
                yield Literal(text, self.frame(getattr(node, "lineno", 1)))


def template_of(node: ast.AST) -> str | None:
    """The text of a string or an f-string, with {} for each value that is put into it."""
    if isinstance(node, ast.JoinedStr):
        return "".join(text_of(part) or "{}" for part in node.values)
    text = text_of(node)
    return text and _PLACEHOLDER.sub("{}", text)


class Sources:
    def __init__(self, files: Iterable[tuple[str, str]], edited: Mapping[str, str], words: Iterable[str]) -> None:
        """`files` are pairs of a folder and a name in it. `words` are those of the command."""
        self._files: dict[str, SourceFile] = {}
        for folder, name in sorted(set(files)):
            path = os.path.normpath(os.path.join(folder, name))
            path = edited.get(path, path)
            tree = parse(path) if os.path.isfile(path) and name not in self._files else None
            if tree:
                self._files[name] = SourceFile(name, path, tree)
        self._words = [part for word in words for part in re.split(r"[=\s<>]+", word) if part]

    @property
    def digest(self) -> int:
        """It leaves out comments and the names of files."""
        code = sorted(ast.dump(file.tree) for file in self._files.values())
        return xxh3_64_intdigest("".join(code).encode(errors="replace"))

    def of(self, frame: Frame) -> SourceFile | None:
        """None if the file is gone, or cannot be parsed."""
        file = self._files.get(frame.file)
        if file is None or not 0 < frame.line <= len(file.lines):
            return None
        return file

    def others_export_times(self, own: SourceFile) -> bool:
        return any(file.times.is_exported for file in self._files.values() if file is not own)

    @cached_property
    def may_read_a_clock(self) -> bool:
        trees = [file.tree for file in self._files.values()]
        return any(other_names_of_clocks(tree) or any(map(measures, ast.walk(tree))) for tree in trees)

    @cached_property
    def logs_the_elapsed_time(self) -> bool:
        """Whether a format for `logging` puts the milliseconds since the start on each line."""
        return any("relativeCreated" in literal.text for literal in self._literals)

    @cached_property
    def _literals(self) -> list[Literal]:
        return [literal for file in self._files.values() for literal in file.literals()]

    @cached_property
    def texts(self) -> list[str]:
        """Every short text of the source and the command."""
        return list(dict.fromkeys([*self._words, *(literal.text for literal in self._literals)]))

    @cached_property
    def _plain_names(self) -> set[str]:
        return {part for text in self.texts for part in text.split("/")}

    def spells_out(self, name: str) -> bool:
        """Whether the source or the command has just this name of a file or a folder."""
        return name in self._plain_names

    def line_that_names(self, path: str) -> Frame | None:
        name = os.path.basename(path)
        exact = (each.frame for each in self._literals if os.path.basename(each.text) == name)
        fitting = (frame for pattern, frame in self._patterns if pattern.fullmatch(name))
        return next(exact, None) or next(fitting, None)

    @cached_property
    def _patterns(self) -> list[tuple[re.Pattern[str], Frame]]:
        patterns = []
        for text, frame in self._literals:
            parts = os.path.basename(text).split("{}")
            if 1 < len(parts) < 6 and sum(map(str.isalpha, "".join(parts))) >= _FEWEST_LETTERS:
                patterns.append((re.compile(".*".join(map(re.escape, parts))), frame))
        return patterns
