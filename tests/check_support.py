"""Small scripts for the tests of `check`, and running it."""

import json
from contextlib import contextmanager

import torch
from support import run, script

# With no optimizer, model calls count the steps, and each run starts seconds sooner.
MODEL = (
    "import os, random, sys, time\nimport numpy as np\nimport torch\n"
    "torch.manual_seed(0)\nmodel = torch.nn.Linear(4, 4)\n"
)


def loop(steps, inputs="torch.ones(4)", before=""):
    return script(
        f"{MODEL}{before}\nfor step in range({steps}):\n    print('step', step, flush=True)\n    model({inputs})\n"
    )


def numpy_loop(steps, values="np.ones(4)", before=""):
    """For what `check` does whatever the framework. It starts five times sooner."""
    return script(
        f"import os, random, sys, time\nimport numpy as np\nimport bisect_repro\n{before}\n"
        f"with bisect_repro.capture() as run:\n    for step in range({steps}):\n"
        f"        print('step', step, flush=True)\n        run.data('x', {values})\n        run.step()\n"
    )


def check(*arguments):
    done = run("check", "--json", "--folder", "checked", *arguments)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def check_unprotected(*arguments):
    """For a test in which files play no part. Protecting them adds half to the import of a framework, in every run."""
    return check("--keep-writes", *arguments)


@contextmanager
def remedies_undone():
    """For a run in this process. In the test's own file, `check` would take these lines for the script's settings."""
    fills = torch.utils.deterministic.fill_uninitialized_memory
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = fills


def verdicts(report):
    return [(finding["cause"], finding["confidence"]) for finding in report["findings"]]
