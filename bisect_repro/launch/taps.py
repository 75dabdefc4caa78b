"""Listens to a command's standard output and error, and leaves each the kind of thing that it was."""

import contextlib
import fcntl
import os
import stat
import subprocess
import sys
import termios
from pathlib import Path
from typing import NamedTuple, Self

MOST_LOGGED = 2**30  # bytes of each stream
_RELAY = str(Path(__file__).with_name("relay.py"))
_STANDARD = (1, 2)
_OUTPUT_FLAGS = 1  # their place among a terminal's attributes


class Log(NamedTuple):
    """A file that holds, from `start` on, what a command printed to one stream."""

    path: str
    start: int
    stream: str  # the device and inode of what the command wrote to
    is_ours: bool = False  # a relay's copy, which takes only so much


def identity(file: int | Path) -> str:
    status = os.stat(file)
    return f"{status.st_dev}:{status.st_ino}"


class Taps:
    """A file is read back afterwards. A terminal or a pipe gets another in front of it, and a relay between them."""

    def __init__(self, folder: Path) -> None:
        self.logs: list[Log] = []
        self.descriptors: dict[int, int] = {}  # for the command, by the number that each is to have there
        self._folder = folder
        self._relays: list[subprocess.Popen[bytes]] = []
        self._terminals: dict[int, int] = {}  # ours, each with the real one

    def __enter__(self) -> Self:
        fronts: dict[str, int] = {}  # two streams to one place share a tap, which keeps their order
        for stream in _STANDARD:
            with contextlib.suppress(OSError):  # it is closed
                if identity(stream) not in fronts:
                    fronts[identity(stream)] = self._tap(stream)
                if fronts[identity(stream)] not in _STANDARD:
                    self.descriptors[stream] = fronts[identity(stream)]
        return self

    def __exit__(self, *_: object) -> None:
        self._terminals.clear()
        for descriptor in set(self.descriptors.values()):
            os.close(descriptor)
        for relay in self._relays:
            assert relay.stdin and relay.stdout
            relay.stdin.close()
            with relay.stdout:
                relay.stdout.read()
            relay.returncode = relay.poll() or 0  # one that a daemon keeps busy outlives us

    def follow_size(self) -> None:
        for ours, real in self._terminals.items():
            with contextlib.suppress(termios.error):
                termios.tcsetwinsize(ours, termios.tcgetwinsize(real))

    def _tap(self, stream: int) -> int:
        """Returns the descriptor that the command is to write to."""
        status, path = os.fstat(stream), f"/proc/self/fd/{stream}"
        if stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK):
            appends = fcntl.fcntl(stream, fcntl.F_GETFL) & os.O_APPEND
            start = status.st_size if appends else os.lseek(stream, 0, os.SEEK_CUR)
            self.logs.append(Log(path, start, identity(stream)))
            return stream
        source, front = self._terminal_like(stream) if os.isatty(stream) else os.pipe()
        log = self._folder / f"printed{stream}"
        with contextlib.ExitStack() as ours:
            given = [source, os.dup(stream), os.open(log, os.O_WRONLY | os.O_CREAT, 0o600)]
            for descriptor in given:
                ours.callback(os.close, descriptor)
            self._relays.append(_start_relay(given))
        self.logs.append(Log(str(log), 0, identity(front), is_ours=True))
        return front

    def _terminal_like(self, stream: int) -> tuple[int, int]:
        source, front = os.openpty()
        attributes = termios.tcgetattr(stream)
        attributes[_OUTPUT_FLAGS] &= ~termios.OPOST  # the real terminal turns line feeds into new lines
        termios.tcsetattr(front, termios.TCSANOW, attributes)
        self._terminals[front] = stream
        self.follow_size()
        return source, front


def _start_relay(descriptors: list[int]) -> "subprocess.Popen[bytes]":
    """It has a session of its own, so that Ctrl-C leaves it to pass on the command's last words."""
    return subprocess.Popen(
        [os.path.realpath(sys.executable), "-I", "-S", "-c", Path(_RELAY).read_text()]
        + [str(number) for number in (*descriptors, MOST_LOGGED)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,
    )
