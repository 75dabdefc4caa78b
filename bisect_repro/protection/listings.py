"""Lists a folder that a run has changed, in place of Linux, which knows only its original entries."""

import errno
import itertools
import os
import struct
from collections import deque
from typing import NamedTuple

from bisect_repro.protection.tracing.calls import Call
from bisect_repro.protection.view import View

_UNKNOWN, _FOLDER, _FILE, _LINK = 0, 4, 8, 10
_HEAD = struct.Struct("QqH")  # the inode, the position of the next entry, and this one's length
# A listing takes several calls. We set the descriptor's position to a mark, by which the next call finds the rest.
_END = 2**30 + 7919


class Entry(NamedTuple):
    name: bytes
    inode: int
    kind: int


class Listings:
    def __init__(self, view: View) -> None:
        self._view = view
        self._marks = itertools.count(_END + 1)
        self._rests: dict[int, deque[Entry]] = {}

    def list(self, call: Call, *, has_kind_last: bool) -> None:
        """Answer a call of getdents64, or of the older getdents, whose entries have their kind in the last byte."""
        descriptor = call.integer(0)
        real = os.readlink(f"/proc/{call.thread.id}/fd/{descriptor}")
        position = _position(call.thread.id, descriptor)
        if position == _END:
            call.answer(0)
        elif position in self._rests:
            self._hand_out(call, self._rests.pop(position), has_kind_last)
        elif position == 0 and self._view.lists_otherwise(real):
            self._hand_out(call, self._entries_of(real), has_kind_last)

    def _entries_of(self, real: str) -> deque[Entry]:
        inode = os.stat(real).st_ino
        entries = deque([Entry(b".", inode, _FOLDER), Entry(b"..", os.stat(os.path.dirname(real)).st_ino, _FOLDER)])
        for entry in self._view.entries(self._view.name_of(real)):
            entries.append(Entry(os.fsencode(entry.name), entry.inode(), _kind(entry)))
        return entries

    def _hand_out(self, call: Call, entries: deque[Entry], has_kind_last: bool) -> None:
        """Fill the caller's buffer from the front of `entries`."""
        mark, data = next(self._marks), bytearray()
        while entries:
            record = _record(entries[0], mark, has_kind_last)
            if len(data) + len(record) > call.integer(2):
                break
            data += record
            entries.popleft()
        if not data:
            raise OSError(errno.EINVAL, "the buffer is too small")
        if entries:
            self._rests[mark] = entries
        call.thread.write(call.arguments[1], bytes(data))
        call.become("lseek", call.arguments[0], mark if entries else _END, os.SEEK_SET)
        call.on_return(lambda result: result if result < 0 else len(data))


def _record(entry: Entry, mark: int, has_kind_last: bool) -> bytes:
    length = (_HEAD.size + len(entry.name) + 2 + 7) // 8 * 8  # with its kind and a NUL, to a multiple of 8
    name, kind = entry.name.ljust(length - _HEAD.size - 1, b"\0"), bytes([entry.kind])
    return _HEAD.pack(entry.inode, mark, length) + (name + kind if has_kind_last else kind + name)


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink():
        return _LINK
    if entry.is_dir():
        return _FOLDER
    return _FILE if entry.is_file() else _UNKNOWN


def _position(thread: int, descriptor: int) -> int:
    with open(f"/proc/{thread}/fdinfo/{descriptor}", "rb", buffering=0) as info:
        return int(info.read(64).split()[1])
