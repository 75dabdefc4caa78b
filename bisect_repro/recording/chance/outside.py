"""Notices where the user's code takes what no seed decides: a folder's order, a pool's, entropy, or a recent file.

What a library lists or collects for itself is left out, since nothing shows whether it then sorts the result.
"""

import builtins
import functools
import io
import os
import stat
import sys
import time
from collections import Counter
from collections.abc import Callable
from hashlib import blake2b
from types import FrameType, ModuleType
from typing import Any

from bisect_repro.recording.core.stacks import Node, Owner, Stacks, split_installed
from bisect_repro.recording.hooking.imports import ImportWatcher
from bisect_repro.recording.hooking.patches import Patches

_MAX_LISTINGS_PER_LINE = 64
_MAX_FILES_PER_LINE = 32
_OFTEN = 8  # calls from one line, which then does more than name the run
_RECENT = 30 * 86_400  # seconds; an older file is taken for no earlier run's
_NOT_DATA = ("/proc/", "/sys/", "/dev/")
_IMPORTLIB = ("<frozen importlib", os.path.join(os.path.dirname(os.__file__), "importlib", ""))
_GIVE_OUT_ENTROPY = ("uuid", "secrets", "random")


class OutsideWatch:
    def __init__(self, stacks: Stacks, on_error: Callable[[Exception], None], is_paused: Callable[[], bool]) -> None:
        self.started = time.time()
        # In their stored form, since these hooks run from start-up, when the declarations cannot be imported yet.
        self.notes: list[tuple[str, dict[str, Any]]] = []
        self.on_written: list[Callable[[object, FrameType, int], None]] = []  # given a file's name, caller and size
        self.on_read: list[Callable[[FrameType], None]] = []  # given the caller that opens a recent file
        self._stacks = stacks
        self._on_error = on_error
        self._calls: Counter[tuple[str, Node]] = Counter()
        self._is_paused = is_paused
        self._files: set[str] = set()
        self._list_folder = os.listdir

    def install(self, patches: Patches, imports: ImportWatcher) -> None:
        # `glob`, `os.walk` and `pathlib` all list a folder with one of these two functions.
        patches.replace(os, "listdir", _StandIn(os, "listdir", self._on_error, self._listed))
        patches.replace(os, "scandir", _StandIn(os, "scandir", self._on_error, self._scanned))
        urandom = _StandIn(os, "urandom", self._on_error, self._took_entropy)
        patches.replace(os, "urandom", urandom)
        imports.when_imported("random", lambda random: patches.replace(random, "_urandom", urandom))
        if builtins.open is io.open:  # else the script has put something of its own there
            opener = _StandIn(io, "open", self._on_error, self._opened)
            patches.replace(io, "open", opener)
            patches.replace(builtins, "open", opener)
        imports.when_imported("multiprocessing.pool", lambda pool: self._watch(patches, pool.Pool, "imap_unordered"))
        imports.when_imported("concurrent.futures", lambda futures: self._watch(patches, futures, "as_completed"))

    @property
    def has_read_a_recent_file(self) -> bool:
        return bool(self._files)

    def _watch(self, patches: Patches, owner: type | ModuleType, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def as_finished(*args: Any, **kwargs: Any) -> Any:
            try:
                if node := self._users_call(sys._getframe().f_back, most=1):
                    self.notes.append(("finishing order", {"call": name, "stack": node.frames}))
            except Exception as error:
                self._on_error(error)
            return original(*args, **kwargs)

        patches.replace(owner, name, as_finished)

    def _listed(self, caller: FrameType | None, names: list[Any], *_: object) -> None:
        if node := self._users_call(caller, _MAX_LISTINGS_PER_LINE):
            self._note_listing(node, names)

    def _scanned(self, caller: FrameType | None, _: object, folder: Any = None) -> None:
        """Reading the script's iterator would use it up, so list the folder again, which gives the same order."""
        if isinstance(folder, int):  # a descriptor has one position, which both listings would share
            return
        if node := self._users_call(caller, _MAX_LISTINGS_PER_LINE):
            try:
                self._note_listing(node, self._list_folder(folder))
            except OSError:  # it has just been removed
                return

    def _note_listing(self, node: Node, listed: list[Any]) -> None:
        names = [os.fsencode(name) for name in listed]
        digests = {"order": _digest(names), "members": _digest(sorted(names))}
        self.notes.append(("listing", {"stack": node.frames, "count": len(names)} | digests))

    def _users_call(self, frame: FrameType | None, most: int) -> Node | None:
        """The stack of a call by the user's code, perhaps through the standard library, for its first `most` times."""
        while frame and self._only_passes_the_call_on(frame):
            frame = frame.f_back
        if frame is None or self._stacks.owner(frame.f_code.co_filename) is not Owner.USER:
            return None
        node = self._stacks.at(frame)
        return node if self._count("order", node) <= most else None

    def _only_passes_the_call_on(self, frame: FrameType) -> bool:
        """Whether a frame makes a call for its caller. The recorder and importlib list folders for themselves."""
        file = frame.f_code.co_filename
        if file == __file__:  # one of our stand-ins, which has wrapped another
            return True
        if file.startswith(_IMPORTLIB):
            return False
        return self._stacks.owner(file) is Owner.STANDARD

    def _count(self, what: str, node: Node) -> int:
        self._calls[what, node.users] += 1
        return self._calls[what, node.users]

    def _took_entropy(self, caller: FrameType | None, *_: object) -> None:
        call = "os.urandom"
        while caller and (module := caller.f_globals.get("__name__")) in _GIVE_OUT_ENTROPY:
            call, caller = f"{module}.{caller.f_code.co_qualname}", caller.f_back
        if caller is None or self._stacks.owner(caller.f_code.co_filename) is not Owner.USER:
            return
        node = self._stacks.at(caller)
        calls = self._count("entropy", node)
        if calls in (1, _OFTEN):
            self.notes.append(("entropy", {"call": call, "stack": node.frames, "often": calls == _OFTEN}))

    def _opened(self, caller: FrameType | None, opened: Any, *_: object) -> None:
        if caller is None or self._stacks.owner(caller.f_code.co_filename) is Owner.OURS or self._is_paused():
            return
        if not isinstance(opened.name, str | os.PathLike):
            return
        if opened.writable():
            appended_at = os.fstat(opened.fileno()).st_size if "a" in opened.mode else 0
            for callback in self.on_written:
                callback(opened.name, caller, appended_at)
        if opened.readable():
            self._note_recent_file(caller, opened)

    def _note_recent_file(self, caller: FrameType, opened: Any) -> None:
        """Note a file that is read and was written not long ago, perhaps by the run that this is compared with."""
        path, status = os.fsdecode(opened.name), os.fstat(opened.fileno())
        is_recent = self.started - _RECENT < status.st_mtime < self.started
        if not (is_recent and stat.S_ISREG(status.st_mode)) or path in self._files or not _may_hold_data(path):
            return
        node = self._stacks.at(caller)
        if (
            node.frames
            and self._count("file", node) <= _MAX_FILES_PER_LINE
            and not self._stacks.importing_a_library(caller)
        ):
            self._files.add(path)
            note = {"path": path.removeprefix(self._stacks.folder), "stack": node.frames, "written": status.st_mtime}
            self.notes.append(("file read", note | {"by library": node.library is not None}))
            for callback in self.on_read:
                callback(caller)


class OutsideNotes:
    """Copies what the watch has seen into one recording."""

    def __init__(self, watch: OutsideWatch, note: Callable[[Any], None]) -> None:
        self._watch = watch
        self._note = note
        self._copied = 0

    def write(self) -> None:
        from bisect_repro.trace.declaring import DECLARED

        new_notes = self._watch.notes[self._copied :]
        self._copied += len(new_notes)
        for name, fields in new_notes:
            self._note(DECLARED[name].from_stored(fields))


def _may_hold_data(path: str) -> bool:
    return not (path.endswith((".py", ".pyc")) or path.startswith(_NOT_DATA) or split_installed(path))


def _digest(names: list[bytes]) -> str:
    return blake2b(b"\0".join(names), digest_size=8).hexdigest()


class _StandIn:
    """Takes the place of a built-in function, which does not bind as a method and may be in `os.supports_fd`."""

    def __init__(
        self, module: ModuleType, name: str, on_error: Callable[[Exception], None], after: Callable[..., None]
    ) -> None:
        original = getattr(module, name)
        functools.update_wrapper(self, original, updated=())
        self.__module__ = module.__name__  # where pickle looks for it
        self._original = original
        self._on_error = on_error
        self._after = after

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._original(*args, **kwargs)
        try:
            self._after(sys._getframe().f_back, result, *args, *kwargs.values())
        except Exception as error:
            self._on_error(error)
        return result

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self._original == other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> str:
        return str(self._original.__name__)
