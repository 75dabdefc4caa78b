"""Sets aside what a change to a file is about to destroy, copying as little as it can."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from bisect_repro.protection.journal import (
    Attributes,
    Block,
    Created,
    Entry,
    FolderRemoved,
    FolderTime,
    Identity,
    Journal,
    Kept,
    Renamed,
    TooLarge,
    Written,
    identity_of,
)
from bisect_repro.protection.scope import Scope

STORE_NAME = ".bisect-repro-originals"
LARGEST_COPY = 256 * 2**20
_BLOCK = 2**20
_LARGEST_TRUNCATED_IN_PLACE = 16 * 2**20  # a larger file is moved aside, which other links to it would not follow


class Originals:
    """Call a method before the change that it names, with absolute paths that have no link among their folders.

    A method raises OSError if it cannot keep the original. The change must then not be made.
    """

    def __init__(self, journal: Journal, scope: Scope) -> None:
        self._journal = journal
        self._scope = scope
        self._read_up_to = 0
        self._created: set[str] = set()
        self._timed_folders: set[str] = set()
        self._kept_at: dict[Identity, str] = {}
        self._sizes: dict[Identity, int] = {}
        self._blocks: set[tuple[Identity, int]] = set()
        self._too_large: set[Identity] = set()
        self._stores = [journal.store]
        self.catch_up()

    def catch_up(self) -> None:
        """Learn what other processes have set aside."""
        for _, entry in self._journal.read(self._read_up_to):
            self._remember(entry)
        self._read_up_to = self._journal.length

    def before_opening(self, path: str, flags: int) -> None:
        status = _status_of(path)
        if status is None and flags & os.O_CREAT:
            self.before_creating(path)
        elif status and flags & os.O_TRUNC and not flags & os.O_EXCL and os.access(path, os.W_OK):
            self._before_emptying(path, status)

    def before_creating(self, path: str) -> None:
        is_new = path not in self._created and self._scope.covers(path) and not os.path.lexists(path)
        if is_new and os.path.isdir(os.path.dirname(path)):
            self._keep_time(os.path.dirname(path))
            self._add(Created(path))

    def would_lose(self, path: str, status: os.stat_result) -> bool:
        """Whether a write to this file would reach an original, which may by now have no name but the store's."""
        if not stat.S_ISREG(status.st_mode):
            return False
        return identity_of(status) in self._kept_at or self._is_original(path, status)

    def before_writing(self, path: str, status: os.stat_result, start: int = 0, stop: int | None = None) -> None:
        """Keep the file's size, and its blocks from `start` to `stop` or to its end."""
        if not self.would_lose(path, status):
            return
        file = identity_of(status)
        path = self._kept_at.get(file, path)
        if file not in self._sizes:
            self._add(Written(path, file, status.st_size, status.st_mtime_ns))
        size = self._sizes[file]
        stop = size if stop is None else min(stop, size)
        for offset in range(start - start % _BLOCK, stop, _BLOCK) if start < stop else ():
            if (file, offset) not in self._blocks:
                self._keep_block(path, file, offset)

    def before_unseen_writes(self, path: str, status: os.stat_result) -> None:
        """Keep a file that may be written where we cannot see it, as through a memory map.

        A data set is often opened like that and only read, so a large file is not copied.
        """
        file = identity_of(status)
        if self._sizes.get(file, status.st_size) <= LARGEST_COPY:
            self.before_writing(path, status)
        elif self._is_original(path, status) and file not in self._too_large:
            self._add(TooLarge(path, file, status.st_mtime_ns))

    def before_removing(self, path: str) -> None:
        self._refuse_if_in_a_store(path)
        status = _status_of(path)
        if status is None or not self._is_original(path, status):
            return
        if stat.S_ISDIR(status.st_mode):
            self._keep_time(os.path.dirname(path))
            self._keep_time(path)
            self._add(FolderRemoved(path, stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid))
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            self._keep_whole(path, status)

    def before_renaming(self, path: str, to: str) -> None:
        self._refuse_if_in_a_store(path)
        status, replaced = _status_of(path), _status_of(to)
        if status is None or (replaced and os.path.samestat(status, replaced)):
            return
        is_folder = stat.S_ISDIR(status.st_mode)
        if replaced and (stat.S_ISDIR(replaced.st_mode) != is_folder or (is_folder and os.listdir(to))):
            return  # the call will fail
        self._keep_time(os.path.dirname(path))
        self._keep_time(os.path.dirname(to))
        self.before_removing(to)
        # The entries for a folder's files name them by its present path, so even a new folder must be moved back.
        if self._is_original(path, status) or (is_folder and self._scope.covers(path)):
            self._add(Renamed(path, to))
        elif self._scope.covers(to) and to not in self._created:
            self._add(Created(to))

    def before_setting_attributes(self, path: str) -> None:
        status = _status_of(path)
        if status is None or stat.S_ISLNK(status.st_mode) or not self._scope.covers(path):
            return
        # A new folder counts too, since it cannot be emptied while it is read-only.
        if self._is_original(path, status) or stat.S_ISDIR(status.st_mode):
            self._add(Attributes(path, stat.S_IMODE(status.st_mode), status.st_mtime_ns))

    def _refuse_if_in_a_store(self, path: str) -> None:
        """A script that empties its folder would take the originals with it."""
        if STORE_NAME in path and any(Path(path).is_relative_to(store) for store in self._stores):
            raise PermissionError(errno.EPERM, "bisect-repro keeps your original files here", path)

    def _is_original(self, path: str, status: os.stat_result) -> bool:
        """Whether a file was there before the run and is to be protected. A new name can be a second link to one."""
        if status.st_nlink == 0 or not self._scope.covers(path):
            return False
        return path not in self._created or (status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode))

    def _before_emptying(self, path: str, status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode) or not self._is_original(path, status):
            return
        if status.st_size <= _LARGEST_TRUNCATED_IN_PLACE or not self._move_aside(path, status):
            self.before_writing(path, status)

    def _keep_time(self, folder: str) -> None:
        if folder in self._timed_folders or folder in self._created or not self._scope.covers(folder):
            return
        status = _status_of(folder)
        if status and not status.st_mode & stat.S_ISVTX:  # every program writes to one such as /tmp
            self._add(FolderTime(folder, status.st_mtime_ns))

    def _keep_block(self, path: str, file: Identity, offset: int) -> None:
        kept = self._journal.store / uuid.uuid4().hex
        with open(path, "rb") as original:
            original.seek(offset)
            kept.write_bytes(original.read(_BLOCK))
        self._add(Block(path, file, offset, str(kept)))

    def _keep_whole(self, path: str, status: os.stat_result) -> None:
        if self._keep_with(_link, path, status) or self._move_aside(path, status):
            return
        if not os.access(os.path.dirname(path), os.W_OK):
            return  # the call will fail
        kept = str(self._journal.store / uuid.uuid4().hex)
        shutil.copy2(path, kept, follow_symlinks=False)
        self._add(Kept(path, kept, ""))

    def _move_aside(self, path: str, status: os.stat_result) -> bool:
        """Leave an empty file in its place, for the script to delete or fill."""
        if not self._keep_with(os.rename, path, status):
            return False
        self._add(Created(path))
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, stat.S_IMODE(status.st_mode)))
        return True

    def _keep_with(self, put: Callable[[str, str], None], path: str, status: os.stat_result) -> bool:
        """Link or move a file into a store. Either works only within one file system."""
        self._keep_time(os.path.dirname(path))
        for store in self._stores_for(path, status):
            kept, length = str(store / uuid.uuid4().hex), self._journal.length
            entry = Kept(path, kept, identity_of(status))
            self._journal.add(entry)
            try:
                put(path, kept)
            except OSError as error:
                self._journal.cut(length)
                if error.errno == errno.EXDEV:
                    continue
                return False
            self._remember(entry)
            self._read_up_to = self._journal.length
            return True
        return False

    def _stores_for(self, path: str, status: os.stat_result) -> Iterator[Path]:
        """The stores that exist, and then new ones, as far above the file as they can be made."""
        yield from list(self._stores)
        for folder in reversed(Path(path).parents):
            store = folder / f"{STORE_NAME}-{uuid.uuid4().hex[:8]}"
            if folder.stat().st_dev == status.st_dev and os.access(folder, os.W_OK):
                self._keep_time(str(folder))
                self._add(Created(str(store)))
                store.mkdir(0o700)
                yield store

    def _add(self, entry: Entry) -> None:
        self._journal.add(entry)
        self._remember(entry)
        self._read_up_to = self._journal.length

    def _remember(self, entry: Entry) -> None:
        match entry:
            case Created(path) if os.path.basename(path).startswith(f"{STORE_NAME}-"):
                self._stores.append(Path(path))
            case Created(path):
                self._created.add(path)
            case FolderTime(path, _):
                self._timed_folders.add(path)
            case Kept(_, kept, file):
                self._kept_at[file] = kept
            case Renamed(path, to):  # an original may arrive, and what is made at the old name needs a new entry
                folders = path + os.sep, to + os.sep
                self._created = {each for each in self._created if not (each + os.sep).startswith(folders)}
                self._timed_folders = {each for each in self._timed_folders if not (each + os.sep).startswith(folders)}
            case Written(_, file, size, _):
                self._sizes[file] = size
            case Block(_, file, offset, _):
                self._blocks.add((file, offset))
            case TooLarge(_, file, _):
                self._too_large.add(file)


def _status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _link(path: str, kept: str) -> None:
    os.link(path, kept, follow_symlinks=False)
