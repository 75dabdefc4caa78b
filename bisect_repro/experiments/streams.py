"""Imports the streams that a command writes, while it runs."""

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from bisect_repro.launch.spool import Spool
from bisect_repro.plan import Plan
from bisect_repro.recording.recorder import Recorder
from bisect_repro.recording.stacks import Stacks
from bisect_repro.stream.importing import StreamError, read_into

_POLL = 0.1
_MAX_FOLLOWED = 64  # further streams wait their turn


@contextlib.contextmanager
def following_streams(spool: Spool, plan: Plan) -> Iterator[None]:
    """The command runs inside the block. A fault in a stream is raised after it, so the run is never disturbed."""
    done = threading.Event()
    imports: dict[Path, Future[None]] = {}
    with ThreadPoolExecutor(_MAX_FOLLOWED + 1) as threads:

        def watch() -> None:
            finished = False
            while not finished:
                finished = done.wait(_POLL)
                for stream in sorted(set(spool.streams.glob("*.jsonl")) - set(imports)):
                    imports[stream] = threads.submit(_follow, stream, spool, plan, done)

        watcher = threads.submit(watch)
        try:
            yield
        finally:
            done.set()
            watcher.result()
    for each in imports.values():
        each.result()


def _follow(stream: Path, spool: Spool, plan: Plan, done: threading.Event) -> None:
    part = stream.with_suffix(".h5")
    recorder = Recorder(part, plan.options, Stacks())
    recorder.writer.note("run", {"from start": True})
    recorder.on_training.append(lambda: plan.claim_output(spool.folder, part))

    def enough() -> str:
        if plan.stop_after is None or recorder.step < plan.stop_after:
            return ""
        (spool.folder / "stopped").touch()
        return f"it was stopped after {plan.stop_after} steps"

    try:
        read_into(recorder, stream, done, live=True, enough=enough)
    except StreamError as error:
        raise StreamError("The command's stream " + str(error).removeprefix(f"{spool.streams}{os.sep}")) from None
