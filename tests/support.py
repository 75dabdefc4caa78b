"""What the tests share: running the program, and a small training loop."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import dl4j_support
import pytest
import torch
from torch import nn

from bisect_repro.launch.clients import CLIENTS, julia_load_path

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "fixtures"
PROGRAM = str(Path(sys.executable).with_name("bisect-repro"))
STAND_IN = ROOT / "tests" / "stand_in"
ON_STAND_IN = [sys.executable, str(STAND_IN / "run.py")]  # runs the script after it, with a cuda:0

NUMPY_LOOP = """
    import numpy as np, bisect_repro
    weights = np.ones((100, 100))
    with bisect_repro.capture() as run:
        for step in range(30):
            weights = np.tanh(weights + step)
            run.record("weights", weights)
            run.step()
    print(weights.sum())
"""


def run(*arguments, env=None, **options):
    command = [PROGRAM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, env=os.environ | (env or {}), **options)


def start(*arguments):
    """As a terminal would: a background shell passes on an ignored SIGINT, and nohup an ignored SIGHUP."""

    def restore():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([PROGRAM, *map(str, arguments)], start_new_session=True, preexec_fn=restore, **pipes)


def on_small_disk(commands, size="2m"):
    """Run shell commands while `small` is a tiny file system that only they can see. What it held is left in `kept`."""
    Path("small").mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size={size} none small"
    try:
        subprocess.run([*private, mount], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this machine lets no process mount a file system of its own")
    path = {"PATH": f"{Path(PROGRAM).parent}{os.pathsep}{os.environ['PATH']}"}
    whole = f"{mount}; {commands}; status=$?; cp -r small kept; exit $status"
    return subprocess.run([*private, whole], capture_output=True, text=True, env=os.environ | path, timeout=120)


def capture(output, *command, env=None, options=()):
    done = run("capture", "-o", output, *options, "--", *command, env=env)
    assert done.returncode == 0, done.stderr
    assert "recording stopped" not in done.stderr
    return done


def compare_json(*arguments):
    done = run("compare", *arguments, "--json")
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def require(*tools):
    """CI installs every tool, and must not skip its tests."""
    for tool in tools:
        if not shutil.which(tool):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is not installed")


def dl4j(program, **options):
    """The command that runs a DL4J program. Those are short, so Java is set to start quickly."""
    require("javac", "mvn")
    return dl4j_support.java(program, "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", **options)


def toolchain(program):
    """The command that runs a Julia or Java program."""
    if program.stem.endswith("Dl4j"):
        return dl4j(program.stem, sources=program.parent)
    tool = {".jl": "julia", ".java": "javac"}[program.suffix]
    require(tool)
    if tool == "julia":
        # Compiling takes nearly all the time of so short a program.
        return ["env", f"JULIA_LOAD_PATH={julia_load_path()}", "julia", "--startup-file=no", "--compile=min", program]
    options = ["--release", "11", "-encoding", "UTF-8", "-Xlint:all", "-Werror", "-d", "classes"]
    subprocess.run([tool, *options, CLIENTS["java"].path, program], check=True)
    return ["java", "-cp", "classes", f"-Dbisectrepro.sources={program.parent}", program.stem]


def lacking_for_stand_in(reason):
    """Skip a test of the stand-in device, or fail it in the environment that CI builds for these tests."""
    (pytest.fail if os.environ.get("REQUIRE_STAND_IN") else pytest.skip)(reason)


def require_stand_in():
    if torch.backends.cuda.is_built():
        lacking_for_stand_in("the stand-in device needs a CPU build of torch: see docs/contributing/testing.md")
    if not shutil.which("g++"):
        lacking_for_stand_in("the stand-in device needs g++")


def script(text, name="train.py"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


@contextmanager
def without_onednn():
    """`mkldnn.flags` takes other arguments in each release, and resets flags that it is not given."""
    torch.backends.mkldnn.enabled = False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = True


def mlp(dropout=0.2):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Dropout(dropout), nn.Linear(16, 2))


def batch(step, rows=12):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(rows, 8, generator=generator), torch.randint(2, (rows,), generator=generator)


def update(model, optimizer, inputs, labels):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    return loss


def fit(steps=4, *, build=mlp, before=None, prepare=None, optimize=None):
    """Train with a seed. `before(step, model)` runs ahead of each step; `prepare(step, inputs)` may change a batch."""
    torch.manual_seed(0)
    model = build()
    optimizer = optimize(model.parameters()) if optimize else torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        if before:
            before(step, model)
        inputs, labels = batch(step)
        update(model, optimizer, prepare(step, inputs) if prepare else inputs, labels)
    return model


def only_finding(report, cause, step=None):
    assert report.verdict == "diverged", str(report)
    assert [finding.cause for finding in report.findings] == [cause], str(report)
    finding = report.findings[0]
    assert step is None or finding.step == step, str(report)
    return finding


def sources(finding):
    return " ".join(frame.source for frame in (*finding.stack, *finding.origin))


def evidence(finding):
    return " ".join([finding.summary, *finding.evidence])
