"""Takes back the changes in a journal, from the last to the first."""

import contextlib
import os
import shutil
import stat
from pathlib import Path

from bisect_repro.errors import RunError
from bisect_repro.protection.journal import (
    Attributes,
    Block,
    Created,
    Entry,
    FolderRemoved,
    FolderTime,
    Journal,
    Kept,
    Renamed,
    TooLarge,
    Written,
)


class Undo:
    """A change that is in the journal may have failed, or never have been made, so each step looks first."""

    def __init__(self, journal: Journal, spare_to: Path | None = None) -> None:
        """With `spare_to`, whatever is replaced or removed goes to that folder."""
        self.lost: list[str] = []  # the files that changed with no original kept
        self._journal = journal
        self._spare_to = spare_to
        self._spared: set[str] = set()

    def run(self) -> None:
        with self._journal.locked():
            for position, entry in reversed(self._journal.read()):
                try:
                    self._take_back(entry)
                except OSError as error:
                    raise RunError(
                        f"{entry.path} could not be put back: {error.strerror}. The originals are still in "
                        f"{self._journal.store}. Remove the obstacle, and run: bisect-repro restore"
                    ) from error
                # An entry that was taken back twice could remove an original that is already in place.
                self._journal.cut(position)
                if isinstance(entry, Block):
                    os.unlink(entry.kept)

    def _take_back(self, entry: Entry) -> None:
        match entry:
            case Created(path):
                self._remove(path)
            case Kept(path, kept, "") if _looks_like(kept, path):  # as another user's, which nobody could remove
                os.unlink(kept)
            case Kept(path, kept, _) if os.path.lexists(kept):
                self._put_back(kept, path)
            case Renamed(path, to) if os.path.lexists(to) and not os.path.lexists(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.rename(to, path)
            case FolderRemoved(path, mode, owner, group) if not os.path.lexists(path):
                os.makedirs(path)
                with contextlib.suppress(PermissionError):  # only root may give a folder away
                    os.chown(path, owner, group)
                os.chmod(path, mode)
            case FolderTime(path, modified) if os.path.isdir(path):
                _set_time(path, modified)
            case Block(path, _, offset, kept) if os.path.isfile(path):
                self._write_block(path, offset, Path(kept).read_bytes())
            case Written(path, _, size, modified) if os.path.isfile(path):
                self._set_size(path, size)
                _set_time(path, modified)
            case Attributes(path, mode, modified) if os.path.exists(path):
                if stat.S_IMODE(os.stat(path).st_mode) != mode:
                    os.chmod(path, mode)
                _set_time(path, modified)
            case TooLarge(path, _, modified) if os.path.isfile(path) and os.stat(path).st_mtime_ns != modified:
                self.lost.append(path)

    def _remove(self, path: str) -> None:
        """Remove what a run made. A folder stays if another program has put something in it."""
        if os.path.isdir(path) and not os.path.islink(path):
            with contextlib.suppress(OSError):
                os.rmdir(path)
        elif os.path.lexists(path):
            self._spare(path)
            os.unlink(path)

    def _put_back(self, kept: str, path: str) -> None:
        if not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
        elif os.path.samestat(os.lstat(kept), os.lstat(path)):
            os.unlink(kept)
            return
        else:
            self._remove(path)
        shutil.move(kept, path)

    def _write_block(self, path: str, offset: int, block: bytes) -> None:
        with open(path, "rb") as file:
            file.seek(offset)
            if file.read(len(block)) == block:
                return
        self._spare(path)
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write(block)

    def _set_size(self, path: str, size: int) -> None:
        if os.path.getsize(path) != size:
            self._spare(path)
            os.truncate(path, size)

    def _spare(self, path: str) -> None:
        if self._spare_to is None or path in self._spared:
            return
        self._spared.add(path)
        copy = self._spare_to / Path(path).relative_to(Path(path).anchor)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy, follow_symlinks=False)


def _looks_like(copy: str, path: str) -> bool:
    try:
        a, b = os.lstat(copy), os.lstat(path)
    except OSError:
        return False
    return (a.st_size, a.st_mtime_ns) == (b.st_size, b.st_mtime_ns)


def _set_time(path: str, modified: int) -> None:
    with contextlib.suppress(OSError):  # only a file's owner may, and some file systems let nobody
        os.utime(path, ns=(os.stat(path).st_atime_ns, modified))
