"""Reads the user's files for a view: copies them, and keeps every run's start the same while others write to them."""

import contextlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from bisect_repro.errors import RunError
from bisect_repro.outputs import check_room
from bisect_repro.protection.store import Store

Version = list[int] | None  # a file's size and time, or None if there is no file
_LARGE = 2**28
_MOST_FOLLOWED = 200_000
_TIME_TO_SETTLE = 5.0
_SQLITE_HEADER = b"SQLite format 3\0"


class Originals:
    def __init__(self, store: Store, snapshots: Mapping[str, str | None]) -> None:
        self.snapshots = dict(snapshots)  # what shows in place of an original, which is nothing for None
        self.versions_read: dict[str, Version] = {}
        self.large_copies: dict[str, int] = {}  # with their sizes
        self._store = store
        self._sources = {copy: path for path, copy in snapshots.items()}

    def source_of(self, real: str) -> str:
        """The original of which a file is the snapshot. Any other file is given back."""
        return self._sources.get(real, real)

    def note_reading(self, path: str) -> None:
        """Remember what a run read, so that another program's change to it is not blamed on the script."""
        if path not in self.versions_read and len(self.versions_read) < _MOST_FOLLOWED and os.path.isfile(path):
            self.versions_read[path] = version_of(path)

    def take_snapshot(self, path: str) -> None:
        """From now on, show each run this file as it is at this moment. It is called before a run updates the file.

        Such a file is often shared, as a table of results is, and another job goes on writing to it.
        """
        if path in self.snapshots:
            return
        if _is_sqlite(path):
            # It is whole only with its log. The index of that log is made again by whoever opens it first.
            self._snapshot_together([path, f"{path}-wal", f"{path}-journal"])
            self.snapshots[f"{path}-shm"] = None
        elif os.path.getsize(path) < _LARGE:
            self._snapshot_together([path])
        else:
            self.note_reading(path)

    def _snapshot_together(self, paths: list[str]) -> None:
        """Copy the files again and again, until none changed meanwhile or the time is up."""
        os.makedirs(self._store.snapshots, exist_ok=True)
        folder = tempfile.mkdtemp(dir=self._store.snapshots)
        deadline = time.monotonic() + _TIME_TO_SETTLE
        while True:
            versions = list(map(version_of, paths))
            copies = {path: self._copy_into(folder, path) for path in paths}
            if versions == list(map(version_of, paths)) or time.monotonic() > deadline:
                break
        self.snapshots |= copies
        self._sources |= {copy: path for path, copy in copies.items()}
        for path, version in zip(paths, versions, strict=True):
            if self.versions_read.get(path) == version:  # later changes reach no run
                self.versions_read.pop(path, None)

    def _copy_into(self, folder: str, path: str) -> str | None:
        copy = os.path.join(folder, os.path.basename(path))
        try:
            self.copy(path, copy, path)
        except FileNotFoundError:
            return None
        return copy

    def copy(self, original: str, copy: str, name: str) -> None:
        """Copy a regular file, which the user knows by `name`. Raises RunError if the run cannot have it."""
        size = os.path.getsize(original)
        try:
            check_room(Path(copy).parent, size)
            shutil.copyfile(original, copy)
        except FileNotFoundError:
            raise
        except OSError as error:
            raise RunError(
                f"The script opens {name} ({size / 2**20:,.0f} MiB) for writing, and no private copy of it can be "
                f"made: {error.strerror or error}. The file is unchanged. If the script only reads it, open it "
                "read-only. Otherwise name a --folder on a disk with room, or change it for good with --keep-writes."
            ) from error
        copy_attributes(original, copy)
        if size >= _LARGE:
            self.large_copies[name] = size


def copy_attributes(original: str, copy: str) -> None:
    """As many as the store's file system takes. Only root may give a file away."""
    with contextlib.suppress(OSError):
        shutil.copystat(original, copy, follow_symlinks=False)
        status = os.lstat(original)
        os.lchown(copy, status.st_uid, status.st_gid)


def version_of(path: str) -> Version:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns] if stat.S_ISREG(status.st_mode) else None


def changed_since(versions: Mapping[str, Version]) -> list[str]:
    return [path for path, version in versions.items() if version_of(path) != version]


def _is_sqlite(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
