"""Each system call of Linux that takes a path or changes a file without one, and how it is redirected."""

import errno
import os
from collections.abc import Callable, Sequence

from bisect_repro.protection.pinning import Pinning
from bisect_repro.protection.redirection import WORKING_FOLDER, Name, Redirection
from bisect_repro.protection.statuses import STAT, STATX
from bisect_repro.protection.tracing.calls import Call
from bisect_repro.protection.tracing.machines import FIRST_UNKNOWN_CALL, Machine
from bisect_repro.protection.tracing.seccomp import Bits, Trap
from bisect_repro.protection.view import View

Handler = Callable[[Redirection, Call], object]

_NO_FOLLOW, _REMOVE_FOLDER, _FOLLOW, _EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
_SET_FLAGS, _SET_EXTENDED_FLAGS = 0x40086602, 0x401C5820  # requests of ioctl
_SET_DUMPABLE = 4
_FIRST, _SECOND = Name(0), Name(1)
_FIRST_AT, _SECOND_AT = Name(1, folder=0), Name(3, folder=2)


def _follows(call: Call, flags: int) -> bool:
    return not call.arguments[flags] & _NO_FOLLOW


def _by_path(name: str, *, takes_folder: bool) -> Handler:
    """For a call on a descriptor, which can change an original even if that is open only for reading."""

    def handle(files: Redirection, call: Call) -> None:
        copy = files.copy_of_open_file(call, 0)
        if copy and takes_folder:
            call.become(name, WORKING_FOLDER, copy, *call.arguments[1:3], 0)
        elif copy:
            call.become(name, copy)

    return handle


def _refuse_flags_on_originals(files: Redirection, call: Call) -> None:
    """`chattr` needs a file to be open only for reading. It gets the answer of a file system that has no flags."""
    if call.integer(1) in (_SET_FLAGS, _SET_EXTENDED_FLAGS) and files.open_original(call, 0):
        call.answer(-errno.ENOTTY)


def _keep_memory_readable(_: Redirection, call: Call) -> None:
    """A program that forbids dumps, as ssh-agent does, would hide its paths from a keeper that is not root."""
    if call.integer(0) == _SET_DUMPABLE and call.arguments[1] == 0:
        call.answer(0)


def _fails(error: int) -> Handler:
    return lambda files, call: call.answer(-error)


_HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(["access", "chdir", "statfs", "getxattr", "listxattr"], lambda f, c: f.looks(c, _FIRST)),
    **dict.fromkeys(["lgetxattr", "llistxattr"], lambda f, c: f.looks(c, _FIRST, follows=False)),
    "faccessat": lambda f, c: f.looks(c, _FIRST_AT),
    "faccessat2": lambda f, c: f.looks(c, _FIRST_AT, follows=_follows(c, 3)),
    "readlink": lambda f, c: f.reads_link(c, _FIRST),
    "readlinkat": lambda f, c: f.reads_link(c, _FIRST_AT),
    "inotify_add_watch": lambda f, c: f.looks(c, _SECOND),
    "stat": lambda f, c: f.reads_status(c, _FIRST, STAT, 1),
    "lstat": lambda f, c: f.reads_status(c, _FIRST, STAT, 1, follows=False),
    "newfstatat": lambda f, c: f.reads_status(c, _FIRST_AT, STAT, 2, follows=_follows(c, 3)),
    "statx": lambda f, c: f.reads_status(c, _FIRST_AT, STATX, 4, follows=_follows(c, 2)),
    "getcwd": Redirection.gets_working_folder,
    "getdents": lambda f, c: f.listings.list(c, has_kind_last=True),
    "getdents64": lambda f, c: f.listings.list(c, has_kind_last=False),
    "execve": Redirection.executes,
    "execveat": lambda f, c: f.looks(c, _FIRST_AT, follows=_follows(c, 4)),
    "connect": lambda f, c: f.names_socket(c, binds=False),
    "bind": lambda f, c: f.names_socket(c, binds=True),
    "open": lambda f, c: f.opens(c, _FIRST, c.arguments[1]),
    "openat": lambda f, c: f.opens(c, _FIRST_AT, c.arguments[2]),
    "creat": lambda f, c: f.opens(c, _FIRST, os.O_WRONLY | os.O_CREAT | os.O_TRUNC),
    "truncate": Redirection.truncates,
    **dict.fromkeys(["mkdir", "mknod"], lambda f, c: f.creates(c, _FIRST)),
    **dict.fromkeys(["mkdirat", "mknodat"], lambda f, c: f.creates(c, _FIRST_AT)),
    "symlink": lambda f, c: f.creates(c, _SECOND),
    "symlinkat": lambda f, c: f.creates(c, Name(2, folder=1)),
    "link": lambda f, c: f.links(c, _FIRST, _SECOND),
    "linkat": lambda f, c: f.links(c, _FIRST_AT, _SECOND_AT, follows=bool(c.arguments[4] & _FOLLOW)),
    "unlink": lambda f, c: f.removes(c, _FIRST, as_folder=False),
    "rmdir": lambda f, c: f.removes(c, _FIRST, as_folder=True),
    "unlinkat": lambda f, c: f.removes(c, _FIRST_AT, as_folder=bool(c.arguments[2] & _REMOVE_FOLDER)),
    "rename": lambda f, c: f.renames(c, _FIRST, _SECOND),
    "renameat": lambda f, c: f.renames(c, _FIRST_AT, _SECOND_AT),
    "renameat2": lambda f, c: f.renames(c, _FIRST_AT, _SECOND_AT, c.integer(4)),
    **dict.fromkeys(
        ["chmod", "chown", "utime", "utimes", "setxattr", "removexattr"], lambda f, c: f.sets_attributes(c, _FIRST)
    ),
    **dict.fromkeys(["lchown", "lsetxattr", "lremovexattr"], lambda f, c: f.sets_attributes(c, _FIRST, follows=False)),
    **dict.fromkeys(["fchmodat", "futimesat"], lambda f, c: f.sets_attributes(c, _FIRST_AT)),
    "fchownat": lambda f, c: f.sets_attributes(c, _FIRST_AT, follows=_follows(c, 4)),
    "utimensat": lambda f, c: f.sets_attributes(c, _FIRST_AT, follows=_follows(c, 3)),
    "fchmod": _by_path("fchmodat", takes_folder=True),
    "fchown": _by_path("fchownat", takes_folder=True),
    "fsetxattr": _by_path("setxattr", takes_folder=False),
    "fremovexattr": _by_path("removexattr", takes_folder=False),
    "ioctl": _refuse_flags_on_originals,
    "prctl": _keep_memory_readable,
    # Programs fall back on older calls, as they do on an older kernel.
    **dict.fromkeys(["io_uring_setup", "openat2", "fchmodat2", "open_tree", "open_by_handle_at"], _fails(errno.ENOSYS)),
    # After these, a path would mean one file to the run and another to us.
    **dict.fromkeys(["mount", "move_mount", "umount2", "chroot", "pivot_root", "setns"], _fails(errno.EPERM)),
}
_NEEDS_NO_PAUSE = {
    # The C library makes fstat out of these, with no path.
    "newfstatat": Bits(3, _EMPTY_PATH),
    "statx": Bits(2, _EMPTY_PATH),
    # A bit that our requests lack rules out nearly all others, such as the many of a GPU's driver.
    "ioctl": Bits(1, 0xFFFFFFFF & ~(_SET_FLAGS | _SET_EXTENDED_FLAGS)),
    "prctl": Bits(0, 0xFFFFFFFF & ~_SET_DUMPABLE),
}
# Importing PyTorch makes some 30,000 of these. Until the run has changed something, the real files answer them rightly.
_ONLY_ASK = ("stat", "lstat", "newfstatat", "statx", "readlink", "readlinkat", "getcwd")


class SystemCalls:
    """Redirects the calls that a tracer hands it."""

    def __init__(self, machine: Machine, view: View, files: Redirection, pinning: Pinning) -> None:
        numbers = {name: number for name, number in machine.numbers.items() if name in _HANDLERS}
        traps = {name: Trap(number, _NEEDS_NO_PAUSE.get(name)) for name, number in numbers.items()}
        self.traps: Sequence[Trap] = [trap for name, trap in traps.items() if name not in _ONLY_ASK] + pinning.traps
        self.late_traps: Sequence[Trap] = [trap for name, trap in traps.items() if name in _ONLY_ASK]
        self._by_number = {number: _HANDLERS[name] for name, number in numbers.items()}
        self._view = view
        self._files = files
        self._pinning = pinning
        self.made_child = pinning.made_child
        self.began_program = pinning.began_program

    def handle(self, call: Call) -> None:
        if self._pinning.handle(call):
            return
        if call.number in self._by_number:
            self._by_number[call.number](self._files, call)
        elif call.number >= FIRST_UNKNOWN_CALL:
            call.answer(-errno.ENOSYS)

    def needs_late_traps(self, *, is_at_rest: bool) -> bool:
        if is_at_rest:
            self._view.forget_what_is_gone()
        return self._view.may_differ
