"""Runs a command on a system that lacks a system call. Its arguments are the call's name, an errno and the command."""

import ctypes
import errno
import os
import platform
import struct
import sys

NUMBERS = {"seccomp": (317, 277), "ptrace": (101, 117), "flock": (73, 32)}
LOAD, IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
NO_NEW_PRIVILEGES, SET_FILTER = 38, 22

name, error, *command = sys.argv[1:]
number = NUMBERS[name][platform.machine() == "aarch64"]
steps = [(LOAD, 0, 0, 0), (IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL | getattr(errno, error)), (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
libc = ctypes.CDLL(None)
assert libc.prctl(NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
assert libc.prctl(SET_FILTER, ctypes.c_ulong(2), program) == 0
os.execvp(command[0], command)
