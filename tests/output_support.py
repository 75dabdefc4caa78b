"""Capturing a small script twice, for the tests of what it prints and writes."""

from pathlib import Path

from support import capture, script

import bisect_repro
from bisect_repro.analysis.commands import diagnose_commands


def twice(text, env_b=None):
    """Capture a script as a.h5 and b.h5, and return the report. It can tell the runs apart by the variable B."""
    script(text)
    capture("a.h5", "train.py", env={"B": ""})
    capture("b.h5", "train.py", env={"B": "1"} | (env_b or {}))
    return bisect_repro.compare("a.h5", "b.h5")


def outcome():
    return diagnose_commands(Path("a.h5"), Path("b.h5"))


def lines_with_results():
    return {each.origin.stack[0].line for each in outcome().output_results}
