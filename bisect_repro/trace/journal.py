"""Appending to the HDF5 file so that a kill or a full disk loses nothing already committed."""

import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import h5py
import numpy as np
from xxhash import xxh3_64

from bisect_repro.outputs import check_room
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.declaring import CaptureNote
from bisect_repro.trace.definitions import encode_line
from bisect_repro.trace.descriptors import Descriptor, standard_streams_taken
from bisect_repro.trace.layout import CHUNK_BYTES, COMMIT, FORMAT_VERSION, MAGIC, SMALL_CHUNK_BYTES, TABLES
from bisect_repro.trace.notes import HeapNote

# With a chunk cache, HDF5 crashes at exit after a write has failed. Locks would stop readers of a live capture.
_ACCESS = {"libver": ("v110", "v110"), "rdcc_nbytes": 0, "locking": False}
_SECONDS_BETWEEN_SYNCS = 10.0


def checksum(lengths: Iterable[int], parts: Iterable[Array]) -> int:
    """The digest of a commit: the tables' new lengths, then the rows it added, table by table."""
    hasher = xxh3_64(np.array(list(lengths), "<u8").tobytes())
    for part in parts:
        hasher.update(part.view(np.uint8).data)
    return hasher.intdigest()


class Journal:
    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._datasets = {name: file[name] for name in (*TABLES, "commits")}
        self._lengths = {name: len(dataset) for name, dataset in self._datasets.items()}
        self._types = {name: dataset.id.get_type() for name, dataset in self._datasets.items()}
        self._write_failed = False
        self._synced_at = time.monotonic()
        self._descriptor = Descriptor(file.id.get_vfd_handle())

    @classmethod
    def create(cls, path: Path) -> Self:
        with standard_streams_taken():
            file = h5py.File(path, "x", **_ACCESS)
        file["format"] = np.frombuffer(f"{MAGIC} {FORMAT_VERSION}".encode(), np.uint8)
        for name, dtype in (TABLES | {"commits": COMMIT}).items():
            rows = CHUNK_BYTES.get(name, SMALL_CHUNK_BYTES) // dtype.itemsize
            file.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(rows,))
        file.swmr_mode = True
        return cls(file)

    def commit(self, rows: Mapping[str, Array]) -> None:
        """Lengths advance only at the end, so a commit that was interrupted can be made again."""
        self._descriptor.check()
        lengths = {name: self._lengths[name] + len(rows.get(name, ())) for name in TABLES}
        added = {name: rows[name] for name in TABLES if len(rows.get(name, ()))}
        commit = np.array([(*lengths.values(), checksum(lengths.values(), added.values()))], COMMIT)
        try:
            for name, part in (added | {"commits": commit}).items():
                self._write(name, part)
            self._file.flush()
            if time.monotonic() - self._synced_at > _SECONDS_BETWEEN_SYNCS:
                self._sync()
        except Exception:
            self._write_failed = True
            raise
        self._lengths = lengths | {"commits": self._lengths["commits"] + 1}

    def _sync(self) -> None:
        """What is only in the system's cache is lost with the machine."""
        self._descriptor.sync()
        self._synced_at = time.monotonic()

    def end_with(self, *notes: tuple[str, object]) -> None:
        """Never raises. After a failed write the file stays unclosed, since closing would mark it as whole."""
        with contextlib.suppress(Exception):
            lines = b"".join(encode_line(name, value) for name, value in notes)
            self.commit({"metadata": np.frombuffer(lines, np.uint8)})
            if not self._write_failed:
                self.close()
                return
        self.disown()

    def end_with_data(self, kind: type[HeapNote], data: bytes) -> None:
        note = kind(self._lengths["heap"], len(data))
        try:
            self.commit({"heap": np.frombuffer(data, np.uint8)})
        except Exception:
            self.disown()
        else:
            self.end_with(note.stored())

    def _write(self, name: str, rows: Array) -> None:
        # h5py's high-level slicing costs several times the write itself.
        dataset, start = self._datasets[name].id, self._lengths[name]
        dataset.set_extent((start + len(rows),))
        space = dataset.get_space()
        space.select_hyperslab((start,), (len(rows),))
        dataset.write(h5py.h5s.create_simple((len(rows),)), space, rows, self._types[name])

    def close(self) -> None:
        self._file.close()

    def disown(self) -> None:
        """Make every later write go nowhere, HDF5's own at exit included: for a forked child, or after a failure."""
        if not self._descriptor.is_ours():
            with self._descriptor.borrowed(), contextlib.suppress(Exception):
                self._file.close()
            return
        self._descriptor.point_nowhere()
        # Closing would try to extend the null device, and h5py would print that failure.
        for handle in (self._file.id, *(dataset.id for dataset in self._datasets.values())):
            if handle.valid:
                h5py.h5i.inc_ref(handle)


def append_data(path: Path, kind: type[HeapNote], data: bytes) -> None:
    """Add bytes to the heap of a closed capture, with a note that says where. A full disk leaves it as it was."""
    with contextlib.suppress(OSError):
        check_room(path.parent, len(data))
        _reopened(path).end_with_data(kind, data)


def append_note(path: Path, note: CaptureNote) -> None:
    """Add a note to a capture that was closed. One that was not is left alone: it already reads as cut short."""
    append_notes(path, [note])


def append_notes(path: Path, notes: Sequence[CaptureNote]) -> None:
    if notes:
        with contextlib.suppress(OSError):
            _reopened(path).end_with(*(note.stored() for note in notes))


def _reopened(path: Path) -> Journal:
    file = h5py.File(path, "r+", **_ACCESS)
    file.swmr_mode = True  # so that a failed write costs only what is being added
    return Journal(file)
