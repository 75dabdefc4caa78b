"""What we write: files that are checked before any work is spent and never left half written, and notes."""

import glob
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bisect_repro.errors import UsageError

_WORK_PREFIX = ".bisect-repro-"
_SPARE_BYTES = 2**24
_ROOM_FOR_LABEL = 4096
_START_OF_A_CAPTURE = re.compile(rb"\x89HDF\r\n\x1a\n.*\0bisect-repro \d", re.DOTALL)


def check_can_record() -> None:
    """Recording renames open files and ends groups of processes, and Windows allows neither."""
    if sys.platform == "win32":
        raise UsageError("Recording does not work on Windows. Run it under WSL. `compare` and `show` work here.")


def check_output(path: Path, replace: bool = True, how_to_replace: str = "") -> None:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder. Name a file to write.")
    if os.path.lexists(path) and not replace:
        raise UsageError(f"{path} already exists. Choose another name, or {how_to_replace} to replace it.")
    if os.path.lexists(path) and not _is_plain(path):
        raise UsageError(f"{path} is not a plain file. Name a file to write.")
    if not os.path.isdir(path.parent):
        raise UsageError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}: no permission to write in {path.parent}.")


def check_capture_output(path: Path, force: bool, how_to_force: str) -> None:
    """Models and data sets end in .h5 too, so even by force a capture replaces nothing but another."""
    check_output(path)
    if os.path.exists(path) and not is_capture_or_empty(path):
        raise UsageError(f"{path} exists and is not a capture, so it was left alone. Delete it, or name another file.")
    check_output(path, force, how_to_force)


def other_ranks(path: Path) -> dict[int, Path]:
    """The captures of further ranks that lie beside a capture, by their numbers."""
    files = path.parent.glob(f"{glob.escape(path.stem)}.rank*{glob.escape(path.suffix)}") if path.name else ()
    numbers = ((file.name.removeprefix(f"{path.stem}.rank").removesuffix(path.suffix), file) for file in files)
    return dict(sorted((int(number), file) for number, file in numbers if number.isdecimal()))


def is_capture_or_empty(path: Path) -> bool:
    """A capture is known by its label, which lies at its start, so one that is cut off or damaged counts too."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        start = file.read(_ROOM_FOR_LABEL)
    return not start or bool(_START_OF_A_CAPTURE.match(start))


def _is_plain(path: Path) -> bool:
    """A link to a file that does not exist yet counts, and a loop of links does not."""
    target = os.path.realpath(path)
    return os.path.isfile(target) or not os.path.lexists(target)


def check_room(folder: Path, size: int) -> None:
    """A recording never takes a disk's last bytes. They are for the script's own logs, and for saying why it ended."""
    try:
        total, _, free = shutil.disk_usage(folder)
    except OSError as error:
        if error.errno is None:  # a TimeoutError from the script's signal handler
            raise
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
    target = Path(os.path.realpath(path))  # a link stays a link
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


def say(text: str) -> None:
    """A note on stderr. One that cannot be written must change neither the run nor an exit status."""
    stream, line = sys.stderr, f"bisect-repro: {text}\n"
    redirected = stream is not sys.__stderr__
    if stream is None:  # it was closed, and `print` would take stdout
        return
    with suppress(OSError, ValueError):
        if redirected:
            stream.write(line)
        stream.flush()
        if not redirected:  # past its buffer, where a failed write would fail again at exit
            os.write(stream.fileno(), line.encode(stream.encoding, "backslashreplace"))


def cache_folder() -> Path:
    """Where we keep what is built on first use."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bisect-repro")
