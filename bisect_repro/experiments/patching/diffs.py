"""Unified diffs that `git apply` and `patch -p1` accept."""

import difflib
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Diff(NamedTuple):
    folder: Path  # where to apply it
    contents: bytes


def diff_of(edited: Mapping[Path, tuple[bytes, bytes]]) -> Diff:
    """A unified diff of some files. `edited` has each one's old and new contents."""
    folder = Path.cwd()
    if not all(path.is_relative_to(folder) for path in edited):
        folder = Path(os.path.commonpath([path.parent for path in edited]))
    lines = []
    for path, versions in sorted(edited.items()):
        name = os.fsencode(path.relative_to(folder))
        name += b"\t" if b" " in name else b""
        before, after = (io.BytesIO(source).readlines() for source in versions)
        for line in difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + name, b"b/" + name):
            lines.append(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")
    return Diff(folder, b"".join(lines))
