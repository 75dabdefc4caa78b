"""Differences that real runs have and that cause nothing. Each can be added to any fixture.

`python tests/bystanders.py` tries every fixture's fault beside every one of them.
"""

import contextlib
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from faults import FAULTS

import bisect_repro

_UPDATE = r"(?m)^( +)(optimizer\.step\(\).*)$"


class Bystander(NamedTuple):
    edit: Callable[[str], str] = str
    a: dict | None = None
    b: dict | None = None


def _before_the_script(lines):
    return lambda source: source.replace('"""\n\n', f'"""\n\n{lines}\n', 1)


def _after_each_update(line):
    return lambda source: re.sub(_UPDATE, rf"\1\2\n\1{line}", source)


def _unrelated_draws(source):
    """One names the run, and another decides how long to wait."""
    naming = (
        "import argparse, random as _random, numpy as _numpy\n"
        "settings = argparse.Namespace(run_id=_random.Random().randrange(10**9), retries=3)\n"
        "run_name = f'run-{settings.run_id}-{_numpy.random.default_rng().integers(10**9)}'\n"
        "print(run_name, settings)"
    )
    waiting = "backoff = settings.retries * _random.Random().random()"
    return _after_each_update(waiting)(_before_the_script(naming)(source))


def _labelled(source):
    label = r'\1\noptimizer.param_groups[0].update(name=f"job-{os.getpid()}", job=os.getpid())'
    labelled = re.sub(r"(?m)^(optimizer = torch.*)$", label, source)
    return _before_the_script("import os\nprint('job', os.getpid())")(labelled)


def _extra_log_line(source):
    line = 'if os.environ.get("VERBOSE"): print(loss.item(), optimizer.param_groups[0]["params"][0].norm().item())'
    return _after_each_update(line)(_before_the_script("import os")(source))


def _threads(count):
    return {"OMP_NUM_THREADS": count, "OPENBLAS_NUM_THREADS": count, "TF_NUM_INTRAOP_THREADS": count}


BYSTANDERS = {
    "thread count": Bystander(a=_threads("1"), b=_threads("2")),
    "hash seed": Bystander(
        _before_the_script("for tag in {'baseline', 'nightly', 'cpu', 'small'}:\n    print(tag.upper(), end=' ')"),
        {"PYTHONHASHSEED": "1"},
        {"PYTHONHASHSEED": "2"},
    ),
    "unrelated draw": Bystander(_unrelated_draws),
    "changed label": Bystander(_labelled),
    "unused variable": Bystander(b={"NCCL_ALGO": "Ring", "NVIDIA_TF32_OVERRIDE": "0", "EXPERIMENT": "second"}),
    "extra log line": Bystander(_extra_log_line, b={"VERBOSE": "1"}),
}
MATRIX = [
    (name, bystander)
    for name, fault in FAULTS.items()
    for bystander in BYSTANDERS
    if fault.machine in ("", platform.machine())
]


def assert_cause_is_unchanged(name, bystander_name):
    """A bystander never changes the cause, and at most lowers the confidence."""
    fault, bystander = FAULTS[name], BYSTANDERS[bystander_name]
    variables = {"a": bystander.a or {}, "b": bystander.b or {}}
    fault.capture(bystander.edit(fault.path.read_text()), variables)

    report = bisect_repro.compare("a.h5", "b.h5")

    assert [(finding.cause, finding.step) for finding in report.findings[:1]] == [(fault.cause, fault.step)], str(
        report
    )
    assert {finding.cause for finding in report.findings} == {fault.cause}, str(report)
    return report.findings[0].confidence


def main(words):
    failed = 0
    chosen = [cell for cell in MATRIX if all(word in " ".join(cell) for word in words)]
    for cell in chosen:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                print(*cell, assert_cause_is_unchanged(*cell), sep=", ", flush=True)
            except AssertionError as error:
                failed += 1
                print(*cell, f"FAILED\n{error}", sep=", ", flush=True)
    print(f"{len(chosen) - failed} of {len(chosen)} keep their cause")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
