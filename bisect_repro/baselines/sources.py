"""The user's source files, as a short digest of each line's code."""

import contextlib
import tokenize
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

NO_CODE = 0
_LONGEST_LINE = 300  # as the recorder cuts them


class Source(NamedTuple):
    lines: list[str]  # as a frame shows them
    digests: list[int]


def read_source(path: Path, scrub: Callable[[str], str]) -> Source:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = file.readlines()

    def shown(line: str) -> str:
        return scrub(line.strip()[:_LONGEST_LINE])

    code = _without_comments(lines) if path.suffix == ".py" else lines
    return Source([shown(line) for line in lines], [_digest(shown(line)) for line in code])


def _without_comments(lines: list[str]) -> list[str]:
    code = list(lines)
    # The file has run, so it can be malformed only if it was edited meanwhile.
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type == tokenize.COMMENT:
                row, column = token.start
                code[row - 1] = code[row - 1][:column]
    return code


def _digest(code: str) -> int:
    """A line's digest. Two bytes are enough: they only tell where a line has moved, and never decide a verdict."""
    return 1 + zlib.crc32(code.encode()) % 0xFFFF if code else NO_CODE
