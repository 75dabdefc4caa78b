"""Finds the files that a run wrote. Native code leaves no mark, so those are found by their times."""

import contextlib
import glob
import os
import stat
import tempfile
from collections import deque
from collections.abc import Collection, Iterable, Iterator

from bisect_repro.protection.caches import Caches
from bisect_repro.protection.store import FOLDER_PREFIX, is_within
from bisect_repro.recording.core.stacks import split_installed

_MOST_ENTRIES = 50_000
_MOST_IN_AN_OLD_FOLDER = 500  # it has no new name, and so many files are a data set
_NEVER_RESULTS = ("/proc", "/sys", "/dev")


class Search:
    """Looks in the working folder, and at the paths that the script and its command name."""

    def __init__(self, since: int) -> None:
        """`since` is the file system's time at the start of the run, in nanoseconds."""
        self.found: dict[str, None] = {}
        self.gave_up = False
        self._since = since
        self._entries_left = _MOST_ENTRIES
        self._caches = Caches(os.environ)
        self._listed: set[str] = set()

    def look_at(self, paths: Iterable[str]) -> None:
        folders: deque[str] = deque()
        for path in paths:
            with contextlib.suppress(OSError, ValueError):
                self._visit(path, os.stat(path), folders)
        while folders and self._entries_left > 0:
            self._list(folders.popleft(), folders)
        self.gave_up = bool(folders)

    def _visit(self, path: str, status: os.stat_result, folders: deque[str]) -> None:
        if stat.S_ISREG(status.st_mode) and status.st_mtime_ns > self._since:
            self.found[path] = None
        elif stat.S_ISDIR(status.st_mode) and path not in self._listed and not self.is_never_a_result(path):
            self._listed.add(path)
            folders.append(path)

    def _list(self, folder: str, folders: deque[str]) -> None:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            is_old = os.stat(folder).st_mtime_ns <= self._since
            for number, entry in enumerate(entries):
                self._entries_left -= 1
                if self._entries_left < 0 or (is_old and number > _MOST_IN_AN_OLD_FOLDER):
                    return
                if not entry.name.startswith("."):
                    with contextlib.suppress(OSError):
                        self._visit(entry.path, entry.stat(follow_symlinks=False), folders)

    def is_never_a_result(self, path: str) -> bool:
        """Whether a path belongs to the system, to a cache, to an installed package, or to us."""
        if any(is_within(path, folder) for folder in _NEVER_RESULTS) and not is_within(path, os.getcwd()):
            return True
        below = path.removeprefix(os.getcwd())
        is_ours = "/.bisect-repro-" in below or f"/{FOLDER_PREFIX}" in below
        return is_ours or self._caches.hold(path) or split_installed(below + "/") is not None


def paths_in(texts: Iterable[str]) -> Iterator[str]:
    """The texts that could be paths outside the working folder, up to their first placeholder."""
    for text in texts:
        if text.startswith(("/", "~/", "../")):
            start, has_placeholder, _ = text.partition("{}")
            path = os.path.abspath(os.path.expanduser(os.path.dirname(start) if has_placeholder else start))
            if not is_within(os.getcwd(), path) and path != tempfile.gettempdir():
                yield path


def is_out_of_sight(path: str) -> bool:
    """Whether a path is hidden or temporary, as those are where libraries keep their own things."""
    if is_within(path, os.getcwd()):
        return "/." in path.removeprefix(os.getcwd().rstrip("/"))
    return "/." in path or is_within(path, tempfile.gettempdir())


def open_elsewhere(paths: Collection[str]) -> set[str]:
    """Those files that some process has open. The run has ended, so they are another program's, such as tee's."""
    if not paths:
        return set()
    held = set()
    for link in glob.glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link) in paths and os.lstat(link).st_mode & stat.S_IWUSR:
                held.add(os.readlink(link))
    return held
