"""Follows a path through a view, link by link, as Linux would through the real files."""

import errno
import os
import stat
from typing import NamedTuple

from bisect_repro.protection.view import View

_MOST_LINKS = 40
_OWN_PROCESS = ("/proc/self", "/proc/thread-self")


class Found(NamedTuple):
    path: str  # with no link among its folders
    is_diverted: bool = False  # Linux would come to another file, or to none
    error: int = 0
    is_lasting: bool = True  # it is not found through /proc, where each thread and moment has its own answer


class Lookup:
    def __init__(self, view: View) -> None:
        self._view = view
        # The recorder must reach its folder even when the script has removed the one above it.
        self._starts = {folder: Found(folder) for folder in ("/", *view.own_folders)}
        # A program can learn a path in the store, as from /proc/self/exe, and look for files beside it.
        self._starts |= {tree: Found(top, is_diverted=True) for top, tree in view.trees.items()}
        self._folders: dict[str, Found] = {}
        self._revision = view.revision

    def find(self, path: str, thread: int, *, follows: bool) -> Found:
        """Find an absolute path. Its last name need not exist, and is followed if it is a link and `follows`."""
        if self._revision != self._view.revision:
            self._revision = self._view.revision
            self._folders.clear()
        return self._find(path, thread, follows, 0)

    def _find(self, path: str, thread: int, follows: bool, links: int) -> Found:
        if path in self._starts:
            return self._starts[path]
        head, _, name = path.rpartition("/")
        folder = self._folders.get(head) or self._find_folder(head, thread, links)
        if folder.error or name in ("", "."):
            return folder
        if name == "..":
            return folder._replace(path=os.path.dirname(folder.path))
        path = f"{folder.path.rstrip('/')}/{name}"
        real = self._view.real(path)
        found = Found(path, folder.is_diverted or real != path, 0, folder.is_lasting)
        if not follows:
            return found
        if path in _OWN_PROCESS:
            return found._replace(path=f"/proc/{thread}", is_lasting=False)
        try:
            target = os.readlink(real)
        except OSError:  # it is no link
            return found
        return self._follow(found, target, thread, links + 1)

    def _follow(self, link: Found, target: str, thread: int, links: int) -> Found:
        if links > _MOST_LINKS:
            return link._replace(error=errno.ELOOP)
        is_lasting = link.is_lasting
        if link.path.startswith("/proc/"):
            is_lasting = False
            if not (target.startswith("/") and os.path.lexists(target)):  # a pipe, or a file that has no name
                return link._replace(is_lasting=False)
            target = self._view.name_of(target)
        found = self._find(os.path.join(os.path.dirname(link.path), target).rstrip("/") or "/", thread, True, links)
        return Found(found.path, link.is_diverted or found.is_diverted, found.error, is_lasting and found.is_lasting)

    def _find_folder(self, path: str, thread: int, links: int) -> Found:
        found = self._find(path or "/", thread, True, links)
        if found.error:
            return found
        try:
            is_folder = stat.S_ISDIR(os.stat(self._view.real(found.path)).st_mode)
        except OSError as error:
            return found._replace(error=error.errno or errno.EIO)
        if not is_folder:
            return found._replace(error=errno.ENOTDIR)
        if found.is_lasting:
            self._folders[path] = found
        return found
