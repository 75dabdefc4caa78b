"""Imports the streams and feeds that a command writes, while it runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from bisect_repro.launch.spool import Spool
from bisect_repro.plan import Plan

_POLL = 0.1
_TIME_TO_START = 0.02
_MAX_FOLLOWED = 64  # further streams wait their turn


@contextlib.contextmanager
def following_streams(spool: Spool, plan: Plan, meanwhile: Callable[[], object]) -> Iterator[None]:
    """The command runs inside the block. A fault in a stream is raised after it, so the run is never disturbed.

    `meanwhile` is called once in the watching thread, when the command has had the time to start.
    """
    done = threading.Event()
    imports: dict[Path, Future[None]] = {}
    with ThreadPoolExecutor(_MAX_FOLLOWED + 1) as threads:

        def watch() -> None:
            done.wait(_TIME_TO_START)
            meanwhile()
            finished = False
            while not finished:
                finished = done.wait(_POLL)
                for stream in sorted({*spool.streams.glob("*.jsonl"), *spool.feeds.glob("*.feed")} - set(imports)):
                    imports[stream] = threads.submit(_follow, stream, plan, spool.folder, done)

        try:
            watcher = threads.submit(watch)
            yield
            done.set()
            watcher.result()
        finally:
            done.set()  # after Ctrl-C at any moment, or leaving the block would wait for the watcher for ever
    for each in imports.values():
        each.result()


def _follow(stream: Path, plan: Plan, folder: Path, done: threading.Event) -> None:
    from bisect_repro.feeds.following import follow_feed
    from bisect_repro.stream.importing import follow_stream

    follow = follow_feed if stream.suffix == ".feed" else follow_stream
    follow(stream, plan, folder, done)
