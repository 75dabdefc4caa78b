"""The list of changes that a run was about to make to files. Each is written before the change itself."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

Identity = str  # of a file, whatever its name


class Created(NamedTuple):
    """Nothing was at this path."""

    path: str


class Kept(NamedTuple):
    """The file at this path was to be deleted or replaced, and is now also at `kept`."""

    path: str
    kept: str
    file: Identity  # empty if `kept` is a copy


class Renamed(NamedTuple):
    path: str
    to: str


class FolderRemoved(NamedTuple):
    path: str
    mode: int
    owner: int
    group: int


class FolderTime(NamedTuple):
    """A name was to be added to the folder or removed from it. Scripts find their latest checkpoint by this time."""

    path: str
    modified: int


class Written(NamedTuple):
    """The file was to be written in place. The blocks that were then overwritten follow in entries of their own."""

    path: str
    file: Identity
    size: int
    modified: int  # in nanoseconds


class Block(NamedTuple):
    path: str
    file: Identity
    offset: int
    kept: str


class Attributes(NamedTuple):
    """The file's mode or time was to be set."""

    path: str
    mode: int
    modified: int


class TooLarge(NamedTuple):
    """The file was opened for writes that cannot be seen coming, and was too large to copy."""

    path: str
    file: Identity
    modified: int


Entry = Created | Kept | Renamed | FolderRemoved | FolderTime | Written | Block | Attributes | TooLarge
_KINDS = {kind.__name__: kind for kind in Entry.__args__}


def identity_of(status: os.stat_result) -> Identity:
    return f"{status.st_dev}:{status.st_ino}"


class Journal:
    """A file in the store, with an entry on each line. Several processes may add to it, each under the lock."""

    def __init__(self, store: Path) -> None:
        self.store = store
        self._path = store / "journal"

    @contextmanager
    def locked(self) -> Iterator[None]:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile has the descriptor too
            os.close(descriptor)

    @property
    def length(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def add(self, entry: Entry) -> None:
        line, length = json.dumps([type(entry).__name__, *entry]) + "\n", self.length
        try:
            with open(self._path, "a") as file:
                file.write(line)
        except OSError:
            self.cut(length)  # a full disk leaves half a line
            raise

    def read(self, start: int = 0) -> list[tuple[int, Entry]]:
        """The entries from a position on, each with its own position."""
        if self.length <= start:
            return []
        entries = []
        with open(self._path, "rb") as file:
            file.seek(start)
            for line in file:
                if line.endswith(b"\n"):  # else its writer was killed, and the change was never made
                    kind, *fields = json.loads(line)
                    entries.append((start, _KINDS[kind](*fields)))
                start += len(line)
        return entries

    def cut(self, length: int) -> None:
        os.truncate(self._path, length)
