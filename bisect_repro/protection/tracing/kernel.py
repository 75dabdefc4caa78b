"""The two functions of Linux that Python has no name for: ptrace and prctl."""

import ctypes
import os

LIBC = ctypes.CDLL(None, use_errno=True)
SIGNAL_AT_PARENTS_DEATH, ADOPT_ORPHANS, NO_NEW_PRIVILEGES = 1, 36, 38
_GET_MESSAGE = 0x4201

_ptrace = LIBC.ptrace
_ptrace.argtypes = [ctypes.c_long] * 4
_ptrace.restype = ctypes.c_long


def ptrace(request: int, thread: int, address: int = 0, data: int = 0) -> None:
    """Raises ProcessLookupError if the thread has been killed."""
    if _ptrace(request, thread, address, data) == -1:
        error = ctypes.get_errno()
        raise OSError(error, os.strerror(error))


def message_of(thread: int) -> int:
    """The number that goes with the event at which a thread is paused."""
    message = ctypes.c_ulong()
    ptrace(_GET_MESSAGE, thread, 0, ctypes.addressof(message))
    return message.value


def set_for_process(option: int, value: int) -> None:
    LIBC.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
