"""A filter with which Linux pauses only the calls that matter. Without it, a traced process pauses at every call."""

import ctypes
import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

from bisect_repro.protection.tracing.calls import Call
from bisect_repro.protection.tracing.kernel import LIBC, NO_NEW_PRIVILEGES, set_for_process
from bisect_repro.protection.tracing.machines import FIRST_UNKNOWN_CALL, Machine

_SET_MODE_FILTER = 1
_KEEP_SPECULATION = 4  # a filter otherwise turns on a mitigation that slows all the process's code
_ALLOW, _PAUSE = 0x7FFF0000, 0x7FF00000
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16
_PROGRAM = struct.Struct("HP")  # the number of instructions, and their address


class Bits(NamedTuple):
    """Holds if an argument has any of these bits."""

    argument: int
    mask: int


class Trap(NamedTuple):
    number: int
    unless: Bits | None = None


def install(machine: Machine, traps: Iterable[Trap]) -> bool:
    """Filter the calling thread and all that it starts. Returns whether the system allowed it."""
    instructions = _filter(machine, traps)
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = ctypes.create_string_buffer(_PROGRAM.pack(len(instructions), ctypes.addressof(code)))
    set_for_process(NO_NEW_PRIVILEGES, 1)
    arguments = map(ctypes.c_long, (machine.numbers["seccomp"], _SET_MODE_FILTER, _KEEP_SPECULATION))
    return bool(LIBC.syscall(*arguments, program) == 0)


def install_before(call: Call, traps: Iterable[Trap], then: Callable[[bool], None]) -> None:
    """Have a paused thread add a filter to itself, ahead of its own call. `then` is told whether that worked."""
    instructions = _filter(call.thread.machine, traps)
    program = call.place(_PROGRAM.pack(len(instructions), call.place(b"".join(instructions))))
    call.put_off("seccomp", (_SET_MODE_FILTER, _KEEP_SPECULATION, program), lambda result: then(result == 0))


def _filter(machine: Machine, traps: Iterable[Trap]) -> list[bytes]:
    """A program in classic BPF. A jump counts the instructions that it skips."""
    allow, pause = _instruction(_RETURN, _ALLOW), _instruction(_RETURN, _PAUSE)
    program = [_instruction(_LOAD, _MACHINE_AT), _instruction(_IF_EQUAL, machine.audit_code, if_true=1), pause]
    program += [_instruction(_LOAD, _NUMBER_AT), _instruction(_IF_AT_LEAST, FIRST_UNKNOWN_CALL, if_false=1), pause]
    for trap in traps:
        body = []
        if trap.unless:
            body.append(_instruction(_LOAD, _ARGUMENTS_AT + 8 * trap.unless.argument))
            body += [_instruction(_IF_ANY_BIT, trap.unless.mask, if_false=1), allow]
        body.append(pause)
        program += [_instruction(_IF_EQUAL, trap.number, if_false=len(body)), *body]
    return [*program, allow]


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value)
