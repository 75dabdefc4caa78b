"""Runs a command as though the shell had: same streams, same signals, same exit status."""

import contextlib
import os
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from bisect_repro.errors import RunError
from bisect_repro.launch.command import keeping_hook
from bisect_repro.launch.ended import Ended
from bisect_repro.launch.hooks import with_hooks
from bisect_repro.launch.taps import Taps
from bisect_repro.launch.witness import Witness
from bisect_repro.plan import SPOOL_VARIABLE

_FORWARDED = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def run_in_foreground(command: Sequence[str], environment: Mapping[str, str]) -> Ended:
    """Run a command to its end."""
    numbers = _signals_to_forward()
    environment = with_hooks(command, environment)
    forwarder = _Forwarder()
    with _handling(numbers, forwarder.receive), Taps(Path(environment[SPOOL_VARIABLE])) as taps:
        stdout, stderr = taps.descriptors.get(1), taps.descriptors.get(2)
        try:
            process = subprocess.Popen(
                keeping_hook(command), env=environment, stdout=stdout, stderr=stderr, close_fds=False
            )
        except OSError as error:
            raise RunError(f"Cannot run {command[0]}: {error.strerror}.") from error
        # The witness starts second, so the command was there for every signal that the witness gets.
        with Witness(numbers) as witness, _handling([signal.SIGWINCH], lambda *_: taps.follow_size()):
            forwarder.connect(process, witness)
            return Ended(command, process.wait(), taps.logs, signals=forwarder.asked_to_end)


class _Forwarder:
    """Passes on to the command each signal that it has not had already."""

    def __init__(self) -> None:
        self.asked_to_end: list[int] = []
        self._waiting: deque[int] = deque()
        self._ends: tuple[subprocess.Popen[bytes], Witness] | None = None
        self._busy = False

    def connect(self, process: "subprocess.Popen[bytes]", witness: Witness) -> None:
        self._ends = process, witness
        self._pass_on()

    def receive(self, number: int, _: object) -> None:
        if number in (signal.SIGINT, signal.SIGTERM):
            self.asked_to_end.append(number)
        self._waiting.append(number)
        self._pass_on()

    def _pass_on(self) -> None:
        # One signal can interrupt the handler of another, and the witness takes one question at a time.
        while self._waiting and self._ends and not self._busy:
            self._busy = True
            try:
                self._send_unless_received(*self._ends)
            finally:
                self._busy = False

    def _send_unless_received(self, process: "subprocess.Popen[bytes]", witness: Witness) -> None:
        number = self._waiting.popleft()
        if witness.also_got(number) and _shares_our_group(process):
            # The witness gives one answer for a burst of the same signal, which the command has had as well.
            while number in self._waiting:
                self._waiting.remove(number)
            return
        process.send_signal(number)


def _shares_our_group(process: "subprocess.Popen[bytes]") -> bool:
    try:
        return os.getpgid(process.pid) == os.getpgrp()
    except OSError:
        return False


def _signals_to_forward() -> list[int]:
    numbers = [int(getattr(signal, name)) for name in _FORWARDED if hasattr(signal, name)]
    # A signal that we were told to ignore, as by nohup, must stay ignored for the command to inherit that.
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


@contextlib.contextmanager
def _handling(numbers: Sequence[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier_handler in previous.items():
            signal.signal(number, earlier_handler)


def exit_like(status: int) -> int:
    """Die of the same signal as the command, so that a shell or scheduler sees what happened."""
    if status < 0:
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        return 128 - status
    return status
