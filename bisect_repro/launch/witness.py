"""Tells a signal that was sent to our whole process group from one that was sent to us alone.

The system does not say which it was. So an idle process joins the group, and we ask whether it got the signal too.
Giving the command a group of its own would also settle it, but would take the terminal away from the rest of a
pipeline, and would hide the command from a SIGKILL or SIGSTOP to the group.
"""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Self

_PATIENCE = 5.0  # seconds; a witness that is slower has been stopped

# It waits a moment before it answers, because a scheduler signals a job's processes one after another.
# A signal that it got long ago was one that we never got, and says nothing of this one.
_PROGRAM = """
import os, signal, sys, time
numbers, arrivals = list(map(int, sys.argv[1:])), {}
for number in numbers:
    signal.signal(number, lambda number, _: arrivals.update({number: time.monotonic()}))
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
while question := os.read(0, 1):
    time.sleep(0.05)
    arrival = arrivals.pop(question[0], None)
    os.write(1, b"y" if arrival is not None and time.monotonic() - arrival < 2 else b"n")
"""


class Witness:
    def __init__(self, numbers: Sequence[int]) -> None:
        self._numbers = numbers
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        # Its command line must not name us, or `pkill -f bisect-repro` would look like a signal to the group.
        command = [os.path.realpath(sys.executable), "-I", "-S", "-c", _PROGRAM, *map(str, self._numbers)]
        # It inherits the blocked signals, so none can end it before it has its handlers.
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
        try:
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
        except OSError:
            self._process = None  # every signal is then passed on
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)
        return self

    def __exit__(self, *_: object) -> None:
        self._dismiss()

    def also_got(self, number: int) -> bool:
        """False if it cannot say, since a signal that comes twice does less harm than one that never comes."""
        answer = self._ask(number)
        if not answer:
            self._dismiss()  # a late answer would be taken for the next one
        return answer == b"y"

    def _ask(self, number: int) -> bytes:
        process = self._process
        if process is None or process.stdin is None or process.stdout is None:
            return b""
        try:
            process.stdin.write(bytes([number]))
            answered, _, _ = select.select([process.stdout], [], [], _PATIENCE)
            return process.stdout.read(1) if answered else b""
        except (OSError, ValueError):
            return b""

    def _dismiss(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()
