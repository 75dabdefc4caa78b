"""Has Linux pause a process and its children at chosen system calls, until another process lets each go on.

This is seccomp's user notification. It needs Linux 5.5 and no privilege.
"""

import ctypes
import errno
import fcntl
import os
import platform
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Machine(NamedTuple):
    column: int  # in a table of system call numbers
    audit_code: int
    seccomp_call: int


MACHINES = {"x86_64": Machine(0, 0xC000003E, 317), "aarch64": Machine(1, 0xC00000B7, 277)}

_SET_NO_NEW_PRIVS, _SET_CHILD_SUBREAPER = 38, 36
_SET_MODE_FILTER = 1
_KEEP_SPECULATION, _NEW_LISTENER, _WAIT_KILLABLY = 4, 8, 32
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16
_RECEIVE, _SEND, _GO_ON = 0xC0502100, 0xC0182101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")


class Bits(NamedTuple):
    """Holds if an argument has any of these bits."""

    argument: int
    mask: int


class Trap(NamedTuple):
    number: int
    only_if: Sequence[Bits] = ()


class Call(NamedTuple):
    """A system call that waits."""

    key: int
    thread: int
    number: int
    arguments: tuple[int, ...]


def this_machine() -> Machine | None:
    return MACHINES.get(platform.machine()) if platform.system() == "Linux" else None


def install(machine: Machine, traps: Iterable[Trap], unavailable: Iterable[int]) -> int:
    """Filter the calling thread and all that it starts. Returns the descriptor at which their calls arrive."""
    instructions = _filter(machine, traps, unavailable)
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = ctypes.create_string_buffer(struct.pack("HP", len(instructions), ctypes.addressof(code)))
    _set_for_process(_SET_NO_NEW_PRIVS)
    system_call = ctypes.CDLL(None, use_errno=True).syscall
    for newer_flag in (_WAIT_KILLABLY, 0):  # since Linux 5.19, it keeps a signal from failing a call that waits
        flags = _KEEP_SPECULATION | _NEW_LISTENER | newer_flag
        listener: int = system_call(*map(ctypes.c_long, (machine.seccomp_call, _SET_MODE_FILTER, flags)), program)
        if listener >= 0:
            return listener
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends."""
    _set_for_process(_SET_CHILD_SUBREAPER)


def _set_for_process(option: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def receive(listener: int) -> Call | None:
    """None if the caller was interrupted in the meantime."""
    buffer = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, buffer)
    except (FileNotFoundError, InterruptedError):
        return None
    key, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
    return Call(key, thread, number, tuple(arguments))


def answer(listener: int, call: Call, error: int = 0) -> None:
    """Let the call go on, or have it fail with an error."""
    response = bytearray(_RESPONSE.pack(call.key, 0, -error, 0 if error else _GO_ON))
    while True:
        try:
            fcntl.ioctl(listener, _SEND, response)
        except InterruptedError:
            continue
        except FileNotFoundError:  # the caller has gone
            pass
        return


def _filter(machine: Machine, traps: Iterable[Trap], unavailable: Iterable[int]) -> list[bytes]:
    """A program in classic BPF. A jump counts the instructions that it skips."""
    program = [
        _instruction(_LOAD, _MACHINE_AT),
        _instruction(_IF_EQUAL, machine.audit_code, if_true=1),
        _instruction(_RETURN, _ALLOW),
        _instruction(_LOAD, _NUMBER_AT),
    ]
    for number in unavailable:
        program += [_instruction(_IF_EQUAL, number, if_false=1), _instruction(_RETURN, _FAIL | errno.ENOSYS)]
    for trap in traps:
        body = []
        for argument, mask in trap.only_if:
            body.append(_instruction(_LOAD, _ARGUMENTS_AT + 8 * argument))
            body += [_instruction(_IF_ANY_BIT, mask, if_true=1), _instruction(_RETURN, _ALLOW)]
        body.append(_instruction(_RETURN, _NOTIFY))
        program += [_instruction(_IF_EQUAL, trap.number, if_false=len(body)), *body]
    return [*program, _instruction(_RETURN, _ALLOW)]


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value)
