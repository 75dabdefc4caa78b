"""What the tests of the protection of files share."""

import os
import sys
import time
from pathlib import Path

from support import ROOT

from bisect_repro.launch.background import run_logged

PROGRAMS = ROOT / "tests" / "programs"


def lacking(call, error="ENOSYS"):
    """The words that run the command after them on a system without a system call."""
    return [sys.executable, str(PROGRAMS / "without_call.py"), call, error]


def state_of(folder):
    """All that would show that a file was touched, even if it was put back afterwards."""
    state = {}
    for path in [Path(folder), *Path(folder).rglob("*")]:
        status = path.lstat()
        contents = path.read_bytes() if path.is_file() and not path.is_symlink() else None
        state[path] = status.st_ino, status.st_mode, status.st_mtime_ns, status.st_ctime_ns, contents
    return state


def run_python(guard, *words, **variables):
    """Returns the exit status and the output. Without a guard, it runs on the real files."""
    log = Path("checked/log")
    status = run_logged([sys.executable, *map(str, words)], os.environ | variables, log, lambda: False, guard)
    return status, log.read_text()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_printed(text, log="checked/run1.log"):
    return lambda: Path(log).exists() and text in Path(log).read_text()
