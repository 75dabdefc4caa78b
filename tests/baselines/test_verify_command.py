"""`bisect-repro verify`, as a user runs it."""

import getpass
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, run, script, start

import bisect_repro
from bisect_repro.trace.baseline_file import read_contents

TRAINING = """\
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(4, 8),
    nn.LayerNorm(8, eps=1e-5),
    nn.Linear(8, 1),
)
optimizer = torch.optim.Adam(model.parameters(), eps=1e-8)
for step in range(20):
    inputs = torch.randn(16, 4)
    optimizer.zero_grad()
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
print("loss", loss.item())
"""
# Starts in a fifth of the time.
IN_NUMPY = """\
import numpy as np
import bisect_repro

weights = np.linspace(0, 1, 40)
with bisect_repro.capture() as run:
    for step in range(3):
        weights = np.tanh(weights + 0.5)
        run.record("weights", weights)
        run.step()
"""


def verify(*options, command=("train.py",), baseline="baseline.h5", **keywords):
    return run("verify", baseline, *options, "--", *command, **keywords)


def update(*options, **keywords):
    done = verify("--update", *options, **keywords)
    assert done.returncode == 0, done.stderr
    return done


def first_finding(done):
    assert done.returncode == 1, done.stdout + done.stderr
    return json.loads(done.stdout)["findings"][0]


def assert_refused(done, says):
    assert (done.returncode, done.stdout) == (2, ""), done.stdout + done.stderr
    assert says in done.stderr and "Traceback" not in done.stderr and "internal error" not in done.stderr, done.stderr


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A folder with the PyTorch script and its baseline."""
    folder = tmp_path_factory.mktemp("checkout")
    (folder / "train.py").write_text(TRAINING)
    update(cwd=folder, command=[sys.executable, folder / "train.py", "--data", "/srv/corpus/train.bin"])
    return folder


@pytest.fixture
def moved(checkout):
    """The same, here."""
    shutil.copytree(checkout, ".", dirs_exist_ok=True)


@pytest.fixture(scope="module")
def checkout_in_numpy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numpy")
    (folder / "train.py").write_text(IN_NUMPY)
    update(cwd=folder)
    return folder


@pytest.fixture
def in_numpy(checkout_in_numpy):
    """Put the NumPy script and its baseline here, and return the baseline's bytes."""
    shutil.copytree(checkout_in_numpy, ".", dirs_exist_ok=True)
    return Path("baseline.h5").read_bytes()


@pytest.mark.xdist_group("verify")
class TestInPyTorch:
    def test_a_baseline_is_small_and_tells_nothing_of_the_machine(self, checkout):
        contents = read_contents(checkout / "baseline.h5")
        assert (checkout / "baseline.h5").stat().st_size < 40_000
        assert b'"command":["python","train.py","--data","\\u2026/train.bin"]' in contents
        private = [str(checkout), sys.prefix, "/srv", f'"{getpass.getuser()}"', f'"{socket.gethostname()}"']
        assert [text for text in private if text.encode() in contents] == []
        assert not re.search(rb"[^0-9][12][0-9]{9}\.[0-9]", contents)  # a time of day

    def test_another_checkout_writes_the_same_bytes(self, checkout):
        script(TRAINING)
        update(command=["train.py", "--data", "/mnt/train.bin"])
        assert Path("baseline.h5").read_bytes() == (checkout / "baseline.h5").read_bytes()

    def test_comments_moved_lines_and_a_moved_checkout_pass(self, moved):
        edited = TRAINING.replace("loss.backward()", "loss.backward()  # why")
        script(f"# A comment.\n\nimport os\n{edited}", "src/renamed.py")
        done = verify(command=["src/renamed.py"])
        assert done.returncode == 0, done.stdout + done.stderr
        assert done.stdout.startswith("loss ") and "Runs are identical" in done.stdout

    def test_a_layers_epsilon_is_found_at_todays_line(self, moved):
        script("# Two more\n# lines.\n" + TRAINING.replace("eps=1e-5", "eps=1e-3"))
        finding = first_finding(verify("--json", "--report", "report.html", "--bundle", "ticket.zip"))
        assert (finding["cause"], finding["step"], finding["module"]) == ("config", 0, "1")
        assert [frame["line"] for frame in finding["stack"]] == [16]
        assert [(frame["line"], frame["source"]) for frame in finding["origin"]] == [(9, "nn.LayerNorm(8, eps=1e-3),")]
        assert finding["evidence"][0] == "`eps` is 1e-3 at train.py:9, and was 1e-5 in the baseline."
        assert "LayerNorm(8, eps=1e-3)" in Path("report.html").read_text() and Path("ticket.zip").exists()

    def test_the_optimizers_epsilon_is_found_at_its_line(self, moved):
        script(TRAINING.replace("eps=1e-8", "eps=1e-6"))
        done = verify()
        assert done.returncode == 1
        assert "at step 0, in the optimizer's update" in done.stdout and "`eps` is 1e-6 at train.py:10" in done.stdout
        assert "bisect-repro check" not in done.stdout, "two runs of the edited script would agree"

    def test_other_hardware_is_named_and_passes_within_tolerance(self, moved):
        other = {"ATEN_CPU_CAPABILITY": "default"}
        exact = verify(env=other)
        if "CPU capability" not in exact.stdout:
            pytest.skip("this CPU has only the default instructions")
        assert exact.returncode == 1
        assert "recorded on other hardware" in exact.stdout and "--tolerant" in exact.stdout
        tolerant = verify("--tolerant", env=other)
        assert tolerant.returncode == 0, tolerant.stdout
        assert "recorded on other hardware" in tolerant.stdout

    def test_show_reads_a_baseline(self, moved):
        shown = json.loads(run("show", "baseline.h5", "--json").stdout)["capture"]
        assert (shown["path"], shown["steps"]) == ("baseline.h5", 20)
        assert_refused(run("show", "baseline.h5", "--step", "1", "--export", "x.npz"), "holds no tensor values")
        with pytest.raises(bisect_repro.BisectReproError, match="holds no tensor values"):
            bisect_repro.load("baseline.h5")


def test_compare_takes_a_baseline_on_either_side(in_numpy):
    script(IN_NUMPY.replace("0.5", "0.6"), "other.py")
    run("capture", "-o", "same.h5", "train.py")
    run("capture", "-o", "other.h5", "other.py")
    assert bisect_repro.compare("same.h5", "baseline.h5").verdict == "identical"
    done = run("compare", "baseline.h5", "other.h5")
    assert done.returncode == 1 and "Run A is baseline.h5 and run B is other.h5" in done.stdout
    assert_refused(run("compare", "baseline.h5", "baseline.h5"), "the same file")
    assert_refused(verify(baseline="same.h5"), "is not a baseline")
    assert_refused(verify("--update", baseline="same.h5"), "left alone")


@pytest.mark.parametrize("ending", ["raise SystemExit(3)", "import os; os._exit(0)"])
def test_a_failing_command_neither_passes_nor_replaces_the_baseline(in_numpy, ending):
    script(IN_NUMPY + ending)
    assert verify().returncode == 2
    assert_refused(verify("--update"), "baseline.h5 was not written")
    assert Path("baseline.h5").read_bytes() == in_numpy


def test_a_command_that_does_less_does_not_pass(in_numpy):
    script(IN_NUMPY.replace("range(3)", "range(2)"))
    done = verify()
    assert done.returncode == 2 and "end at different steps" in done.stdout
    script("pass")
    assert_refused(verify(), "nothing was recorded")
    script("raise SystemExit(1)")
    assert_refused(verify(), "the command failed")


def test_an_interrupted_update_writes_nothing(in_numpy):
    script(
        IN_NUMPY + "import time\ntry:\n    print(flush=True)\n    time.sleep(20)\nexcept KeyboardInterrupt:\n    pass"
    )
    with start("verify", "baseline.h5", "--update", "train.py") as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        assert "interrupted" in process.communicate()[1] and process.returncode == 2
    assert Path("baseline.h5").read_bytes() == in_numpy


def test_bad_input_is_refused_before_the_command_runs():
    script("open('ran', 'w')")
    assert_refused(verify(), "There is no baseline at baseline.h5. To record one, run `bisect-repro verify")
    assert_refused(run("verify", "--update", "--", "python", "train.py"), "Name the baseline first")
    assert_refused(verify("--update", "--json"), "compares nothing")
    assert_refused(verify("--update", "--level", "all"), "Unknown level")
    Path("baseline.h5").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n")
    for done in (verify(), run("show", "baseline.h5"), run("compare", "baseline.h5", "baseline.h5")):
        assert_refused(done, "git lfs pull")
    assert not Path("ran").exists()


def test_options_after_the_command_are_its_own_even_with_no_dashes():
    script(f"{IN_NUMPY}import sys; print(sys.argv[1:])")
    done = run("verify", "--level", "steps", "baseline.h5", "--update", "train.py", "--steps", "5", "--", "--json")
    assert (done.returncode, done.stdout) == (0, "['--steps', '5', '--', '--json']\n"), done.stderr


def test_every_process_is_in_the_one_file():
    script(IN_NUMPY, "first.py")
    script(IN_NUMPY, "second.py")
    python = sys.executable
    update(command=["sh", "-c", f"{python} first.py && {python} second.py"])
    assert sorted(os.listdir()) == ["baseline.h5", "first.py", "second.py"]
    assert verify(command=["first.py"]).returncode == 2
    script(IN_NUMPY.replace("0.5", "0.6"), "second.py")
    finding = first_finding(verify("--json", command=["sh", "-c", f"{python} first.py && {python} second.py"]))
    assert finding["stack"][0]["file"] == "second.py"


def test_every_rank_is_in_the_one_file():
    script(IN_NUMPY.replace("0.5", "float(__import__('sys').argv[1])"))

    def ranks(second):
        launch = f"WORLD_SIZE=2 {sys.executable} train.py"
        return ["sh", "-c", f"RANK=0 {launch} 0.5 && RANK=1 {launch} {second}"]

    update(command=ranks(0.5))
    assert verify(command=ranks(0.5)).returncode == 0
    assert first_finding(verify("--json", command=ranks(0.6)))["rank"] == 1


def recipe(language, containing):
    page = (ROOT / "docs/verify.md").read_text(encoding="utf-8")
    blocks = re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (block,) = [block for block in blocks if containing in block]
    return block


def shell(commands, **variables):
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["bash", "-e", "-c", commands]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | path | variables)


def test_the_git_bisect_recipe_finds_the_commit_and_skips_a_broken_one(tmp_path):
    os.mkdir("project")
    os.chdir("project")
    commit = "git add -A && git -c user.name=a -c user.email=a@example.invalid commit -q --no-gpg-sign -m"
    faulty = IN_NUMPY.replace("0.5", "0.6")
    history = [IN_NUMPY, f"# 1\n{IN_NUMPY}", "broken(", f"# 3\n{IN_NUMPY}", f"# 4\n{faulty}", f"# 5\n{faulty}"]
    shell("git init -q")
    for number, source in enumerate(history):
        script(source)
        assert shell(f"{commit} 'number {number}' && git tag v{number}.0").returncode == 0
    shell("git tag -f v1.0 v0.0")

    done = shell(recipe("sh", "git bisect run"), TMPDIR=str(tmp_path))

    assert done.returncode == 0, done.stdout + done.stderr
    assert "the command failed" in done.stderr
    assert re.search(r"is the first '?bad'? commit\n(.*\n){4} +number 4", done.stdout), done.stdout


def test_the_steps_of_the_github_recipe(in_numpy):
    import yaml

    steps = yaml.safe_load(recipe("yaml", "runs-on"))["jobs"]["verify"]["steps"]
    ours = [step["run"] for step in steps if "name" in step and "run" in step]
    (uploaded,) = [step["with"]["path"] for step in steps if "upload-artifact" in step.get("uses", "")]
    verifying, summarising = ours
    assert shell(verifying).returncode == 0
    script(IN_NUMPY.replace("0.5", "0.6"))
    assert shell(verifying).returncode == 1
    shell(summarising, GITHUB_STEP_SUMMARY="summary.md")
    assert "Runs diverge at step 0" in Path("summary.md").read_text() and Path(uploaded).exists()


def test_a_baseline_with_measured_rounding_is_stricter_than_the_fixed_limit():
    scaled = (
        "model[0].register_forward_hook(lambda _, __, out: out * torch.tensor(1 + float(sys.argv[1])))\noptimizer ="
    )
    script("import sys\n" + TRAINING.replace("optimizer =", scaled).replace("range(20)", "range(2)"))
    update("--tolerant", "--level", "layers", command=("train.py", "0"))
    assert verify("--tolerant", command=("train.py", "2e-7")).returncode == 0
    failed = verify("--tolerant", "--json", command=("train.py", "5e-5"))
    beyond = json.loads(failed.stdout)["tolerance"]["first_too_large"]
    assert (failed.returncode, beyond["module"], beyond["step"]) == (1, "0", 0)
    assert beyond["error"] < 1e-4
