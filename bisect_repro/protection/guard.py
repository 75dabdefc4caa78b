"""What `check` holds while it runs: the store of originals, and the way in which this system can protect files."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from bisect_repro.errors import UsageError
from bisect_repro.protection import seccomp
from bisect_repro.protection.journal import Attributes, Created, FolderTime, Journal, Renamed
from bisect_repro.protection.keeper import Order
from bisect_repro.protection.originals import LARGEST_COPY, STORE_NAME
from bisect_repro.protection.undo import Undo

KEEPER = (sys.executable, "-P", "-m", "bisect_repro.protection.keeper")
_TIME_TO_PROBE = 30
_README = """These are the originals of files that a run under `bisect-repro check` changed.
To put them back, run `bisect-repro restore` in the folder above this one.
"""
_OFFLINE = {
    "WANDB_MODE": "offline",
    "NEPTUNE_MODE": "offline",
    "SWANLAB_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}


def trackers_offline() -> dict[str, str]:
    """The variables that keep experiment trackers from uploading, except for those that are already turned off."""
    return {name: value for name, value in _OFFLINE.items() if os.environ.get(name) != "disabled"}


class Guard:
    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        """`folder` holds the captures and logs. The store lies where the next `check` will look for it, if it can."""
        parent = Path.cwd() if os.access(".", os.W_OK) else folder.resolve()
        self.store = parent / STORE_NAME
        self.own_folders = [str(self.store), str(folder.resolve())]
        self.sees_every_write = False
        self.lost: list[str] = []
        self._journal = Journal(self.store)
        self._say = say
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as held:
            held.enter_context(holding(self.store, self._say))
            if changed := self.changed_files():
                with contextlib.suppress(OSError):
                    os.rmdir(self.own_folders[1])  # it was made for this check, and is still empty
                raise UsageError(
                    f"An earlier check was killed before it could put back {_first_few(changed)}. "
                    f"Run `bisect-repro restore` here, or delete {STORE_NAME} to keep the files as they are now."
                )
            self.restore()
            self.sees_every_write = self._keeper_works()
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            self.restore()

    def announcement(self) -> str:
        """What is and is not protected."""
        large = f"{LARGEST_COPY // 2**20} MiB"
        if self.sees_every_write:
            unprotected = f"writes through a memory map to a file over {large}"
        else:
            unprotected = (
                "writes by programs other than Python; those by native code other than torch.save, safetensors, h5py "
                f"and SQLite; those in place to a file over {large}"
            )
        return (
            "the files that each run changes are put back, and trackers such as W&B are offline. "
            f"Not protected: {unprotected}; what the script sends to a server, a database or a container; "
            "the caches of compilers and model hubs."
        )

    def order(self, command: Sequence[str], environment: Mapping[str, str]) -> bytes:
        """What the keeper reads in order to run a command."""
        order = Order(list(command), dict(environment), str(self.store), self.own_folders)
        return json.dumps(order).encode() + b"\n"

    def changed_files(self) -> list[str]:
        """The paths that the runs since the last restore have left changed, as the user would name them."""
        paths: dict[str, None] = {}
        for _, entry in self._journal.read():
            if isinstance(entry, FolderTime):
                continue
            path = entry.to if isinstance(entry, Renamed) else entry.path
            is_gone_again = isinstance(entry, Created | Renamed | Attributes) and not os.path.lexists(path)
            if not is_gone_again and STORE_NAME not in path:
                paths[path.removeprefix(os.getcwd() + os.sep)] = None
        folders = {os.path.dirname(path) for path in paths}
        return [path for path in paths if path not in folders]

    def restore(self) -> None:
        undo = Undo(self._journal)
        with _uninterrupted():
            undo.run()
        for path in undo.lost:
            if path not in self.lost:
                self.lost.append(path)
                self._say(f"the script wrote to {path}, which was too large to copy and cannot be put back.")

    def _keeper_works(self) -> bool:
        """Older kernels and some sandboxes lack what it needs, so have it protect a file and look."""
        if seccomp.this_machine() is None:
            return False
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe")
            probe.write_text("before")
            command = [sys.executable, "-I", "-S", "-c", "import sys; open(sys.argv[1], 'w')", str(probe)]
            quiet = subprocess.DEVNULL
            with subprocess.Popen(KEEPER, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, bufsize=0) as keeper:
                assert keeper.stdin is not None
                with contextlib.suppress(BrokenPipeError, subprocess.TimeoutExpired):
                    keeper.stdin.write(self.order(command, os.environ))
                    keeper.wait(_TIME_TO_PROBE)
                keeper.kill()
            was_emptied = probe.read_text() == ""
            self.restore()
            return was_emptied and probe.read_text() == "before"


@contextlib.contextmanager
def holding(store: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Make the store, or take over one that was left. It is removed at the end, unless it still holds originals."""
    descriptor = _lock(store, say)
    try:
        (store / ".gitignore").write_text("*\n")
        (store / "README.txt").write_text(_README)
        yield
    finally:
        if not Journal(store).read():
            shutil.rmtree(store, ignore_errors=True)
        os.close(descriptor)


def _lock(store: Path, say: Callable[[str], None]) -> int:
    """Take the store's lock, and wait if another check has it.

    Two checks in one folder would each take the other's writes for originals.
    """
    while True:
        store.mkdir(0o700, exist_ok=True)
        descriptor = os.open(store / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("another check is running in this folder. Waiting for it to end.")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.fstat(descriptor).st_nlink:  # else the other check has removed the store
            return descriptor
        os.close(descriptor)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and its kin until the end of the block."""
    arrived: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, lambda number, _: arrived.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if arrived:
        signal.raise_signal(arrived[0])


def _first_few(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(paths[:3]) + more
