"""Opening a file that may be damaged or from a stranger, and reading only its committed rows."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import le
from pathlib import Path

import h5py
import numpy as np

from bisect_repro.errors import CaptureFileError, UsageError
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.journal import checksum
from bisect_repro.trace.layout import COMMIT, FORMAT_VERSION, MAGIC, TABLES
from bisect_repro.trace.unclosed import FLAGS_AT, is_unclosed, open_unclosed

_MAX_CHUNK_BYTES = 2**24
_READ_BYTES = 2**21
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_CHECKSUMMED_VERSION = 3
# These tables are read whole, so their lengths are bounded.
MAX_ROWS = {"metadata": 2**30, "steps": 2**25, "values": 2**28, "commits": 2**25}
_HDF5_ERRORS = (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError)

_ACCESS = {"locking": False, "rdcc_nbytes": 0}  # with no chunk cache, rows go straight to their array

Advance = Callable[[int], object]


class Tables:
    def __init__(self, path: Path, advance: Advance | None = None) -> None:
        self.path = path
        self._closed = False
        self._file = _open(path)
        try:
            with self._reading():
                self.version = self._format_version()
                commits = self._vetted("commits", COMMIT)  # first, so that a live writer's tables are no older
                self._datasets = {name: self._vetted(name, dtype) for name, dtype in TABLES.items()}
                self.lengths = self._committed_lengths(commits, advance)
        except CaptureFileError:
            self._file.close()
            raise

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        if self._closed:
            raise UsageError(f"{self.path} has been closed. Load it again.")
        stop = self.lengths[name] if stop is None else stop
        if not 0 <= start <= stop <= self.lengths[name]:
            raise self.damaged(f"it refers to rows beyond the end of its {name} table")
        with self._reading():
            return _read(self._datasets[name], start, stop)

    def close(self) -> None:
        self._closed = True
        self._file.close()

    def damaged(self, reason: str) -> CaptureFileError:
        return CaptureFileError(f"{self.path} is damaged: {reason}. Copy it again, or capture the run again.")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _HDF5_ERRORS as error:
            raise self.damaged(f"HDF5 cannot read it ({error})") from error

    def _format_version(self) -> int:
        label = b""
        if self._file.id.links.exists(b"format"):
            label = self._vetted("format", np.dtype("u1"))[:64].tobytes()
        magic, _, version = label.decode("ascii", "replace").partition(" ")
        if magic != MAGIC or not version.isdigit():
            raise CaptureFileError(f"{self.path} is an HDF5 file, but not a bisect-repro capture.")
        if int(version) > FORMAT_VERSION:
            raise CaptureFileError(
                f"{self.path} has format version {version}, and this bisect-repro reads up to {FORMAT_VERSION}. "
                "Upgrade bisect-repro."
            )
        return int(version)

    def _vetted(self, name: str, dtype: np.dtype[np.generic]) -> h5py.Dataset:
        """Links, external storage and filters would make HDF5 open other files or load plugins."""
        if self._file.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
            raise self.damaged(f"its {name} table is a link")
        handle = h5py.h5d.open(self._file.id, name.encode())
        properties = handle.get_create_plist()
        layout = properties.get_layout()
        if layout == h5py.h5d.VIRTUAL or properties.get_external_count() or properties.get_nfilters():
            raise self.damaged(f"its {name} table is filtered or stored elsewhere")
        if handle.dtype != dtype or handle.rank != 1:
            raise self.damaged(f"its {name} table has the wrong type")
        if layout == h5py.h5d.CHUNKED and properties.get_chunk()[0] * dtype.itemsize > _MAX_CHUNK_BYTES:
            raise self.damaged(f"its {name} table has oversized chunks")
        if handle.shape[0] > MAX_ROWS.get(name, math.inf):
            raise CaptureFileError(f"{self.path} is too large: its {name} table has over {MAX_ROWS[name]:,} rows.")
        return h5py.Dataset(handle, readonly=True)

    def _committed_lengths(self, table: h5py.Dataset, advance: Advance | None) -> dict[str, int]:
        """Trust only commits whose checksum holds: missing data reads as zeros, and zeros compare equal."""
        size = os.path.getsize(self.path)
        if len(table) * COMMIT.itemsize > size:
            raise self.damaged("it declares more commits than it has room for")
        lengths = dict.fromkeys(TABLES, 0)
        cursors = [_Cursor(dataset, advance) for dataset in self._datasets.values()]
        room = [len(dataset) for dataset in self._datasets.values()]
        count = len(table)
        commits = (commit for part in _Cursor(table, None).until(count) for commit in part.tolist())
        for number, (*ends, expected) in enumerate(commits, 1):
            stored = sum(end * dtype.itemsize for end, dtype in zip(ends, TABLES.values(), strict=True))
            fits = stored <= size and all(map(le, lengths.values(), ends)) and all(map(le, ends, room))
            parts = (part for cursor, end in zip(cursors, ends, strict=True) for part in cursor.until(end))
            if not fits or checksum(ends, parts) != expected:
                if number == count and self._file.swmr_mode:
                    break  # the writer was killed during its last commit
                raise self.damaged(f"commit {number} of {count} fails its checksum")
            lengths = dict(zip(TABLES, ends, strict=True))
        return lengths


def _read(dataset: h5py.Dataset, start: int, stop: int) -> Array:
    """In the file's own type, which skips a conversion that h5py's slicing would make row by row."""
    rows = np.empty(stop - start, dataset.dtype)
    if len(rows):
        space = dataset.id.get_space()
        space.select_hyperslab((start,), (len(rows),))
        dataset.id.read(h5py.h5s.create_simple((len(rows),)), space, rows, dataset.id.get_type())
    return rows


class _Cursor:
    """Reads a table once, in large pieces, however small its commits are."""

    def __init__(self, dataset: h5py.Dataset, advance: Advance | None) -> None:
        self._dataset, self._advance = dataset, advance
        self._position = 0
        self._ahead = _read(dataset, 0, 0)

    def until(self, end: int) -> Iterator[Array]:
        while self._position < end:
            if not len(self._ahead):
                self._read_ahead(end)
            part, self._ahead = self._ahead[: end - self._position], self._ahead[end - self._position :]
            self._position += len(part)
            yield part

    def _read_ahead(self, end: int) -> None:
        stop = self._position + _READ_BYTES // self._ahead.itemsize
        try:
            self._ahead = _read(self._dataset, self._position, min(stop, len(self._dataset)))
        except OSError:  # a killed writer may have left rubbish after its last commit
            self._ahead = _read(self._dataset, self._position, min(stop, end))
        if self._advance:
            self._advance(self._ahead.nbytes)


def _open(path: Path) -> h5py.File:
    if not os.path.exists(path):
        raise CaptureFileError(f"{path} does not exist.")
    if not path.is_file():
        raise CaptureFileError(f"{path} is {'a folder' if path.is_dir() else 'not a plain file'}, not a capture.")
    if not os.access(path, os.R_OK):
        raise CaptureFileError(f"{path} cannot be read: permission denied.")
    if path.stat().st_size == 0:
        raise CaptureFileError(f"{path} is empty.")
    with open(path, "rb") as file:
        start = file.read(FLAGS_AT + 1)
    if not start.startswith(_SIGNATURE):
        raise CaptureFileError(f"{path} is not a capture: it is not an HDF5 file.")
    # In older versions HDF5's own structures have no checksums, and damage to them can crash it.
    if len(start) > len(_SIGNATURE) and start[len(_SIGNATURE)] != _CHECKSUMMED_VERSION:
        raise CaptureFileError(f"{path} is an HDF5 file, but not a bisect-repro capture.")
    try:
        return h5py.File(path, "r", **_ACCESS)
    except OSError as error:
        if "locking flag" in str(error):  # this process has it open with plain h5py too
            return h5py.File(path, "r", rdcc_nbytes=0)
        if not (is_unclosed(start) or "already open" in str(error) or "SWMR" in str(error)):
            raise CaptureFileError(f"{path} is truncated or damaged: {error}") from error
    try:
        return open_unclosed(path)
    except OSError as error:
        raise CaptureFileError(f"{path} was not closed, and is damaged or still being written: {error}") from error
