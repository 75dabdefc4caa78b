"""The files that we write: checked before any work is spent, and never left half written."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bisect_repro.errors import UsageError

_WORK_PREFIX = ".bisect-repro-"
_SPARE_BYTES = 2**24


def check_output(path: Path, replace: bool = True, how_to_replace: str = "") -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file to write.")
    if os.path.lexists(path) and not replace:
        raise UsageError(f"{path} already exists. Choose another name, or {how_to_replace} to replace it.")
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a plain file. Name a file to write.")
    if not path.parent.is_dir():
        raise UsageError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}: no permission to write in {path.parent}.")


def check_room(folder: Path, size: int) -> None:
    """A recording never takes a disk's last bytes. They are for the script's own logs, and for saying why it ended."""
    try:
        total, _, free = shutil.disk_usage(folder)
    except OSError:
        return
    if total and free - size < min(_SPARE_BYTES, total // 4):  # some network file systems give no total
        raise OSError(f"the disk is nearly full, with {free / 2**20:.1f} MiB left")


def make_work_folder(output: Path) -> Path:
    """Beside the output, so that a finished file is moved and never copied."""
    try:
        check_room(output.parent, 0)
        return Path(tempfile.mkdtemp(prefix=_WORK_PREFIX, dir=output.parent))
    except OSError as error:
        raise _cannot_write(output, error) from error


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` only once it is whole."""
    target = path.resolve()  # a link stays a link
    try:
        with tempfile.TemporaryDirectory(prefix=_WORK_PREFIX, dir=target.parent) as folder:
            draft = Path(folder, target.name)
            yield draft
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
    except OSError as error:
        raise _cannot_write(path, error) from error


def _cannot_write(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot write {path}: {os.strerror(error.errno) if error.errno else error}.")
