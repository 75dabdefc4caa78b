"""Notices where the user's code takes an order that no seed decides: a folder's, or that in which a pool finishes.

What a library lists or collects for itself is left out, since nothing shows whether it then sorts the result.
"""

import functools
import os
import sys
from collections import Counter
from collections.abc import Callable
from hashlib import blake2b
from types import FrameType, ModuleType
from typing import Any

from bisect_repro.recording.imports import ImportWatcher
from bisect_repro.recording.patches import Patches
from bisect_repro.recording.stacks import Node, Owner, Stacks

_MAX_LISTINGS_PER_LINE = 64


class OrderWatch:
    def __init__(self, stacks: Stacks, on_error: Callable[[Exception], None]) -> None:
        self.unwritten: list[tuple[str, dict[str, Any]]] = []  # notes, each with its name
        self._stacks = stacks
        self._on_error = on_error
        self._calls: Counter[Node] = Counter()
        self._list_folder = os.listdir

    def install(self, patches: Patches, imports: ImportWatcher) -> None:
        """`glob`, `os.walk` and `pathlib` all list a folder with one of these two functions."""
        patches.replace(os, "listdir", _StandIn(os.listdir, self._on_error, self._listed))
        patches.replace(os, "scandir", _StandIn(os.scandir, self._on_error, self._scanned))
        imports.when_imported("multiprocessing.pool", lambda pool: self._watch(patches, pool.Pool, "imap_unordered"))
        imports.when_imported("concurrent.futures", lambda futures: self._watch(patches, futures, "as_completed"))

    def _watch(self, patches: Patches, owner: type | ModuleType, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def as_finished(*args: Any, **kwargs: Any) -> Any:
            try:
                if node := self._users_call(sys._getframe().f_back, most=1):
                    self.unwritten.append(("finishing order", {"call": name, "stack": node.frames}))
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
        self.unwritten.append(("listing", {"stack": node.frames, "count": len(names)} | digests))

    def _users_call(self, frame: FrameType | None, most: int) -> Node | None:
        """The stack of a call by the user's code, perhaps through the standard library, for its first `most` times."""
        while frame and self._stacks.owner(frame.f_code.co_filename) in (Owner.STANDARD, Owner.OURS):
            if frame.f_code.co_filename.startswith("<frozen importlib"):
                return None
            frame = frame.f_back
        if frame is None or self._stacks.owner(frame.f_code.co_filename) is not Owner.USER:
            return None
        node = self._stacks.at(frame)
        self._calls[node] += 1
        return node if self._calls[node] <= most else None


def _digest(names: list[bytes]) -> str:
    return blake2b(b"\0".join(names), digest_size=8).hexdigest()


class _StandIn:
    """Takes the place of a built-in function of `os`, which does not bind as a method and is in `os.supports_fd`."""

    def __init__(self, original: Any, on_error: Callable[[Exception], None], after: Callable[..., None]) -> None:
        functools.update_wrapper(self, original, updated=())
        self.__module__ = "os"  # where pickle looks for it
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
