"""The system calls of Linux that change a file, and what must be set aside before each."""

import ctypes
import errno
import mmap
import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from bisect_repro.protection.originals import Originals
from bisect_repro.protection.seccomp import Bits, Call, Machine, Trap

_WORKING_FOLDER = -100
_LONGEST_PATH = 4096
_CHANGES_AT_OPEN = os.O_CREAT | os.O_TRUNC
_NO_REPLACE, _EXCHANGE = 1, 2
# These mean another file in each process. Each is given with the same under the process's folder in /proc.
_OWN_FILES = {"/proc/self/": "/", "/dev/fd/": "/fd/", "/dev/stdout": "/fd/1", "/dev/stderr": "/fd/2"}
# io_uring_setup, openat2 and fchmodat2. Programs fall back on older calls, as they do on an older kernel.
UNAVAILABLE = (425, 437, 452)


class GoneError(Exception):
    """The caller, or the descriptor or address that it gave, does not exist. The call will fail by itself."""


class Caller:
    """One waiting call. An int that a method takes is the position of an argument."""

    def __init__(self, call: Call, originals: Originals) -> None:
        self.arguments = call.arguments
        self._process = f"/proc/{call.thread}"
        self._originals = originals

    def opens(self, folder: int | None, name: int, flags: int) -> None:
        self._originals.before_opening(self._target(folder, name), flags)

    def creates(self, folder: int | None, name: int) -> None:
        self._originals.before_creating(self._name(folder, name))

    def removes(self, folder: int | None, name: int) -> None:
        self._originals.before_removing(self._name(folder, name))

    def renames(self, old: tuple[int | None, int], new: tuple[int | None, int], flags: int = 0) -> None:
        if flags & _EXCHANGE:  # as many file systems answer
            raise OSError(errno.EINVAL, "two names cannot be exchanged")
        path, to = self._name(*old), self._name(*new)
        if not (flags & _NO_REPLACE and os.path.lexists(to)):
            self._originals.before_renaming(path, to)

    def sets_attributes(self, folder: int | None, name: int | None) -> None:
        if name is not None and self.arguments[name]:
            self._originals.before_setting_attributes(self._target(folder, name))
        elif opened := self._open_file(0):
            self._originals.before_setting_attributes(opened[0])

    def truncates(self) -> None:
        path = self._target(None, 0)
        if os.path.exists(path):
            self._originals.before_writing(path, os.stat(path), start=self.arguments[1])

    def writes(self, descriptor: int, start: int | None = None, length: int | None = None) -> None:
        """Keep the bytes that a write to a descriptor is about to replace.

        `start` and `length` are values. Without them, it writes at the descriptor's position, and to the end.
        """
        opened = self._open_file(descriptor)
        if opened is None or not self._originals.would_lose(*opened):
            return
        if start is None:
            position, appends = self._position(descriptor)
            start = opened[1].st_size if appends else position
        self._originals.before_writing(*opened, start, None if length is None else start + length)

    def maps(self) -> None:
        if opened := self._open_file(4):
            self._originals.before_unseen_writes(*opened)

    def _open_file(self, descriptor: int) -> tuple[str, os.stat_result] | None:
        """The path and status of a regular file."""
        link = f"{self._process}/fd/{self._signed(descriptor)}"
        try:
            status = os.stat(link)
            return (os.readlink(link), status) if stat.S_ISREG(status.st_mode) else None
        except OSError as error:
            raise GoneError from error

    def _position(self, descriptor: int) -> tuple[int, bool]:
        """Also whether the descriptor appends."""
        try:
            with open(f"{self._process}/fdinfo/{self._signed(descriptor)}") as info:
                _, position, _, flags, *_ = info.read().split()
        except OSError as error:
            raise GoneError from error
        return int(position), bool(int(flags, 8) & os.O_APPEND)

    def _target(self, folder: int | None, name: int) -> str:
        """For a call that follows a link at the end of its path."""
        return os.path.realpath(self._given_path(folder, name))

    def _name(self, folder: int | None, name: int) -> str:
        parent, last = os.path.split(self._given_path(folder, name).rstrip(os.sep))
        return os.path.normpath(os.path.join(os.path.realpath(parent), last))

    def _given_path(self, folder: int | None, name: int) -> str:
        descriptor = _WORKING_FOLDER if folder is None else self._signed(folder)
        base = "cwd" if descriptor == _WORKING_FOLDER else f"fd/{descriptor}"
        path = os.path.join(self._process, base, self._text(name))
        for own, theirs in _OWN_FILES.items():
            if path.startswith(own):
                return self._process + theirs + path.removeprefix(own)
        return path

    def _text(self, argument: int) -> str:
        try:
            with open(f"{self._process}/mem", "rb", buffering=0) as memory:
                data = os.pread(memory.fileno(), _LONGEST_PATH, self.arguments[argument])
        except (OSError, OverflowError) as error:
            raise GoneError from error
        return os.fsdecode(data.partition(b"\0")[0])

    def _signed(self, argument: int) -> int:
        return ctypes.c_int(self.arguments[argument]).value


class SystemCall(NamedTuple):
    numbers: tuple[int, int | None]  # on x86-64, and on 64-bit Arm if it has the call
    before: Callable[[Caller], None]
    only_if: tuple[Bits, ...] = ()


_SHARED_AND_WRITABLE = Bits(2, mmap.PROT_WRITE), Bits(3, mmap.MAP_SHARED)
_CALLS = {
    "open": SystemCall((2, None), lambda call: call.opens(None, 0, call.arguments[1]), (Bits(1, _CHANGES_AT_OPEN),)),
    "openat": SystemCall((257, 56), lambda call: call.opens(0, 1, call.arguments[2]), (Bits(2, _CHANGES_AT_OPEN),)),
    "creat": SystemCall((85, None), lambda call: call.opens(None, 0, _CHANGES_AT_OPEN)),
    "write": SystemCall((1, 64), lambda call: call.writes(0, length=call.arguments[2])),
    "pwrite64": SystemCall((18, 68), lambda call: call.writes(0, call.arguments[3], call.arguments[2])),
    "writev": SystemCall((20, 66), lambda call: call.writes(0)),
    "pwritev": SystemCall((296, 70), lambda call: call.writes(0, call.arguments[3])),
    "pwritev2": SystemCall((328, 287), lambda call: call.writes(0, start=0)),
    "sendfile": SystemCall((40, 71), lambda call: call.writes(0)),
    "copy_file_range": SystemCall((326, 285), lambda call: call.writes(2, start=0)),
    "splice": SystemCall((275, 76), lambda call: call.writes(2, start=0)),
    "fallocate": SystemCall((285, 47), lambda call: call.writes(0, call.arguments[2])),
    "ftruncate": SystemCall((77, 46), lambda call: call.writes(0, call.arguments[1])),
    "truncate": SystemCall((76, 45), Caller.truncates),
    "mmap": SystemCall((9, 222), Caller.maps, _SHARED_AND_WRITABLE),
    "unlink": SystemCall((87, None), lambda call: call.removes(None, 0)),
    "unlinkat": SystemCall((263, 35), lambda call: call.removes(0, 1)),
    "rmdir": SystemCall((84, None), lambda call: call.removes(None, 0)),
    "rename": SystemCall((82, None), lambda call: call.renames((None, 0), (None, 1))),
    "renameat": SystemCall((264, 38), lambda call: call.renames((0, 1), (2, 3))),
    "renameat2": SystemCall((316, 276), lambda call: call.renames((0, 1), (2, 3), call.arguments[4])),
    "mkdir": SystemCall((83, None), lambda call: call.creates(None, 0)),
    "mkdirat": SystemCall((258, 34), lambda call: call.creates(0, 1)),
    "mknod": SystemCall((133, None), lambda call: call.creates(None, 0)),
    "mknodat": SystemCall((259, 33), lambda call: call.creates(0, 1)),
    "link": SystemCall((86, None), lambda call: call.creates(None, 1)),
    "linkat": SystemCall((265, 37), lambda call: call.creates(2, 3)),
    "symlink": SystemCall((88, None), lambda call: call.creates(None, 1)),
    "symlinkat": SystemCall((266, 36), lambda call: call.creates(1, 2)),
    "chmod": SystemCall((90, None), lambda call: call.sets_attributes(None, 0)),
    "fchmod": SystemCall((91, 52), lambda call: call.sets_attributes(None, None)),
    "fchmodat": SystemCall((268, 53), lambda call: call.sets_attributes(0, 1)),
    "utimensat": SystemCall((280, 88), lambda call: call.sets_attributes(0, 1)),
}


def calls_by_number(machine: Machine) -> dict[int, SystemCall]:
    numbered = ((call.numbers[machine.column], call) for call in _CALLS.values())
    return {number: call for number, call in numbered if number is not None}


def traps(machine: Machine) -> list[Trap]:
    return [Trap(number, call.only_if) for number, call in calls_by_number(machine).items()]
