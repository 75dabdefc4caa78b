"""Splits what was printed, or written to a text file, into passages that each have one origin."""

import mmap
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import BinaryIO, NamedTuple

from xxhash import xxh3_64_intdigest

from bisect_repro.collecting.hiding import Hider
from bisect_repro.collecting.marks import MarkedLine
from bisect_repro.collecting.origins import Origins
from bisect_repro.trace.output import Passage

_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))|\x08+")
_OUR_NOTE = re.compile(r"^(bisect-repro: |Picked up JAVA_TOOL_OPTIONS: .*bisect-repro).*", re.MULTILINE)
# Only the first run after an installation or an edit prints it.
_JULIA_PRECOMPILES = re.compile(r"Precompiling \S+\.\.\.\n+(?:.*✓.*\n+)*.* successfully precompiled in .*\n?")
_MOST_SEARCHED = 2**28  # characters, for lines that other writers have broken into


class Text(NamedTuple):
    kept: str
    rest: int | None  # the digest of what there was no room for


def read_text(file: BinaryIO, room: int) -> Text:
    """From the file's position on. Bytes that are no UTF-8 are kept as escapes, so that they still differ."""
    start = file.tell()
    if os.fstat(file.fileno()).st_size <= start:
        return Text("", None)
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped, memoryview(mapped) as data:
        if len(data) - start < room:
            return Text(str(data[start:], errors="backslashreplace"), None)
        stop = mapped.rfind(b"\n", start, start + room)
        kept = str(data[start : max(stop, start)], errors="backslashreplace")
        return Text(kept, xxh3_64_intdigest(data[max(stop + 1, start) :]))


class Passages:
    def __init__(self, origins: Origins, hider: Hider) -> None:
        self._origins = origins
        self._hider = hider

    def of(
        self, text: str, marked: Sequence[MarkedLine], streams: Collection[str], others: tuple[int, int]
    ) -> list[Passage]:
        """`text` is all that went to `streams`. `others` are the origin and the step of its lines that have no mark.

        A line that was marked on another stream counts only if it turns up here. Else its process was a helper, whose
        parent read what it printed.
        """
        unmarked, absent = _take_out(text.replace("\r", "\n"), [line.text for line in marked])
        lines = [line for line in marked if line.stream in streams or not absent[line.text]]
        passages = []
        for (origin, step), run in groupby(lines, self._place_of):
            passages.append(Passage(origin, step, self._cleaned("\n".join(line.text for line in run))))
        if "bisect-repro" in unmarked:
            unmarked = _OUR_NOTE.sub("", unmarked)
        unmarked = _JULIA_PRECOMPILES.sub("", unmarked)
        passages.append(Passage(*others, self._cleaned(unmarked)))
        return [passage for passage in passages if passage.text]

    def _place_of(self, line: MarkedLine) -> tuple[int, int]:
        return self._origins.of_line(line.mark, line.text), line.mark.step

    def _cleaned(self, text: str) -> str:
        if "\x1b" in text or "\x08" in text:
            text = _TERMINAL_CODE.sub("", text)
        return self._hider.text(text.strip("\n")) if text and not text.isspace() else ""


def _take_out(text: str, marked: list[str]) -> tuple[str, Counter[str]]:
    """The text without the marked lines, and those of them that it does not hold."""
    wanted = Counter(part for line in marked for part in line.split("\n"))
    left, position, others = wanted.total(), 0, []
    while left and position < len(text):
        end = text.find("\n", position)
        end = len(text) if end < 0 else end
        line, position = text[position:end], end + 1
        if wanted[line]:
            wanted[line] -= 1
            left -= 1
        elif line:
            others.append(line)
    rest = text[position : len(text) - text.endswith("\n")]
    if others:  # to join a long text with nothing would still copy it
        rest = "\n".join([*others, rest])
    # What is left shares a line with other text, as when two processes print at once.
    for line in sorted(+wanted, key=len, reverse=True)[: _MOST_SEARCHED // (len(rest) + 1)]:
        found = min(rest.count(line), wanted[line]) if line.strip() else 0
        rest = rest.replace(line, "", found)
        wanted[line] -= found
    return rest, wanted
