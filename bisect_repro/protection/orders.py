"""What `check` asks of the keeper for one run, and what it hears back. Both travel as JSON."""

from typing import NamedTuple

from bisect_repro.protection.originals import Version
from bisect_repro.protection.pinning import Pins
from bisect_repro.protection.store import Store

TIME_TO_END = 3  # seconds, for a command that was sent SIGTERM


class Order(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    check: int  # the id of its process
    store: Store
    taken: dict[str, str | None]  # the view that an earlier run left, if this one is to go on from it
    snapshots: dict[str, str | None]
    pins: Pins


class Report(NamedTuple):
    trouble: str | None  # why the run was stopped
    taken: dict[str, str | None]
    snapshots: dict[str, str | None]
    changed: list[str]  # the paths that differ from the user's own files
    versions_read: dict[str, Version]
    large_copies: dict[str, int]
