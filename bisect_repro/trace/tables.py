"""Opening a file that may be damaged or from a stranger, and reading only its committed rows."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from bisect_repro.errors import CaptureFileError
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.journal import checksum
from bisect_repro.trace.layout import COMMIT, FORMAT_VERSION, MAGIC, TABLES

_MAX_CHUNK_BYTES = 2**24
_READ_BYTES = 2**24
_HDF5_ERRORS = (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError)

Advance = Callable[[int], object]


class Tables:
    def __init__(self, path: Path, advance: Advance | None = None) -> None:
        self.path = path
        self._file = _open(path)
        try:
            with self._reading():
                self._check_format()
                self._datasets = {name: self._vetted(name, dtype) for name, dtype in TABLES.items()}
                self.lengths = self._committed_lengths(advance)
        except CaptureFileError:
            self._file.close()
            raise

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        stop = self.lengths[name] if stop is None else stop
        if not 0 <= start <= stop <= self.lengths[name]:
            raise self.damaged(f"it refers to rows beyond the end of its {name} table")
        with self._reading():
            rows: Array = self._datasets[name][start:stop]
        return rows

    def close(self) -> None:
        self._file.close()

    def damaged(self, reason: str) -> CaptureFileError:
        return CaptureFileError(f"{self.path} is damaged: {reason}. Copy it again, or capture the run again.")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _HDF5_ERRORS as error:
            raise self.damaged(f"HDF5 cannot read it ({error})") from error

    def _check_format(self) -> None:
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
        return h5py.Dataset(handle, readonly=True)

    def _committed_lengths(self, advance: Advance | None) -> dict[str, int]:
        """Trust only commits whose checksum holds: missing data reads as zeros, and zeros compare equal."""
        table = self._vetted("commits", COMMIT)
        size = os.path.getsize(self.path)
        if len(table) * COMMIT.itemsize > size:
            raise self.damaged("it declares more commits than it has room for")
        lengths = dict.fromkeys(TABLES, 0)
        commits = table[:]
        for number, commit in enumerate(commits, 1):
            ends = {name: int(commit[name]) for name in TABLES}
            stored = sum(ends[name] * dtype.itemsize for name, dtype in TABLES.items())
            fits = stored <= size and all(lengths[name] <= ends[name] <= len(self._datasets[name]) for name in TABLES)
            if not fits or checksum(ends.values(), self._parts(lengths, ends, advance)) != commit["checksum"]:
                if number == len(commits):
                    break  # the writer was killed during its last commit
                raise self.damaged(f"commit {number} of {len(commits)} fails its checksum")
            lengths = ends
        return lengths

    def _parts(self, starts: dict[str, int], ends: dict[str, int], advance: Advance | None) -> Iterator[Array]:
        for name, dtype in TABLES.items():
            rows = _READ_BYTES // dtype.itemsize
            for start in range(starts[name], ends[name], rows):
                part = self._datasets[name][start : min(start + rows, ends[name])]
                if advance:
                    advance(part.nbytes)
                yield part


def _open(path: Path) -> h5py.File:
    if not path.exists():
        raise CaptureFileError(f"{path} does not exist.")
    if not path.is_file():
        raise CaptureFileError(f"{path} is {'a folder' if path.is_dir() else 'not a plain file'}, not a capture.")
    if not os.access(path, os.R_OK):
        raise CaptureFileError(f"{path} cannot be read: permission denied.")
    if path.stat().st_size == 0:
        raise CaptureFileError(f"{path} is empty.")
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "signature" in str(error):
            raise CaptureFileError(f"{path} is not a capture: it is not an HDF5 file.") from error
        if "already open" not in str(error) and "SWMR" not in str(error):
            raise CaptureFileError(f"{path} is truncated or damaged: {error}") from error
    try:
        return h5py.File(path, "r", swmr=True, locking=False)  # its writer was killed, or is still running
    except OSError as error:
        raise CaptureFileError(f"{path} cannot be opened while it is being written: {error}") from error
