"""Takes secrets out of printed and written text, and the names that only tell one run from another."""

import csv
import io
import os
import re
import socket
import tempfile
from collections.abc import Iterable
from datetime import date, timedelta

from bisect_repro.trace.output import delimiter_of
from bisect_repro.trace.secrets.harmless import mask_of
from bisect_repro.trace.secrets.names import Suspicion, is_secret, suspicion_of
from bisect_repro.trace.secrets.scrubber import SecretScrubber

_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_DIGITS = re.compile(r"0+")
_HAS_WORDS = re.compile(r"[^\d\s.,;e+-]")
# Only with its dashes, since one MD5 digest in 32 has the digits of one.
_UUID = re.compile(r"(?<![0-9a-f])[0-9a-f]{8}-[0-9a-f]{4}-[14][0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}\b")
_TEMPORARY = re.compile(r"\btmp[a-z0-9_]{8}(?![a-z0-9])")
_MOST_SCRUBBED = 20_000  # lines. Each further one that needs it is masked whole
_PIECE = 2**15  # characters
_MOST_NAMES = 200
_SHORTEST_NAME = 4


class Hider:
    def __init__(self, scrubber: SecretScrubber, made_up_names: Iterable[str] = ()) -> None:
        """`made_up_names` are those of files and folders that the run named as it went, such as version_3."""
        self._scrubber = scrubber
        self._scrubs_left = _MOST_SCRUBBED
        self._is_safe: dict[str, bool] = {}
        self._folder = os.getcwd().rstrip("/")
        self._in_temporary = re.compile(rf"(?<![\w.]){re.escape(tempfile.gettempdir())}/[\w.-]+")
        days = "|".join(str(date.today() + timedelta(days)) for days in (-1, 0, 1))  # in any time zone
        self._now = re.compile(rf"(?:{days})[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?")
        marks = dict.fromkeys(list(made_up_names)[:_MOST_NAMES], "<name>") | {socket.gethostname(): "<host>"}
        self._marks = {name: mark for name, mark in marks.items() if len(name) >= _SHORTEST_NAME}

    def text(self, text: str) -> str:
        """Lines that differ only in their digits are judged once, so a million of them take little time."""
        shapes = _distinct_shapes(text)
        if len(text) < _PIECE or self._may_hold_names(b"\n".join(shapes)):
            named, text = text, self._without_names(self._scrubber.without_known(text))
            shapes = shapes if text == named else _distinct_shapes(text)
        unsafe = {shape for shape in shapes if not self._shape_is_safe(shape.decode())}
        text = text if text.isascii() else text.encode(errors="replace").decode()
        if not unsafe:
            return text
        lines = zip(text.split("\n"), _shape_of(text).split(b"\n"), strict=True)
        return "\n".join(self._scrubbed(line) if shape in unsafe else line for line, shape in lines)

    def _may_hold_names(self, shapes: bytes) -> bool:
        sought = *self._scrubber.sought, self._folder, tempfile.gettempdir(), "tmp", *self._marks
        return any(_shape_of(name).partition(b"\n")[0] in shapes for name in sought)

    def value(self, name: str, text: str) -> str:
        """A member's name may be all that gives a password away."""
        return mask_of(text) if is_secret(name, text) else self.text(text)

    def _without_names(self, text: str) -> str:
        if self._folder:
            text = text.replace(self._folder + "/", "")
            text = _replace_word(text, self._folder, ".")
        if tempfile.gettempdir() in text:
            text = self._in_temporary.sub("<temporary>", text)
        if "tmp" in text:
            text = _TEMPORARY.sub("<temporary>", text)
        for name in sorted(self._marks, key=len, reverse=True):
            text = _replace_word(text, name, self._marks[name])
        return text

    def _shape_is_safe(self, shape: str) -> bool:
        if not _HAS_WORDS.search(shape):
            return True
        key = _DIGITS.sub("0000", shape)
        if key not in self._is_safe:
            self._is_safe[key] = len(self._is_safe) < _MOST_SCRUBBED and self._scrubber.result_text(key) == key
        return self._is_safe[key]

    def _scrubbed(self, line: str) -> str:
        self._scrubs_left -= 1
        if self._scrubs_left < 0:
            return mask_of(line)
        # A mask that covered a time or an id would differ in every run.
        return self._scrubber.result_text(self._now.sub("<time>", _UUID.sub("<id>", line)))


def _shape_of(text: str) -> bytes:
    return text.encode(errors="replace").translate(_ZEROS)


def _distinct_shapes(text: str) -> set[bytes]:
    """Piece by piece, since fresh memory for a copy of the whole would cost more than the work."""
    shapes: set[bytes] = set()
    start = 0
    while start < len(text):
        stop = text.find("\n", start + _PIECE) + 1 or len(text)
        piece = _shape_of(text[start:stop])
        first = piece[: piece.find(b"\n") + 1]
        repeats_one_line = bool(first) and piece == first * (len(piece) // len(first))
        shapes.update((first if repeats_one_line else piece).split(b"\n"))
        start = stop
    return shapes


def without_secret_columns(file: str, text: str, found: set[str]) -> str:
    """In a CSV file, a column's name may be all that gives a password away. The passwords are added to `found`."""
    delimiter = delimiter_of(file)
    if delimiter is None:
        return text
    names = [name.strip('" \r') for name in text.partition("\n")[0].split(delimiter)]
    secret = {place: name for place, name in enumerate(names) if suspicion_of(name) is Suspicion.STRONG}
    if not secret:
        return text
    try:
        header, *rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    except csv.Error:  # a cell is too long
        return mask_of(text)
    for row in rows:
        for place, name in secret.items():
            if place < len(row) and is_secret(name, row[place]):
                found.add(row[place])
                row[place] = mask_of(row[place])
    masked = io.StringIO()
    csv.writer(masked, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return masked.getvalue()


def _replace_word(text: str, word: str, mark: str) -> str:
    if word not in text:
        return text
    return re.sub(rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])", mark, text)
