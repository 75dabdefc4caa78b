"""How each kind of processor makes a system call on Linux."""

import platform
from typing import NamedTuple

# On x86-64, and on 64-bit Arm if it has the call.
_NUMBERS = {
    "access": (21, None),
    "bind": (49, 200),
    "chdir": (80, 49),
    "chmod": (90, None),
    "chown": (92, None),
    "chroot": (161, 51),
    "clock_gettime": (228, 113),
    "connect": (42, 203),
    "creat": (85, None),
    "execve": (59, 221),
    "execveat": (322, 281),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "fremovexattr": (199, 16),
    "fsetxattr": (190, 7),
    "futimesat": (261, None),
    "getcwd": (79, 17),
    "getdents": (78, None),
    "getdents64": (217, 61),
    "getrandom": (318, 278),
    "gettimeofday": (96, 169),
    "getxattr": (191, 8),
    "inotify_add_watch": (254, 27),
    "io_uring_setup": (425, 425),
    "ioctl": (16, 29),
    "lchown": (94, None),
    "lgetxattr": (192, 9),
    "link": (86, None),
    "linkat": (265, 37),
    "listxattr": (194, 11),
    "llistxattr": (195, 12),
    "lremovexattr": (198, 15),
    "lseek": (8, 62),
    "lsetxattr": (189, 6),
    "lstat": (6, None),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "mmap": (9, 222),
    "mount": (165, 40),
    "move_mount": (429, 429),
    "newfstatat": (262, 79),
    "open": (2, None),
    "open_by_handle_at": (304, 265),
    "open_tree": (428, 428),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pivot_root": (155, 41),
    "prctl": (157, 167),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "removexattr": (197, 14),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "seccomp": (317, 277),
    "setns": (308, 268),
    "setxattr": (188, 5),
    "stat": (4, None),
    "statfs": (137, 43),
    "statx": (332, 291),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "time": (201, None),
    "truncate": (76, 45),
    "umount2": (166, 39),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "utime": (132, None),
    "utimensat": (280, 88),
    "utimes": (235, None),
}
# Calls from this number on are newer than the table, and some of them take paths.
FIRST_UNKNOWN_CALL = 463


class Machine(NamedTuple):
    """A register is given by its place in the set that ptrace reads."""

    numbers: dict[str, int]
    audit_code: int
    register_count: int
    number_asked: int  # where a program puts the call's number
    number_kept: int | None  # where the kernel then keeps it, unless that is in a set of its own
    arguments: tuple[int, ...]
    result: int
    stack_pointer: int
    next_instruction: int
    instruction_size: int


def _numbers_in(column: int) -> dict[str, int]:
    return {name: number for name, row in _NUMBERS.items() if (number := row[column]) is not None}


_MACHINES = {
    "x86_64": Machine(
        numbers=_numbers_in(0),
        audit_code=0xC000003E,
        register_count=27,
        number_asked=10,
        number_kept=15,
        arguments=(14, 13, 12, 7, 9, 8),
        result=10,
        stack_pointer=19,
        next_instruction=16,
        instruction_size=2,
    ),
    "aarch64": Machine(
        numbers=_numbers_in(1),
        audit_code=0xC00000B7,
        register_count=34,
        number_asked=8,
        number_kept=None,
        arguments=(0, 1, 2, 3, 4, 5),
        result=0,
        stack_pointer=31,
        next_instruction=32,
        instruction_size=4,
    ),
}


def this_machine() -> Machine | None:
    """None on a system whose calls we cannot pause."""
    return _MACHINES.get(platform.machine()) if platform.system() == "Linux" else None
