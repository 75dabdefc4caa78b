"""The user's source files, as a short digest of each line's code."""

import contextlib
import io
import tokenize
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

NO_CODE = 0
_LONGEST_LINE = 300  # as the recorder cuts them


class Source(NamedTuple):
    path: Path
    scrub: Callable[[str], str]
    lines: list[str]  # as a frame shows them
    code: list[str]  # the same without comments
    digests: list[int]


def read_source(path: Path, scrub: Callable[[str], str]) -> Source:
    return source_of(path.read_text(encoding="utf-8-sig", errors="replace"), path, scrub)


def source_of(text: str, path: Path, scrub: Callable[[str], str]) -> Source:
    """The text of the file at `path`, today's or an earlier one."""
    lines = io.StringIO(text).readlines()

    def shown(line: str) -> str:
        return scrub(line.strip()[:_LONGEST_LINE])

    code = list(map(shown, _without_comments(lines) if path.suffix == ".py" else lines))
    return Source(path, scrub, list(map(shown, lines)), code, list(map(digest_of, code)))


def _without_comments(lines: list[str]) -> list[str]:
    code = list(lines)
    # The file has run, so it can be malformed only if it was edited meanwhile.
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type == tokenize.COMMENT:
                row, column = token.start
                code[row - 1] = code[row - 1][:column]
    return code


def digest_of(code: str) -> int:
    """A line's digest. Two bytes are enough: they only tell lines apart, and never decide a verdict."""
    return 1 + zlib.crc32(code.encode()) % 0xFFFF if code else NO_CODE
