"""The lines of a document, grouped by the place and the step that made them."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from bisect_repro.comparison.output.tokens import Lexer, Looks, Token, with_places
from bisect_repro.trace.output import Document, Maker, Origin, Output, delimiter_of
from bisect_repro.trace.times import Quantity, is_progress_bar, quantity_of

_COUNTER = re.compile(r"(\d+)/(\d+)")
_A_NUMBER = re.compile(r"(?<![\w.@])[-+]?\d")
_MADE_UP = re.compile(r"<[^<>]*>|[\w-]*\d[\w-]*")
_A_NAME = re.compile(r"\w+")
_LONGEST_HEADING = 1_000
_BAR = re.compile(r"[|│┃]")
_A_SHARE = re.compile(r"(?i)%|percent")


def place_of(origin: Origin) -> str:
    """Names a line by its text, which outlasts a move."""
    return digest_of([str(origin.rank), *(frame.source for frame in origin.stack)])


def digest_of(texts: Iterable[str]) -> str:
    return xxh3_64_hexdigest("\n".join(texts).encode(errors="replace"))


def shape_of_name(name: str) -> str:
    """A file's name without the parts that may be made up anew in each run."""
    return _MADE_UP.sub("*", name)


class Key(NamedTuple):
    place: str
    step: int | None  # None where timing decides in which step a line is printed, or the step is not known


class Side:
    """One run's output."""

    def __init__(self, output: Output, step_shift: int = 0) -> None:
        self.output = output
        self.lexer = Lexer(output)
        self.step_shift = step_shift
        self.places = list(map(place_of, output.origins))

    def groups(self, document: Document) -> "dict[Key, list[Line]]":
        groups: dict[Key, list[Line]] = defaultdict(list)
        table = Table(document.name)
        for order, passage in enumerate(document.passages):
            origin, step = self.output.origins[passage.origin], passage.step + self.step_shift
            is_placed = passage.origin != document.origin and not origin.is_concurrent
            key = Key(
                self.places[passage.origin] if passage.origin != document.origin else "", step if is_placed else None
            )
            has_times = False
            for text in _without_redrawing(passage.text.split("\n"), origin):
                header = table.header_before(text)
                line = Line(text, origin, step, order, self.lexer, table, header)
                line.is_under_a_heading_of_times = has_times = has_times or _is_a_heading_of_times(text)
                groups[key].append(line)
        return {key: lines for key, lines in groups.items() if lines}


def _is_a_heading_of_times(line: str) -> bool:
    """Whether a line names a time and has no number, as the head of a table does, in whatever layout."""
    if len(line) > _LONGEST_HEADING or _A_NUMBER.search(line):
        return False
    return any(quantity_of(name) is Quantity.DURATION for name in _A_NAME.findall(line))


def _without_redrawing(lines: list[str], origin: Origin) -> Iterator[str]:
    """The clock decides when a library draws its progress bar, so only a full one counts, and once."""
    last_bar = None
    for line in lines:
        if origin.maker is Maker.USER or not is_progress_bar(line):
            if line and not line.isspace():
                yield line
        elif (counter := _COUNTER.search(line)) and counter[1] == counter[2]:
            last_bar = line
    if last_bar:
        yield last_bar


class Table:
    """Finds the names of columns, in a CSV file or in a table that is laid out with spaces."""

    def __init__(self, name: str) -> None:
        self.delimiter = delimiter_of(name)
        self._header = ""

    @property
    def names(self) -> str | None:
        """The first line of a CSV file, if that names its columns."""
        return self._header if self.delimiter else None

    def header_before(self, line: str) -> str:
        """Call this for each line in turn."""
        header = self._header
        if self.delimiter and header:
            return header
        if not _A_NUMBER.search(line):
            self._header = line if any(map(str.isalpha, line)) else header  # a rule may lie under the names
            return ""
        if header and not self._is_a_row_under(header, line):
            self._header = ""
        return self._header

    def _is_a_row_under(self, header: str, line: str) -> bool:
        """Whether a line is mostly numbers, one for each name and perhaps one for its index."""
        cells, names = self.cells(line), self.cells(header)
        if _has_bars(header):
            return all(names) and _has_bars(line) and len(cells) == len(names) > 1
        numbers = sum(bool(_A_NUMBER.match(cell)) for cell in cells)
        is_an_entry = header.split()[0].endswith(":")  # of a mapping, as in YAML
        return len(names) > 1 and not is_an_entry and len(cells) - len(names) in (0, 1) and numbers >= len(cells) - 1

    def cells(self, line: str) -> list[str]:
        if self.delimiter is None:
            return [cell.strip() for cell in _BAR.split(line.strip())[1:-1]] if _has_bars(line) else _words(line)
        return next(csv.reader([line[: csv.field_size_limit()]], delimiter=self.delimiter), [])


def _has_bars(line: str) -> bool:
    """Whether a line is a row of a table that has a bar before and after each cell."""
    row = line.strip()
    return len(row) > 1 and bool(_BAR.match(row[0]) and _BAR.match(row[-1]))


def _words(line: str) -> list[str]:
    return _BAR.sub(" ", line).split()


@dataclass(eq=False)
class Line:
    text: str
    origin: Origin
    step: int
    order: int  # of its passage in the document
    lexer: Lexer
    table: Table
    header: str  # the line with the names of its columns
    label: str = ""  # the name of the member that holds it
    is_under_a_heading_of_times: bool = False  # so a value may be a time, though no label stands next to it

    @property
    def is_a_bar(self) -> bool:
        return self.origin.maker is not Maker.USER and is_progress_bar(self.text)

    @cached_property
    def tokens(self) -> list[Token]:
        if not (self.table.delimiter or self.header):
            return with_places(self.lexer.tokens(self.text, self.origin, self.label), self.origin)
        cells = self.table.cells(self.text)
        names = self.table.cells(self.header)
        labels = ([""] * len(cells) + names)[len(names) :]  # from the right, since a row may begin with its index
        meanings = _with_shares_of_time(labels) if self.origin.maker is not Maker.USER else labels
        by_cell = [self.lexer.tokens(cell, self.origin, label) for cell, label in zip(cells, meanings, strict=True)]
        placed = iter(with_places([token for tokens in by_cell for token in tokens], self.origin))
        by_cell = [[*islice(placed, len(tokens)), _NEXT] for tokens in by_cell]
        # Columns go by their names, whose order may follow a set's.
        keys = cells if self.text == self.table.names else labels
        return [token for _, tokens in sorted(zip(keys, by_cell, strict=True), key=itemgetter(0)) for token in tokens]

    @cached_property
    def essence(self) -> tuple[str, ...]:
        """What is left without the times and the names."""
        return tuple(token.text for token in self.tokens if token.may_be_a_result)

    @cached_property
    def wording(self) -> tuple[str, ...]:
        """What is left without the numbers too."""
        return tuple("" if token.number is not None else token.text for token in self.tokens if token.may_be_a_result)

    def spot(self, place: int) -> str:
        """Names one of its tokens in every run, even once the statement has been edited."""
        words = (token.text if token.may_be_a_result and token.number is None else "" for token in self.tokens)
        return f"{digest_of(words)} {place}"

    @property
    def has_a_time(self) -> bool:
        return not all(token.may_be_a_result for token in self.tokens)


def _with_shares_of_time(labels: list[str]) -> list[str]:
    """In a profile, a column of percentages gives each row's share of the time. It is read as a load."""
    if Quantity.DURATION not in map(quantity_of, labels):
        return labels
    return ["utilization" if _A_SHARE.search(label) and not quantity_of(label) else label for label in labels]


_NEXT = Token("|", Looks.RESULT)
