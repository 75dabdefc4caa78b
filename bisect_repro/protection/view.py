"""The files as a run sees them: the user's own, with the run's changes laid over them.

Before a path changes, the view *takes* it: it makes an empty placeholder in the store, behind which the original still
shows. A placeholder can be renamed or removed at no cost. It is *filled* once the file itself is to change, and from
then on the original no longer shows. A link is copied at once, since a placeholder that is a link could lead a write
out of the store.

Every path here is absolute, and has no link among its folders. A method fails with the error that Linux would give.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping

from bisect_repro.protection.caches import Caches
from bisect_repro.protection.originals import Originals, copy_attributes
from bisect_repro.protection.store import FOLDER_PREFIX, Store, is_within, moved

_NOT_FILES = ("/proc", "/sys")


class View:
    def __init__(self, store: Store, originals: Originals, caches: Caches, taken: Mapping[str, str | None]) -> None:
        self.taken = dict(taken)  # each with the original that shows there, or None if only the store counts
        self.revision = 0  # grows whenever a path may have come to mean something else
        self.trees = store.trees
        self.own_folders = (os.path.dirname(store.folder), *store.elsewhere.values())
        self._open_to_all = tuple(folder + "/" for folder in (*self.own_folders, *_NOT_FILES))
        self._hold_ours = {os.getcwd(), *map(os.path.dirname, self.own_folders)}
        self._originals = originals
        self._caches = caches
        self._added_to_caches: set[str] = set()
        # An open file or folder keeps its original's name in /proc, whatever the run has done with it since.
        self._sources = {path: original for path, original in taken.items() if original}
        self._new_names = {original: path for path, original in self._sources.items() if original != path}
        self._changed = {path for path, original in taken.items() if original != path}
        self._behind_folders: dict[str, str | None] = {}

    # What is where

    def real(self, path: str) -> str:
        """Where the file that the run sees at this path really is, or would be."""
        shown = self._shown_at(path)
        if shown == path or self._is_open_to_all(path):
            return path
        return shown or self.private(path)

    def private(self, path: str) -> str:
        """The path's place in the store."""
        top = next(top for top in self.trees if is_within(path, top))
        return moved(path, top, self.trees[top])

    def name_of(self, real: str) -> str:
        """The path at which the run sees a file or a folder that it has open."""
        real = self._originals.source_of(real)
        for top, tree in self.trees.items():
            if is_within(real, tree):
                return moved(real, tree, top)
        original = real
        while self._new_names and original != "/" and not self._is_open_to_all(real):
            if original in self._new_names:
                return moved(real, original, self._new_names[original])
            original = os.path.dirname(original)
        return real

    def status(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(self.real(path))
        except FileNotFoundError:
            return None

    @property
    def may_differ(self) -> bool:
        """False if every path means what it really does."""
        return bool(self._changed or self._originals.snapshots)

    def forget_what_is_gone(self) -> None:
        """Call this only while no call is under way that is to create a file."""
        if not any(map(self.leaves_a_mark, self._changed)):
            self._changed.clear()

    def leaves_a_mark(self, path: str) -> bool:
        """Whether a path that was taken holds something in the store, or hides an original or its snapshot."""
        behind = self._behind(path)
        places = self.private(path), behind, behind and self._originals.snapshots.get(behind)
        return any(os.path.lexists(place) for place in places if place)

    def is_original(self, real: str) -> bool:
        """Whether a file that the run has open is one of the user's, or a snapshot of one."""
        real = self._originals.source_of(real)
        if real in self._added_to_caches:
            return real in self.taken
        return not self._is_open_to_all(real)

    def note_reading(self, path: str) -> None:
        real = self.real(path)
        if self.is_original(real) and "/__pycache__/" not in real:
            self._originals.note_reading(real)

    def time_of_change(self, path: str) -> int | None:
        """When the run last added or removed a name in one of the user's folders, whose own time does not show it."""
        original = self.taken.get(path)
        if original is None:
            return None
        placeholder = os.lstat(self.private(path))
        is_later = stat.S_ISDIR(placeholder.st_mode) and placeholder.st_mtime_ns > os.lstat(original).st_mtime_ns
        return placeholder.st_mtime_ns if is_later else None

    def folder_copied_to(self, path: str) -> str | None:
        """The user's folder that showed at this path until the run set its attributes, if there is one."""
        original = self._sources.get(path)
        if original is None or self.taken[path] is not None:
            return None
        return original if os.path.isdir(original) and not os.path.islink(original) else None

    def lists_otherwise(self, real: str) -> bool:
        """Whether the run must not see the names that a folder really has."""
        if self._is_open_to_all(real):
            return False
        return real in self._hold_ours or self.name_of(real) in self.taken

    def entries(self, folder: str) -> Iterator[os.DirEntry[str]]:
        """What is in a folder: the original entries in their order, and then the new ones."""
        private = {}
        with contextlib.suppress(FileNotFoundError):
            private = {entry.name: entry for entry in os.scandir(self.private(folder))}
        original = self._original_of(folder)
        originals: Iterable[os.DirEntry[str]] = os.scandir(original) if original else []
        for entry in originals:
            path = os.path.join(folder, entry.name)
            is_ours = path in self.own_folders or entry.name.startswith(FOLDER_PREFIX)
            if not is_ours and self._original_of(path) == entry.path and self._shown_at(path):
                private.pop(entry.name, None)
                yield entry
        yield from private.values()

    def _shown_at(self, path: str) -> str | None:
        """The original or its snapshot, if either shows at this path."""
        original = self._original_of(path)
        return original and self._originals.snapshots.get(original, original)

    def _original_of(self, path: str) -> str | None:
        return self.taken[path] if path in self.taken else self._behind(path)

    def _behind(self, path: str) -> str | None:
        """The original that would show at this path, had the run not taken it."""
        folder, name = os.path.split(path)
        if not name:
            return path
        if folder not in self._behind_folders:
            self._behind_folders[folder] = self._original_of(folder)
        behind = self._behind_folders[folder]
        if behind is None:
            return None
        return path if behind == folder else os.path.join(behind, name)

    def _is_open_to_all(self, path: str) -> bool:
        return (path + "/").startswith(self._open_to_all)

    def _is_shared(self, path: str) -> bool:
        """Whether a change to this path is really made. A cache takes new files, and keeps those that it had."""
        if self._is_open_to_all(path):
            return True
        if path in self.taken or self._shown_at(path) != path:
            return False
        if not os.path.lexists(path):
            return self._caches.hold(path) or self._caches.lie_below(path)
        return path in self._added_to_caches or self._is_lock_of_a_cache(path)

    def _is_lock_of_a_cache(self, path: str) -> bool:
        """A private lock would let the run and another program download to one file at once.

        A file with contents, such as the `poetry.lock` of a model's repository, only has that name.
        """
        return path.endswith(".lock") and self._caches.hold(path) and os.lstat(path).st_size == 0

    def _may_really_move(self, path: str) -> bool:
        """A folder that the run has added to a cache must stay if another program has put something in it."""
        if self._is_open_to_all(path):
            return True
        return self._is_shared(path) and all(map(self._is_shared, _really_below(path)))

    # Changes. Those that return a path leave the change itself to the run, which must make it at that path.

    def to_create(self, path: str, *, may_share: bool = True) -> str:
        if self.status(path):
            raise _error(errno.EEXIST)
        if (may_share and self._is_shared(path)) or self._is_open_to_all(path):
            self._added_to_caches.add(path)
            return path
        self._take_name(path)
        self._show(path, None)
        return self.private(path)

    def to_write(self, path: str, *, empties: bool) -> str:
        """For a regular file that exists."""
        if self._is_shared(path):
            return path
        if original := self._original_of(path):
            _check_writable(self.real(path))
            if not empties:
                self._originals.take_snapshot(original)
            self._fill(path, with_contents=not empties)
        return self.private(path)

    def to_set_attributes(self, path: str) -> str:
        if self._is_shared(path):
            return path
        if stat.S_ISCHR(os.lstat(self.real(path)).st_mode):  # a GPU's driver sets the modes of its devices
            return self.real(path)
        self._fill(path, with_contents=True)
        return self.private(path)

    def remove(self, path: str, *, as_folder: bool) -> None:
        delete = os.rmdir if as_folder else os.unlink
        self._forget_lookups()
        if self._is_shared(path):
            delete(path)
            self._added_to_caches.discard(path)  # the next file of this name may be another program's
            return
        os.lstat(self.real(path))
        self._take_name(path)
        if as_folder:
            self._check_empty(path)
        delete(self.private(path))
        self._lose_name(path)
        self._show(path, None)

    def rename(self, path: str, to: str) -> None:
        status, replaced = os.lstat(self.real(path)), self.status(to)
        if replaced and os.path.samestat(status, replaced):
            return
        self._forget_lookups()
        if self._may_really_move(path):
            self._rename_shared(path, to)
            return
        if self._is_open_to_all(to):
            raise _error(errno.EXDEV)
        self._take_name(path)
        self._take_name(to)
        is_folder = stat.S_ISDIR(status.st_mode)
        if is_folder and not is_within(to, path):
            self._check_empty(to)
        os.rename(self.private(path), self.private(to))
        self._lose_name(to)
        if is_folder:
            self._move_contents(path, to)
        self._show(to, self._original_of(path))
        self._show(path, None)
        if original := self._sources.pop(path, None):
            self._give_name(original, to)

    def _move_contents(self, folder: str, to: str) -> None:
        """Have all that was taken in a folder follow it to its new name."""
        for inner in [path for path in self.taken if path.startswith(to + "/")]:
            del self.taken[inner]
        for inner in [path for path in self.taken if path.startswith(folder + "/")]:
            self._show(moved(inner, folder, to), self.taken.pop(inner))
            if original := self._sources.pop(inner, None):
                self._give_name(original, moved(inner, folder, to))

    def _give_name(self, original: str, path: str) -> None:
        self._sources[path] = original
        if original == path:
            self._new_names.pop(original, None)
        else:
            self._new_names[original] = path

    def _lose_name(self, path: str) -> None:
        """A folder that is open stays removed, even if another is made in its place."""
        if original := self._sources.pop(path, None):
            self._new_names[original] = f"{path} (deleted)"

    def _rename_shared(self, path: str, to: str) -> None:
        """As when a compiler has written a draft in its cache, and puts that in place."""
        names = [path, *_really_below(path)]
        if self._is_shared(to):
            os.rename(path, to)
            self._added_to_caches.update(moved(name, path, to) for name in names)
        else:
            self._move_into_store(path, to)
        self._added_to_caches.difference_update(names)

    def _move_into_store(self, path: str, to: str) -> None:
        self._take_name(to)
        self._check_empty(to)
        if os.path.isdir(path) or os.path.isdir(self.private(to)):
            os.rename(path, self.private(to))
        else:  # the store may be on another disk
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.private(to))  # or a link there would be written through
            shutil.move(path, self.private(to))
        self._lose_name(to)
        self._show(to, None)

    def _check_empty(self, path: str) -> None:
        status = self.status(path)
        if status and stat.S_ISDIR(status.st_mode) and any(self.entries(path)):
            raise _error(errno.ENOTEMPTY)

    def _take_name(self, path: str) -> None:
        """Take a path that is to be added to its folder or removed from it."""
        _check_writable(self.real(os.path.dirname(path)))
        self._take(path)

    def _take(self, path: str) -> None:
        """Make the placeholders for a path and its folders, where an original shows."""
        if path in self.taken:
            return
        folder = os.path.dirname(path)
        if folder != path:
            self._take(folder)
        original, shown = self._original_of(path), self._shown_at(path)
        if not (original and shown and os.path.lexists(shown)):
            return
        private = self.private(path)
        with _keeping_time(os.path.dirname(private)):
            _make_placeholder(shown, private)
        self._show(path, None if os.path.islink(private) else original)
        self._give_name(original, path)

    def _fill(self, path: str, *, with_contents: bool) -> None:
        """Make a placeholder a copy of its original. A folder is filled with placeholders."""
        self._take(path)
        original, private = self._shown_at(path), self.private(path)
        if original is None:
            return
        mode = os.lstat(original).st_mode
        if stat.S_ISDIR(mode):
            for entry in list(self.entries(path)):
                self._take(os.path.join(path, entry.name))
        elif stat.S_ISREG(mode):
            if with_contents:
                self._originals.copy(original, private, path)
        else:  # a copy of a device, a pipe or a socket would lead nowhere
            raise _error(errno.EPERM)
        copy_attributes(original, private)
        self._show(path, None)

    def _show(self, path: str, original: str | None) -> None:
        self.taken[path] = original
        if original != path:
            self._changed.add(path)
        self._forget_lookups()

    def _forget_lookups(self) -> None:
        self._behind_folders.clear()
        self.revision += 1


def _make_placeholder(original: str, private: str) -> None:
    """It is of the original's kind, since a listing of its folder tells that."""
    mode = os.lstat(original).st_mode
    if stat.S_ISLNK(mode):
        os.symlink(os.readlink(original), private)
        copy_attributes(original, private)
    elif stat.S_ISDIR(mode):
        os.mkdir(private, 0o700)
        os.utime(private, ns=(0, 0))
    elif stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        os.mknod(private, stat.S_IFMT(mode) | 0o600)
    else:
        os.close(os.open(private, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def _really_below(path: str) -> Iterator[str]:
    """Every path in a real folder, at any depth. A file or a link has none."""
    if not os.path.islink(path):
        for folder, folders, files in os.walk(path):
            yield from (os.path.join(folder, name) for name in folders + files)


@contextlib.contextmanager
def _keeping_time(folder: str) -> Iterator[None]:
    """A placeholder is no change to its folder. Scripts find their latest checkpoint by that time."""
    status = os.stat(folder)
    yield
    os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))


def _check_writable(real: str) -> None:
    """The store would take a change that the script may not make, and the run would then go another way."""
    if not os.access(real, os.W_OK):
        is_read_only = os.statvfs(real).f_flag & os.ST_RDONLY
        raise _error(errno.EROFS if is_read_only else errno.EACCES)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
