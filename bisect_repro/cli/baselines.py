"""Lets a command that reads one capture read a baseline too."""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bisect_repro.cli.streams import note
from bisect_repro.errors import UsageError


def taking_baselines(command: Callable[..., None]) -> Callable[..., None]:
    """The same command, whose `file` is unpacked first if it is a baseline."""

    @functools.wraps(command)
    def with_capture(file: Path, **options: Any) -> None:
        from bisect_repro.baselines import storage
        from bisect_repro.baselines.comparing import needs_unpacking
        from bisect_repro.baselines.unpacking import unpack

        if not needs_unpacking(file):
            command(file, **options)
            return
        baseline = storage.load(file)
        if options.get("export") or options.get("tensor"):
            raise UsageError(
                f"{file} is a baseline, which holds no tensor values. Use `bisect-repro capture` for those."
            )
        note(f"{file} is a baseline of {file.stat().st_size / 1e3:,.0f} kB. This is what it unpacks to.")
        # From inside the folder, the capture has the baseline's own name.
        with tempfile.TemporaryDirectory(prefix="bisect-repro-") as folder, contextlib.chdir(folder):
            unpack(baseline, Path(file.name))
            command(Path(file.name), **options)

    return with_capture
