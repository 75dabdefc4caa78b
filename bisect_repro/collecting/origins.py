"""Describes the line behind a printed text or a written file: who chose it, and what the clock has to do with it."""

import ast
import re
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from msgspec.structs import replace

from bisect_repro.collecting.fields import Field, fields_of, texts_of
from bisect_repro.collecting.marks import Caller, Mark
from bisect_repro.collecting.sources import SourceFile, Sources
from bisect_repro.source.flow import Carries, Flow, Follow
from bisect_repro.source.outline import Statement
from bisect_repro.source.surroundings import SurroundingsFlow
from bisect_repro.source.syntax import called_name, parameters_of
from bisect_repro.trace.events import Frame, Stack
from bisect_repro.trace.output import Maker, Origin, Timing
from bisect_repro.trace.secrets.harmless import REDACTED
from bisect_repro.trace.secrets.scrubber import SecretScrubber
from bisect_repro.trace.times import Quantity, is_progress_bar, quantity_of

_A_WORD = re.compile(r"[A-Za-z]{3}")
_A_NUMBER = re.compile(r"(?<![\w.])\d+(?![\w.])")
_STAMPS = ("strftime", "ctime", "isoformat", "now", "utcnow", "today")
_MOST_WRITERS = 20


class Written(NamedTuple):
    """One statement that puts something out."""

    file: SourceFile
    statement: Statement

    @property
    def fields(self) -> list[Field]:
        """Without those that only stand for the file itself, and those that the caller has made."""
        fields = [field for field in fields_of(self.statement) if not self._is_parameter(field)]
        return [field for field in fields if self.time_in(field) is not Carries.TRACE]

    @property
    def passes_on(self) -> bool:
        """Whether it puts out a parameter of its function, as a helper that logs does."""
        return any(map(self._is_parameter, fields_of(self.statement)))

    def _is_parameter(self, field: Field) -> bool:
        function, value = self.statement.scope.function, getattr(field.value, "value", None)
        if function is not None and isinstance(field.value, ast.Starred):
            return function.args.vararg is not None and getattr(value, "id", "") == function.args.vararg.arg
        return function is not None and getattr(field.value, "id", "") in parameters_of(function)

    def time_in(self, field: Field) -> Carries:
        return self.file.times.carries(field.value, self.statement)

    def is_timed(self, field: Field) -> bool | None:
        """None if it may be a time, or may hold one among other things."""
        carries, quantity = self.time_in(field), quantity_of(ast.unparse(field.value))
        if carries < Carries.FIELD or quantity is Quantity.RESULT:
            return False
        return True if carries is Carries.VALUE or quantity is not None else None

    def gets(self, flow: SurroundingsFlow) -> bool:
        """Whether a value reaches one of its fields, or the object that writes itself out, as a data frame does."""
        return bool(self.reached_by(flow))

    def reached_by(self, flow: SurroundingsFlow) -> list[ast.expr]:
        calls = [part for part in self.statement.head if isinstance(part, ast.Call)]
        receivers = [call.func.value for call in calls if isinstance(call.func, ast.Attribute)]
        values = [*(field.value for field in self.fields), *receivers]
        return [value for value in values if flow.carries(value, self.statement) >= Carries.FIELD]


class Origins:
    """Numbers each distinct origin."""

    def __init__(self, sources: Sources, scrubber: SecretScrubber) -> None:
        self.passwords: set[str] = set()  # that were found in files. The line that wrote one may spell it out
        self._sources = sources
        self._scrubber = scrubber
        self._numbers: dict[Origin, int] = {}
        self._of_callers: dict[tuple[Caller, int, bool, bool], int] = {}  # and the rank, the maker, and if it is a file
        self._words_at: dict[Stack, list[str]] = {}

    @property
    def all(self) -> list[Origin]:
        return [
            replace(origin, stack=self._scrubbed(origin.stack), writers=self._scrubbed(origin.writers))
            for origin in self._numbers
        ]

    def _scrubbed(self, stack: Stack) -> Stack:
        frames = (Frame(*self._scrubber.json(frame)) for frame in stack)
        return tuple(frame._replace(source=reduce(_without, sorted(self.passwords), frame.source)) for frame in frames)

    def _number(self, origin: Origin) -> int:
        return self._numbers.setdefault(origin, len(self._numbers))

    def unknown(self) -> int:
        return self._number(Origin(Maker.UNKNOWN))

    def of_line(self, mark: Mark, text: str) -> int:
        """A text is the user's even if a library prints it, when its words are in the user's statement."""
        is_users = mark.caller.is_user or self._has_users_words(mark.caller.stack, text)
        key = mark.caller, mark.rank, is_users, False
        if key not in self._of_callers:
            written = list(self._written_at(mark.caller.stack))
            self._of_callers[key] = self._number(self._describe(self._marked(mark, is_users), written))
        return self._of_callers[key]

    def _has_users_words(self, stack: Stack, text: str) -> bool:
        if stack not in self._words_at:
            pieces = (piece.strip() for each in self._written_at(stack) for piece in texts_of(each.statement))
            self._words_at[stack] = list(filter(_A_WORD.search, pieces))
        return any(words in text for words in self._words_at[stack]) and not is_progress_bar(text)

    def of_file(self, mark: Mark | None, path: str) -> int:
        named_at = self._sources.line_that_names(path)
        is_named = named_at is not None or self._sources.spells_out(path.rpartition("/")[2])
        if mark is None or not mark.caller.stack:
            return self._of_file(Origin(Maker.USER if is_named else Maker.UNKNOWN, (named_at,) if named_at else ()))
        key = mark.caller, mark.rank, is_named, True
        if key not in self._of_callers:
            self._of_callers[key] = self._of_file(self._marked(mark, mark.caller.is_user or is_named))
        return self._of_callers[key]

    def _marked(self, mark: Mark, is_users: bool) -> Origin:
        maker = Maker.USER if is_users else Maker.LIBRARY
        return Origin(maker, mark.caller.stack, rank=mark.rank, is_concurrent=mark.caller.is_concurrent)

    def _of_file(self, origin: Origin) -> int:
        written = list(self._written_at(origin.stack))
        writers = list(_users_of_the_file(written[0])) if written else []
        frames = tuple(each.file.frame(line) for each in writers for line in each.statement.lines)
        return self._number(self._describe(replace(origin, writers=frames), written + writers))

    def _written_at(self, stack: Stack) -> Iterator[Written]:
        """The statements of the innermost line, and of its callers for as long as it only passes their values on."""
        for frame in stack:
            file = self._sources.of(frame)
            if file is None:
                return
            found = [Written(file, statement) for statement in file.statements_at(frame.line)]
            yield from found
            if not any(each.passes_on for each in found):
                return

    def _describe(self, origin: Origin, written: list[Written]) -> Origin:
        if not written:
            return origin
        timed = [field for each in written for field in each.fields if each.is_timed(field)]
        names = {field.label for field in timed} | set(written[0].file.times.fields)
        return replace(
            origin,
            timing=self._timing(origin, written),
            timed_names=tuple(sorted(self._scrubber.user_text(name) for name in names if name)),
            timed_places=tuple(places for places in map(_timed_places, written) if set(places) - {False}),
            is_only_stamped=self._is_only_stamped(written),
            has_no_clock=not self._sources.may_read_a_clock and any(map(_names_a_time, written)),
            has_ids=any(each.gets(each.file.names) for each in written),
            is_constant=origin.maker is Maker.USER and not any(each.fields for each in written),
        )

    def _timing(self, origin: Origin, written: list[Written]) -> Timing:
        if any(self._is_conditional(frame) for frame in origin.stack):
            return Timing.DECIDES
        if any(each.gets(each.file.times) for each in written):
            return Timing.REACHES
        if origin.maker is not Maker.USER or self._sources.others_export_times(written[0].file):
            return Timing.UNKNOWN
        return Timing.UNKNOWN if self._sources.logs_the_elapsed_time else Timing.NONE

    def _is_only_stamped(self, written: list[Written]) -> bool:
        timed = [value for each in written for value in each.reached_by(each.file.times)]
        if not timed or self._sources.others_export_times(written[0].file):
            return False
        return all(called_name(value) in _STAMPS for value in timed)

    def _is_conditional(self, frame: Frame) -> bool:
        file = self._sources.of(frame)
        return file is not None and any(map(file.times.decides, file.statements_at(frame.line)))


def _names_a_time(written: Written) -> bool:
    return any(quantity_of(text) in (Quantity.DURATION, Quantity.RESOURCE) for text in texts_of(written.statement))


def _without(text: str, password: str) -> str:
    return text.replace(password, REDACTED) if password else text


def _timed_places(written: Written) -> tuple[bool | None, ...]:
    if written.passes_on or any(map(_A_NUMBER.search, texts_of(written.statement))):
        return ()  # the values cannot be counted off
    return tuple(map(written.is_timed, written.fields))


def _users_of_the_file(opened: Written) -> Iterator[Written]:
    """The statements that get the open file or the path which a statement makes."""
    node, outline = opened.statement.node, opened.file.outline
    if not isinstance(node, ast.With | ast.Assign | ast.AnnAssign):
        return
    lines = Flow(outline, node.lineno, follow=Follow.ANY_VALUE).reach().lines
    if isinstance(node, ast.With):  # another block may use the same name for another file
        lines &= frozenset(range(node.lineno, (node.end_lineno or 0) + 1))
    users = [each for each in outline.statements if each.node.lineno in lines and each is not opened.statement]
    for statement in users[:_MOST_WRITERS]:
        yield Written(opened.file, statement)
