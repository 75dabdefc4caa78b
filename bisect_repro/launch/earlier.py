"""The captures of an earlier run, which `--force` is to replace.

They leave their names before the command starts, so however it ends, no one takes them for its captures.
They are deleted only once there is a new capture.
"""

import glob
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from bisect_repro.errors import UsageError
from bisect_repro.outputs import is_capture_or_empty


def set_aside(output: Path) -> list[Path]:
    """Rename the captures at an output and beside it, as from a.h5 to a.h5.old. Returns their new paths."""
    moved: dict[Path, Path] = {}
    for file in filter(is_capture_or_empty, _files_of_run(output)):
        spare = _unused_name(file)
        try:
            os.rename(file, spare)
        except OSError as error:
            for original, renamed in moved.items():
                os.rename(renamed, original)
            raise UsageError(f"Cannot replace {file}: {error.strerror}.") from error
        moved[file] = spare
    return list(moved.values())


def discard(files: Iterable[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)


def _files_of_run(output: Path) -> list[Path]:
    further = r"(\.rank[0-9]+)?(\.(process|thread)[0-9]+)?"
    pattern = re.compile(re.escape(output.stem) + further + re.escape(output.suffix))
    nearby = output.parent.glob(f"{glob.escape(output.stem)}*")
    return sorted({output, *(file for file in nearby if pattern.fullmatch(file.name))})


def _unused_name(file: Path) -> Path:
    endings = itertools.chain([".old"], (f".old{number}" for number in itertools.count(2)))
    names = (file.with_name(file.name + ending) for ending in endings)
    return next(name for name in names if not os.path.lexists(name))
