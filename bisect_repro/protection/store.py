"""The folders that hold what the runs write. Nothing in them is the user's, so they can be deleted at any time."""

import contextlib
import json
import os
import platform
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple, Self

FOLDER_PREFIX = "bisect-repro-check-"
STORE_NAME = ".private"
_OWNER_FILE = "owner.json"


class Store(NamedTuple):
    """What a run writes to a path lies at the same path below one of the trees."""

    folder: str
    # Shared memory must stay in memory, and temporary files on their own disk. Each is given with its store there.
    elsewhere: dict[str, str]

    @classmethod
    def create(cls, parent: Path) -> Self:
        folder = parent.resolve() / STORE_NAME
        folder.mkdir(0o700)
        devices = {folder.stat().st_dev}
        elsewhere = {}
        for top in map(os.path.realpath, ("/dev/shm", tempfile.gettempdir())):
            if os.access(top, os.W_OK) and os.stat(top).st_dev not in devices and not folder.is_relative_to(top):
                devices.add(os.stat(top).st_dev)
                elsewhere[top] = tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=top)
        (folder / _OWNER_FILE).write_text(json.dumps([platform.node(), os.getpid(), elsewhere]))
        return cls(str(folder), elsewhere)

    @classmethod
    def abandoned_in(cls, parent: Path) -> Self | None:
        """The store of a check that was killed on this machine, if this folder has one."""
        folder = parent.resolve() / STORE_NAME
        try:
            machine, process, elsewhere = json.loads((folder / _OWNER_FILE).read_text())
        except (OSError, ValueError):
            return None
        if machine != platform.node() or os.path.exists(f"/proc/{process}"):
            return None
        ours = {top: root for top, root in elsewhere.items() if Path(root).name.startswith(FOLDER_PREFIX)}
        return cls(str(folder), ours)

    @property
    def trees(self) -> dict[str, str]:
        """The tree for each top folder. A path belongs to the first of those that it is in."""
        return {top: f"{root}/files" for top, root in [*self.elsewhere.items(), ("/", self.folder)]}

    @property
    def snapshots(self) -> str:
        return f"{self.folder}/snapshots"

    @property
    def report(self) -> Path:
        return Path(self.folder, "report.json")

    @property
    def mailbox(self) -> str:
        """A folder that exists only in the view. Looking up a name in it sends that name to the keeper."""
        return f"{self.folder}/keeper"

    @property
    def outsider(self) -> Path:
        """Where a process of the command leaves its name, when it finds that it has no view."""
        return Path(self.folder, "outsider")

    def empty_trees(self) -> None:
        for tree in self.trees.values():
            _remove(tree)

    def remove(self) -> None:
        for folder in (*self.elsewhere.values(), self.folder):
            _remove(folder)


def is_within(path: str, folder: str) -> bool:
    """Whether a path is this folder or lies below it. Both are absolute and normal."""
    return folder in (path, "/") or path.startswith(folder + "/")


def moved(path: str, folder: str, new_folder: str) -> str:
    """What a path within a folder becomes when that folder has another name."""
    below = path.removeprefix(folder).lstrip("/")
    return os.path.join(new_folder, below) if below else new_folder


def _remove(tree: str) -> None:
    for folder, names, _ in os.walk(tree):
        for inner in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):
                if not os.path.islink(inner):  # a link may lead to the user's own folder
                    os.chmod(inner, 0o700)  # a read-only folder cannot be emptied
    shutil.rmtree(tree, ignore_errors=True)
