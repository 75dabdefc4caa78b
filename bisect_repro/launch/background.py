"""Runs a command with its output in a log file, and leaves no process behind."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from bisect_repro.errors import RunError
from bisect_repro.launch.command import keeping_hook
from bisect_repro.launch.hooks import with_hooks
from bisect_repro.protection.guard import KEEPER, Guard
from bisect_repro.protection.orders import TIME_TO_END

_POLL = 0.02
_GRACE = TIME_TO_END + 2  # the keeper needs a moment of its own


def run_logged(
    command: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    give_up: Callable[[], bool],
    guard: Guard | None = None,
) -> int:
    """Returns the exit status, or minus the signal. The command is ended as soon as `give_up` is true."""
    environment = with_hooks(command, environment)
    command, order = keeping_hook(command), b""
    if guard:
        order = guard.order(command, environment)
        command, environment = KEEPER, os.environ
    with open(log, "wb") as output:
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE if order else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise RunError(f"Cannot run {command[0]}: {error.strerror}.") from error
    try:
        if process.stdin:
            process.stdin.write(order)
            process.stdin.flush()
        while process.poll() is None and not give_up():
            time.sleep(_POLL)
    finally:
        _end_group(process)
        if process.stdin:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
    if guard:
        guard.run_ended(process.returncode)
    return process.returncode


def _end_group(process: "subprocess.Popen[bytes]") -> None:
    """Ask first: a launcher ends the workers that it put in groups of their own."""
    try:
        with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_GRACE)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def end_of_log(log: Path, lines: int = 20) -> str:
    with open(log, "rb") as file:
        file.seek(max(log.stat().st_size - 8192, 0))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
