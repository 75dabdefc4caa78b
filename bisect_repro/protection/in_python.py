"""Protects files from inside a Python process, on a system that cannot pause its calls from outside."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bisect_repro.protection.journal import Journal
from bisect_repro.protection.originals import Originals
from bisect_repro.protection.scope import Scope

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
REPLACING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
UPDATING = os.O_RDWR | os.O_CREAT
_NO_FOLDER = -1


class PythonGuard:
    """Python announces its own changes through audit events. Those of native code must be told to `opens`."""

    def __init__(self, store: Path, own_folders: Sequence[str]) -> None:
        self._journal = Journal(store)
        self._originals = Originals(self._journal, Scope(own_folders))
        self._here = threading.local()
        self._handlers: dict[str, Callable[..., None]] = {
            "open": lambda path, mode, flags: self.opens(path, flags),
            "os.truncate": lambda path, length: self.opens(path, UPDATING),
            "sqlite3.connect": self._connects,
            "os.remove": self._removes,
            "os.rmdir": self._removes,
            "os.rename": self._renames,
            "os.mkdir": lambda path, mode, folder: self._creates(path, folder),
            "os.link": lambda _, path, __, folder: self._creates(path, folder),
            "os.symlink": lambda _, path, folder: self._creates(path, folder),
            "os.chmod": lambda path, *_: self._sets_attributes(path),
            "os.utime": lambda path, *_: self._sets_attributes(path),
        }

    def install(self) -> None:
        sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        handler = self._handlers.get(event)
        if handler and not getattr(self._here, "busy", False) and not isinstance(arguments[0], int):
            handler(*arguments)

    @contextmanager
    def _turn(self) -> Iterator[Originals]:
        self._here.busy = True  # our own work with files is audited too
        try:
            with self._journal.locked():
                self._originals.catch_up()
                yield self._originals
        finally:
            self._here.busy = False

    def opens(self, name: Any, flags: int) -> None:
        """The writes that follow are not seen, so all that they could reach is kept now."""
        if not flags & _WRITING or not self._journal.store.is_dir():
            return
        path = os.path.realpath(os.fsdecode(name))
        with self._turn() as originals:
            originals.before_opening(path, flags)
            if flags & (os.O_TRUNC | os.O_EXCL) or not os.path.isfile(path):
                return
            status = os.stat(path)
            if flags & os.O_APPEND and not flags & os.O_RDWR:
                originals.before_writing(path, status, start=status.st_size)
            else:
                originals.before_unseen_writes(path, status)

    def _connects(self, database: Any) -> None:
        if isinstance(database, str | os.PathLike) and database not in ("", ":memory:"):
            self.opens(database, UPDATING)

    def _creates(self, name: Any, folder: int) -> None:
        with self._turn() as originals:
            originals.before_creating(_path_of(name, folder))

    def _removes(self, name: Any, folder: int) -> None:
        with self._turn() as originals:
            originals.before_removing(_path_of(name, folder))

    def _renames(self, name: Any, new_name: Any, folder: int, new_folder: int) -> None:
        with self._turn() as originals:
            originals.before_renaming(_path_of(name, folder), _path_of(new_name, new_folder))

    def _sets_attributes(self, name: Any) -> None:
        with self._turn() as originals:
            originals.before_setting_attributes(os.path.realpath(os.fsdecode(name)))


def _path_of(name: Any, folder: int) -> str:
    base = os.getcwd() if folder <= _NO_FOLDER else _path_of_descriptor(folder)
    parent, last = os.path.split(os.path.join(base, os.fsdecode(name)).rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(parent), last))


def _path_of_descriptor(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{descriptor}")
