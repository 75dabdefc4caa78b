"""Runs a command as though the shell had: same streams, same signals, same exit status."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from bisect_repro.errors import RunError
from bisect_repro.launch.command import keeping_hook

_FORWARDED = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")


def run_in_foreground(command: Sequence[str], asked_to_end: list[int], environment: Mapping[str, str]) -> int:
    """Returns the exit status, or minus the signal that ended the command. SIGINT and SIGTERM go in `asked_to_end`."""
    started: list[subprocess.Popen[bytes]] = []
    with _forwarding_signals(started, asked_to_end):
        try:
            started.append(subprocess.Popen(keeping_hook(command), env=environment, close_fds=False))
        except OSError as error:
            raise RunError(f"Cannot run {command[0]}: {error.strerror}.") from error
        return started[0].wait()


@contextlib.contextmanager
def _forwarding_signals(started: list["subprocess.Popen[bytes]"], asked_to_end: list[int]) -> Iterator[None]:
    def forward(number: int, _: object) -> None:
        if number in (signal.SIGINT, signal.SIGTERM):
            asked_to_end.append(number)
        # A terminal sends Ctrl-C to the whole foreground group, so the command already has it.
        if not (signal.Signals(number).name in _FROM_KEYBOARD and _in_foreground()):
            for process in started:
                process.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    # A signal that we were told to ignore, as by nohup, must stay ignored for the command to inherit that.
    previous = {
        number: signal.signal(number, forward) for number in numbers if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return os.name == "nt"


def exit_like(status: int) -> int:
    """Die of the same signal as the command, so that a shell or scheduler sees what happened."""
    if status < 0:
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        return 128 - status
    return status
