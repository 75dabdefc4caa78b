"""Gives every run the same entropy, addresses, clock or processor, by answering the calls that native code makes."""

import hashlib
import os
import struct
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from bisect_repro.protection.tracing.calls import Call, Thread
from bisect_repro.protection.tracing.kernel import LIBC
from bisect_repro.protection.tracing.machines import Machine
from bisect_repro.protection.tracing.seccomp import Bits, Trap

_RANDOM_DEVICES = ("/dev/urandom", "/dev/random")
_LISTS_OF_PROCESSORS = ("/sys/devices/system/cpu/online", "/sys/devices/system/cpu/possible")
_SECRET_SIZE = 32
_MOST_AT_ONCE = 2**20  # bytes; the caller asks again for the rest
_SAME_ADDRESSES, _ASK = 0x0040000, 0xFFFFFFFF  # of `personality`
_WORD = struct.Struct("Q")
_TWO_WORDS = struct.Struct("qq")
_NO_ENTRY, _IGNORED_ENTRY, _VDSO_ENTRY = 0, 1, 33  # in the vector that Linux gives a new program
_TICK = 1000  # nanoseconds


class Pins(NamedTuple):
    entropy: str | None = None  # a file of random bytes, which only this check has
    addresses: bool = False
    clock: float | None = None  # the time of day at which it starts. It advances only when it is read
    one_processor: str | None = None  # a file that names just that one, as Linux lists them


class Pinning:
    """Each thread has a stream and a clock of its own, since threads ask in no fixed order."""

    def __init__(self, machine: Machine, pins: Pins) -> None:
        self._pins = pins
        self._lineages: dict[int, tuple[int, ...]] = {}  # for each thread, which child of which child it is
        self._counts: Counter[tuple[str, int]] = Counter()
        answers: dict[str, Callable[[Call], None]] = {}
        if pins.entropy:
            answers["getrandom"] = self._give_entropy
            with open(pins.entropy, "rb") as file:
                self._secret = file.read(_SECRET_SIZE)
        if pins.clock:
            answers |= {"time": self._give_seconds, "gettimeofday": self._give_time, "clock_gettime": self._give_clock}
        numbers = {name: number for name, number in machine.numbers.items() if name in answers}
        self._by_number = {number: answers[name] for name, number in numbers.items()}
        # Only clock 0 is the time of day. Programs wait by the others.
        unless = {"clock_gettime": Bits(0, 0xFFFFFFFF)}
        self.traps = [Trap(number, unless.get(name)) for name, number in numbers.items()]
        self._paths_at = {machine.numbers.get("open"): 0, machine.numbers["openat"]: 1}
        self._stand_ins = dict.fromkeys(_RANDOM_DEVICES, pins.entropy) if pins.entropy else {}
        if pins.one_processor:
            self._stand_ins |= dict.fromkeys(_LISTS_OF_PROCESSORS, pins.one_processor)

    def before_the_command(self) -> None:
        """A container may forbid this. The experiment then fails to remove the difference, and so proves nothing."""
        if self._pins.addresses:
            LIBC.personality(LIBC.personality(_ASK) | _SAME_ADDRESSES)
        if self._pins.one_processor:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    def made_child(self, parent: int, child: int) -> None:
        self._lineages[child] = (*self._lineages.get(parent, ()), self._next("children", parent))

    def began_program(self, thread: Thread) -> None:
        """Hide the page through which a program reads the clock without a call."""
        if not self._pins.clock:
            return
        address = thread.registers()[thread.machine.stack_pointer] + _WORD.size
        for _ in ("arguments", "environment"):  # each is a list that ends with a zero
            while _word_at(thread, address):
                address += _WORD.size
            address += _WORD.size
        while (entry := _word_at(thread, address)) != _NO_ENTRY:
            if entry == _VDSO_ENTRY:
                thread.write(address, _WORD.pack(_IGNORED_ENTRY))
            address += 2 * _WORD.size

    def handle(self, call: Call) -> bool:
        """Returns whether the call was one of ours."""
        if call.number in self._by_number:
            self._by_number[call.number](call)
            return True
        position = self._paths_at.get(call.number)
        if not self._stand_ins or position is None or (path := call.text(position)) not in self._stand_ins:
            return False
        if call.arguments[position + 1] & os.O_ACCMODE == os.O_RDONLY:
            call.set_argument(position, call.place_text(self._stand_ins[path]))
        return True

    def _next(self, what: str, thread: int) -> int:
        self._counts[what, thread] += 1
        return self._counts[what, thread]

    def _give_entropy(self, call: Call) -> None:
        thread, size = call.thread, min(call.arguments[1], _MOST_AT_ONCE)
        which = self._lineages.get(thread.id, ()), self._next("entropy", thread.id)
        if size > 0:  # else it only asks whether the call exists
            thread.write(call.arguments[0], hashlib.shake_128(self._secret + str(which).encode()).digest(size))
            call.answer(size)

    def _now(self, call: Call) -> tuple[int, int]:
        """In seconds and nanoseconds."""
        seconds, nanoseconds = divmod(_TICK * self._next("clock", call.thread.id), 10**9)
        return int(self._pins.clock or 0) + seconds, nanoseconds

    def _give_seconds(self, call: Call) -> None:
        seconds, _ = self._now(call)
        if call.arguments[0]:
            call.thread.write(call.arguments[0], _WORD.pack(seconds))
        call.answer(seconds)

    def _give_time(self, call: Call) -> None:
        seconds, nanoseconds = self._now(call)
        if call.arguments[0]:
            call.thread.write(call.arguments[0], _TWO_WORDS.pack(seconds, nanoseconds // 1000))
            call.answer(0)

    def _give_clock(self, call: Call) -> None:
        if call.integer(0) == 0:
            call.thread.write(call.arguments[1], _TWO_WORDS.pack(*self._now(call)))
            call.answer(0)


def _word_at(thread: Thread, address: int) -> int:
    word: int = _WORD.unpack(thread.read(address, _WORD.size))[0]
    return word
