"""A thread that is paused at a system call: reading the call, changing it, and hiding the change afterwards."""

import contextlib
import ctypes
import errno
import mmap
import os
from collections.abc import Callable, Sequence

from bisect_repro.errors import RunError
from bisect_repro.protection.tracing.kernel import ptrace
from bisect_repro.protection.tracing.machines import Machine

_GET_REGISTERS, _SET_REGISTERS = 0x4204, 0x4205
_GENERAL_SET, _ARM_NUMBER_SET = 1, 0x404
_NO_CALL = -1
_LONGEST_PATH = 4096
_SCRATCH_SIZE = 2**16
_MAP_SCRATCH = (0, _SCRATCH_SIZE, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
_ADDRESS_BITS = 2**56 - 1  # Arm lets a program keep a tag in the rest


class NoScratchError(Exception):
    """The thread has no memory of ours yet, in which to put a new argument."""


class Thread:
    def __init__(self, identity: int, machine: Machine) -> None:
        self.id = identity
        self.machine = machine
        self.scratch: int | None = None
        self._memory: int | None = None
        self._registers = (ctypes.c_long * machine.register_count)()
        self._vector = _vector_of(self._registers)

    def close(self) -> None:
        if self._memory is not None:
            os.close(self._memory)

    def registers(self) -> list[int]:
        ptrace(_GET_REGISTERS, self.id, _GENERAL_SET, ctypes.addressof(self._vector))
        if self._vector[1] != ctypes.sizeof(self._registers):
            program = os.readlink(f"/proc/{self.id}/exe")
            raise RunError(f"{program} is a 32-bit program, whose writes cannot be kept from your files.")
        return self._registers[:]

    def set_registers(self, values: list[int]) -> None:
        self._registers[:] = list(values)
        ptrace(_SET_REGISTERS, self.id, _GENERAL_SET, ctypes.addressof(self._vector))

    def set_call(self, registers: list[int], number: int, arguments: list[int]) -> None:
        """Have the kernel make this call in place of the one that the thread asked for."""
        changed = list(registers)
        for register, argument in zip(self.machine.arguments, arguments, strict=True):
            changed[register] = argument
        if self.machine.number_kept is None:
            kept = ctypes.c_int(number)
            vector = _vector_of(kept)
            ptrace(_SET_REGISTERS, self.id, _ARM_NUMBER_SET, ctypes.addressof(vector))
        else:
            changed[self.machine.number_kept] = number
        self.set_registers(changed)

    def read(self, address: int, size: int) -> bytes:
        """Fewer bytes come back where the thread's memory ends."""
        memory = self._open_memory()
        try:
            return os.pread(memory, size, address & _ADDRESS_BITS)
        except OSError as error:
            raise OSError(errno.EFAULT, "bad address") from error

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._open_memory(), data, address & _ADDRESS_BITS)

    def _open_memory(self) -> int:
        if self._memory is None:
            self._memory = os.open(f"/proc/{self.id}/mem", os.O_RDWR)
        return self._memory


class Call:
    """A call that has not begun. Whatever is done to it, the thread gets its registers back as they were."""

    def __init__(self, thread: Thread) -> None:
        self.thread = thread
        self._registers = registers = thread.registers()
        machine = thread.machine
        self.number = self._number_asked = registers[machine.number_kept or machine.number_asked]
        self.arguments = [registers[register] for register in machine.arguments]
        self.is_changed = False
        self._to_result: Callable[[int], int] | None = None
        self._scratch_used = 0
        self._after_ours: Callable[[int], None] | None = None

    def text(self, position: int) -> str:
        """The string that an argument points to."""
        data = self.thread.read(self.arguments[position], _LONGEST_PATH)
        text, end, _ = data.partition(b"\0")
        if not end:
            raise OSError(errno.ENAMETOOLONG if len(data) == _LONGEST_PATH else errno.EFAULT, "the text has no end")
        return os.fsdecode(text)

    def integer(self, position: int) -> int:
        """An argument that is a C int. The other half of its register may hold anything."""
        return ctypes.c_int(self.arguments[position]).value

    def place(self, data: bytes) -> int:
        """Put bytes in the thread's memory until the call returns, and give their address.

        The space below its stack would not do, since the stacks of Go's threads lie side by side.
        """
        if self.thread.scratch is None:
            raise NoScratchError
        if self._scratch_used + len(data) > _SCRATCH_SIZE:
            raise OSError(errno.E2BIG, "too many arguments")
        address = self.thread.scratch + self._scratch_used
        self.thread.write(address, data)
        self._scratch_used += len(data)
        return address

    def place_text(self, text: str) -> int:
        return self.place(os.fsencode(text) + b"\0")

    def set_argument(self, position: int, value: int) -> None:
        self.arguments[position] = value
        self.is_changed = True

    def become(self, name: str, *arguments: int) -> None:
        self.number = self.thread.machine.numbers[name]
        self.arguments[: len(arguments)] = arguments
        self.is_changed = True

    def answer(self, result: int) -> None:
        """Skip the call. An error is given as minus its number."""
        self.number = _NO_CALL
        self.on_return(lambda _: result)

    def on_return(self, to_result: Callable[[int], int]) -> None:
        """Have a function turn the kernel's result into the one that the thread gets."""
        self._to_result = to_result
        self.is_changed = True

    def put_off(self, name: str, arguments: Sequence[int], then: Callable[[int], None]) -> None:
        """Make a call of ours first, and hand its result to `then`. The thread asks for its own again afterwards."""
        self.become(name, *arguments)
        self._after_ours = then

    def map_scratch_first(self) -> None:
        """Get memory for `place`."""

        def keep(address: int) -> None:
            if address < 0:
                raise RunError(f"The script has run out of memory: {os.strerror(-address)}.")
            self.thread.scratch = address

        self.put_off("mmap", _MAP_SCRATCH, keep)

    def begin(self) -> None:
        self.thread.set_call(self._registers, self.number, self.arguments)

    def end(self) -> None:
        machine, registers = self.thread.machine, self._registers
        result = self.thread.registers()[machine.result]
        if self._after_ours:
            self._after_ours(result)
            registers[machine.number_asked] = self._number_asked
            registers[machine.next_instruction] -= machine.instruction_size
        else:
            with contextlib.suppress(OSError):  # the thread has unmapped its own buffer
                result = self._to_result(result) if self._to_result else result
            registers[machine.result] = result
        self.thread.set_registers(registers)


def _vector_of(value: "ctypes.Array[ctypes.c_long] | ctypes.c_int") -> "ctypes.Array[ctypes.c_size_t]":
    return (ctypes.c_size_t * 2)(ctypes.addressof(value), ctypes.sizeof(value))
