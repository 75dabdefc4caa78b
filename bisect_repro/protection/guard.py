"""What `check` holds while it runs: the store, and what is known of the view from one run to the next."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from bisect_repro.errors import RunError, UsageError
from bisect_repro.outputs import check_room
from bisect_repro.plan import VIEW_VARIABLE
from bisect_repro.protection.orders import Order, Report
from bisect_repro.protection.originals import Version
from bisect_repro.protection.pinning import Pins
from bisect_repro.protection.store import Store, is_within, moved
from bisect_repro.protection.tracing.machines import this_machine
from bisect_repro.protection.trackers import offline_variables

KEEPER = (sys.executable, "-P", "-m", "bisect_repro.protection.keeper")
ANNOUNCEMENT = (
    "the runs write to private copies, so your files stay as they are, and trackers such as W&B are offline. "
    "Not covered: what a server, a daemon or a container does for the script."
)
_WITHOUT_A_VIEW = "To let the runs change files, as in a spare copy of your project, add --keep-writes."
_TIME_TO_PROBE = 60
_WRITE_AND_READ = 'echo new > "$0" && read line < "$0" && [ "$line" = new ]'
# Bash runs this before any script. The start-up hook does the same in Python.
_STOP_AN_OUTSIDER = """\
if [ ! -r {mailbox}/ ]; then echo "$0" > {outsider}; exit 2; fi
if [ -f {theirs} ]; then . {theirs}; fi
"""


class Guard:
    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        """`folder` holds the captures and logs. The runs do not see it, and what they write is kept in it."""
        self.pins = Pins()  # for the next run
        self._folder = folder
        self._say = say
        self._last = Report(None, {}, {}, [], {}, {})
        self._said_of_size: set[str] = set()

    def __enter__(self) -> Self:
        if this_machine() is None:
            raise UsageError(f"Only on Linux can `check` keep the runs from changing your files. {_WITHOUT_A_VIEW}")
        if is_within(os.getcwd(), str(self._folder.resolve())):
            raise UsageError("--folder must not be the working folder, since the runs would see each other's files.")
        self.store = Store.create(self._folder)
        try:
            self._write_bash_hook()
            self._probe()
        except BaseException:
            self.store.remove()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.store.remove()

    @property
    def versions_read(self) -> Mapping[str, Version]:
        """The user's files that the last run read, as they were then."""
        return self._last.versions_read

    def changed_files(self) -> list[str]:
        """The paths that the runs have left changed in their view, as the user would name them."""
        return list(map(as_named_here, self._last.changed))

    def written_files(self) -> dict[str, str]:
        """Where each file that the runs have written lies, by its path in their view."""
        files = {}
        for top, tree in self.store.trees.items():
            for real in (os.path.join(folder, name) for folder, _, names in os.walk(tree) for name in names):
                if os.path.isfile(real) and not os.path.islink(real):
                    files[moved(real, tree, top)] = real
        return files

    def start_afresh(self) -> None:
        """Throw away what the runs have written. Otherwise the next one starts from that."""
        self.store.empty_trees()
        self._last = self._last._replace(taken={}, changed=[])

    def order(self, command: Sequence[str], environment: Mapping[str, str]) -> bytes:
        """What the keeper reads in order to run a command."""
        ours = {VIEW_VARIABLE: self.store.folder, "BASH_ENV": str(self._bash_hook), **offline_variables(environment)}
        last = self._last
        variables = {**environment, **ours}
        order = Order(list(command), variables, os.getpid(), self.store, last.taken, last.snapshots, self.pins)
        return json.dumps(order).encode() + b"\n"

    def run_ended(self, status: int) -> None:
        """Take the keeper's report. Raises RunError if the run was stopped in order to protect a file."""
        try:
            self._last = Report(*json.loads(self.store.report.read_text()))
            self.store.report.unlink()
        except (OSError, ValueError):  # the keeper was killed, or had no room
            self._check_room()
            self.start_afresh()
        if self._last.trouble:
            raise RunError(self._last.trouble)
        if self.store.outsider.exists():
            raise RunError(
                f"{self.store.outsider.read_text(errors='replace').strip()} was started by a daemon, as srun does, "
                "so its writes would reach your files. It was stopped before its first line. Start `check` through "
                f"the launcher instead, as in: srun -n 1 bisect-repro check -- python train.py\n{_WITHOUT_A_VIEW}"
            )
        if status:
            self._check_room()
        self._mention_large_copies()

    def _check_room(self) -> None:
        try:
            check_room(self._folder, 0)
        except OSError as error:
            raise RunError(
                f"All that the runs write goes to {self._folder}, and {error}. Your files are unchanged. "
                "Name a --folder on a disk with more room."
            ) from error

    def _mention_large_copies(self) -> None:
        for path, size in self._last.large_copies.items():
            if path not in self._said_of_size:
                self._said_of_size.add(path)
                self._say(
                    f"each run gets a copy of {as_named_here(path)} ({size / 2**20:,.0f} MiB), which it may change. "
                    "If the script only reads it, opening it read-only saves that time."
                )

    @property
    def _bash_hook(self) -> Path:
        return Path(self.store.folder, "outsider.sh")

    def _write_bash_hook(self) -> None:
        paths = {"mailbox": self.store.mailbox, "outsider": self.store.outsider, "theirs": os.getenv("BASH_ENV", "")}
        quoted = {name: shlex.quote(str(path)) for name, path in paths.items()}
        self._bash_hook.write_bytes(os.fsencode(_STOP_AN_OUTSIDER.format(**quoted)))

    def _probe(self) -> None:
        """Debuggers, old kernels and some sandboxes keep the view from working, so write a file in one and look."""
        with tempfile.TemporaryDirectory() as folder:
            probe = os.path.join(folder, "probe")
            order = self.order(["/bin/sh", "-c", _WRITE_AND_READ, probe], {})
            try:
                done = subprocess.run(KEEPER, input=order, capture_output=True, timeout=_TIME_TO_PROBE)
                self.run_ended(done.returncode)
                if done.returncode or os.path.exists(probe):
                    raise RunError("this system does not let their calls be redirected")
            except (RunError, subprocess.TimeoutExpired) as error:
                self._check_room()
                raise UsageError(
                    f"The runs cannot be kept from changing your files, so none was started: {error}. {_WITHOUT_A_VIEW}"
                ) from error
        self.start_afresh()


def as_named_here(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
