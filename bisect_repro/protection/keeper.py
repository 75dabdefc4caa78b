"""A process that runs one command in a private view of the files.

It reads its order from stdin, writes its report into the store, and exits as the command did. If `check` is killed,
it ends the command and removes the store.
"""

import contextlib
import json
import os
import resource
import signal
import sys
from typing import NoReturn

from bisect_repro.errors import RunError
from bisect_repro.protection.caches import VARIABLES, Caches
from bisect_repro.protection.orders import TIME_TO_END, Order, Report
from bisect_repro.protection.originals import Originals
from bisect_repro.protection.pinning import Pinning, Pins
from bisect_repro.protection.redirection import Redirection
from bisect_repro.protection.store import Store
from bisect_repro.protection.system_calls import SystemCalls
from bisect_repro.protection.tracing import kernel
from bisect_repro.protection.tracing.machines import Machine, this_machine
from bisect_repro.protection.tracing.tracer import Tracer
from bisect_repro.protection.view import View

# A lookup takes two nested calls for each folder, and a path can have 2,048 of those, as can each of 40 links in it.
_DEEPEST_RECURSION = 200_000


class Keeper:
    def __init__(self, order: Order, machine: Machine) -> None:
        self._order = order
        self._caches = Caches(order.environment)
        self._originals = Originals(order.store, order.snapshots)
        self._view = View(order.store, self._originals, self._caches, order.taken)
        files = Redirection(self._view, order.store.mailbox, self._hear)
        self._pinning = Pinning(machine, Pins(*order.pins))
        self._tracer = Tracer(machine, SystemCalls(machine, self._view, files, self._pinning))
        self._is_ending = False
        self._check_has_gone = False

    def run(self) -> int:
        """Returns the command's exit status, or minus the signal."""
        status, trouble = 1, None
        try:
            self._pinning.before_the_command()
            self._tracer.start(self._order.command, self._order.environment)
            self._listen_to_signals()
            status = self._tracer.run()
        except RunError as error:
            trouble = str(error)
        if self._check_has_gone:
            self._order.store.remove()
        else:
            self._write_report(trouble)
        return status

    def _listen_to_signals(self) -> None:
        signal.signal(signal.SIGTERM, self._asked_to_end)
        signal.signal(signal.SIGALRM, lambda *_: self._tracer.kill_command())
        signal.signal(signal.SIGRTMIN, self._lose_check)
        # A scheduler may send these to every process of a job, and the script must meet them as it would without us.
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        kernel.set_for_process(kernel.SIGNAL_AT_PARENTS_DEATH, signal.SIGRTMIN)
        if os.getppid() != self._order.check:
            self._lose_check()

    def _asked_to_end(self, *_: object) -> None:
        """Pass the signal on. The command needs us while it shuts down, and is killed if that takes long."""
        if not self._is_ending:
            self._is_ending = True
            self._tracer.ask_command_to_end()
            signal.alarm(TIME_TO_END)

    def _lose_check(self, *_: object) -> None:
        self._check_has_gone = True
        self._tracer.kill_command()

    def _hear(self, message: str) -> None:
        """A process of the run tells us of a variable that moves a cache, as `NAME=folder`."""
        name, _, folder = message.partition("=")
        if name in VARIABLES:
            self._caches.follow(name, folder)

    def _write_report(self, trouble: str | None) -> None:
        view, originals = self._view, self._originals
        # A loader makes and removes a file for each batch.
        taken = {path: original for path, original in view.taken.items() if view.leaves_a_mark(path)}
        changed = [path for path in _changed_paths(taken) if not self._caches.hold(path)]
        read = {path: version for path, version in originals.versions_read.items() if not self._caches.hold(path)}
        report = Report(trouble, taken, originals.snapshots, changed, read, originals.large_copies)
        with contextlib.suppress(OSError):  # on a full disk, which `check` then sees for itself
            self._order.store.report.write_text(json.dumps(report))


def _changed_paths(taken: dict[str, str | None]) -> list[str]:
    """What a run has left written, renamed or removed. A folder is named only if nothing in it is."""
    changed = [path for path, original in taken.items() if original != path]
    folders = set(map(os.path.dirname, changed))
    return [path for path in changed if path not in folders]


def _exit_like(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def main() -> None:
    machine, line = this_machine(), sys.stdin.readline()
    assert machine is not None
    sys.setrecursionlimit(_DEEPEST_RECURSION)
    if line.endswith("\n"):  # else `check` was interrupted as it started us
        order = Order(*json.loads(line))
        _exit_like(Keeper(order._replace(store=Store(*order.store)), machine).run())


if __name__ == "__main__":
    main()
