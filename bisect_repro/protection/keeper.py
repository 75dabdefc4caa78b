"""A process that runs one command, and sets each original aside before the command's processes change it.

It reads its order from stdin, and exits as the command did. If stdin closes first, `check` has been killed: it then
ends the command and puts the files back. If it is killed itself, the command can no longer write to any file.
"""

import contextlib
import errno
import json
import math
import os
import resource
import select
import signal
import socket
import sys
import time
from pathlib import Path
from typing import NamedTuple, NoReturn

from bisect_repro.protection import seccomp, system_calls
from bisect_repro.protection.journal import Journal
from bisect_repro.protection.originals import Originals
from bisect_repro.protection.scope import Scope
from bisect_repro.protection.undo import Undo

_STDIN = 0
_POLL = 20  # milliseconds
_CANNOT_RUN = 127
TIME_TO_END = 3.0  # seconds, for a command that was sent SIGTERM


class Order(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    store: str
    own_folders: list[str]


class Keeper:
    def __init__(self, order: Order, machine: seccomp.Machine) -> None:
        self._journal = Journal(Path(order.store))
        self._originals = Originals(self._journal, Scope(order.own_folders))
        self._calls = system_calls.calls_by_number(machine)
        seccomp.adopt_orphans()  # Linux may let a process read the memory of its descendants only
        self._kill_at = math.inf
        signal.signal(signal.SIGTERM, self._asked_to_end)
        self._command, self._listener = _start(order, machine)

    def _asked_to_end(self, *_: object) -> None:
        """Set the time at which the command is killed, if it has not ended by then.

        The command may write while it shuts down. Only we can then find what it started in other groups.
        """
        self._kill_at = min(self._kill_at, time.monotonic() + TIME_TO_END)

    def run(self) -> int:
        """Returns the command's exit status, or minus the signal."""
        try:
            status = self._serve()
        finally:
            _kill_descendants()
        if status is None:
            Undo(self._journal).run()
            return 1
        return os.waitstatus_to_exitcode(status)

    def _serve(self) -> int | None:
        """Returns the command's wait status, or None once `check` has gone."""
        events = select.poll()
        events.register(self._listener, select.POLLIN)
        events.register(_STDIN, select.POLLIN)
        while True:
            for descriptor, event in events.poll(_POLL):
                if descriptor == _STDIN:
                    return None
                if event & select.POLLIN and (call := seccomp.receive(self._listener)):
                    seccomp.answer(self._listener, call, self._prepare_for(call))
            process, status = os.waitpid(-1, os.WNOHANG)
            if process == self._command:
                return status
            if time.monotonic() > self._kill_at:
                os.kill(self._command, signal.SIGKILL)

    def _prepare_for(self, call: seccomp.Call) -> int:
        """Returns the error with which the call must fail, or 0."""
        try:
            self._calls[call.number].before(system_calls.Caller(call, self._originals))
        except system_calls.GoneError:
            return 0
        except OSError as error:
            print(f"bisect-repro: refused a change that it could not take back: {error}", file=sys.stderr)
            return error.errno or errno.EIO
        return 0


def _start(order: Order, machine: seccomp.Machine) -> tuple[int, int]:
    """Returns the id of the command's process, and the descriptor at which its calls arrive."""
    ours, theirs = socket.socketpair()
    process = os.fork()
    if process == 0:
        _become_command(order, machine, theirs)
    theirs.close()
    _, descriptors, _, _ = socket.recv_fds(ours, 1, 1)
    if not descriptors:
        sys.exit(_CANNOT_RUN)
    return process, descriptors[0]


def _become_command(order: Order, machine: seccomp.Machine, to_keeper: socket.socket) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a program would inherit that
            signal.signal(number, signal.SIG_DFL)
        listener = seccomp.install(machine, system_calls.traps(machine), system_calls.UNAVAILABLE)
        socket.send_fds(to_keeper, [b"."], [listener])
        os.execvpe(order.command[0], order.command, order.environment)
    except OSError as error:
        print(f"Cannot run {order.command[0]}: {error.strerror}.", file=sys.stderr)
    finally:
        os._exit(_CANNOT_RUN)


def _kill_descendants() -> None:
    """Each one becomes our child once its parent has gone."""
    while children := [process for process in os.listdir("/proc") if _parent_of(process) == os.getpid()]:
        for child in map(int, children):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _parent_of(process: str) -> int | None:
    with contextlib.suppress(OSError):
        if process.isdecimal():
            _, parent, *_ = Path("/proc", process, "stat").read_bytes().rpartition(b")")[2].split()
            return int(parent)
    return None


def _exit_like(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def main() -> None:
    machine = seccomp.this_machine()
    assert machine is not None
    _exit_like(Keeper(Order(*json.loads(sys.stdin.readline())), machine).run())


if __name__ == "__main__":
    main()
