"""A failing `verify` leads with the edit that its evidence points to, and with no other."""

import json
import linecache
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import FIXTURES, run, script

import bisect_repro
from bisect_repro.baselines import storage
from bisect_repro.baselines.edits import literals
from bisect_repro.baselines.edits.edit import Edit
from bisect_repro.baselines.edits.in_command import command_edits
from bisect_repro.baselines.edits.reach import Reaches
from bisect_repro.baselines.sources import read_source
from bisect_repro.baselines.verifier import Choices, Verifier
from bisect_repro.trace.baseline_file import read_contents
from bisect_repro.trace.events import Frame

BASELINE = Path("baseline.h5")
PROGRAM = """\
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Args:
    seed: int = 1
    gamma: float = 0.99
    gae_lambda: float = 0.95
    spread: float = 4.0
    log_every: int = 10


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(4, 4)
        self.norm = nn.LayerNorm(4)
        self.squash = nn.GELU("none")

    def forward(self, rows):
        return self.squash(self.norm(self.critic(rows))).tanh()


args = Args()
torch.manual_seed(args.seed)
agent = Agent()
optimizer = torch.optim.Adam(agent.parameters(), lr=0.01, betas=(0.9, 0.999))
deviation = args.spread**0.5
for step in range(2):
    values = agent(torch.randn(8, 4) * deviation)
    loss = (args.gamma * args.gae_lambda * values).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
LAMBDA = ("gae_lambda: float = 0.95", "gae_lambda: float = 0.97")
RENAME = ("self.critic", "self.value_net")
LOGGING = ("log_every: int = 10", "log_every: int = 20")
MOVE = ("from dataclasses", "# A comment.\nfrom dataclasses")


def edit(*replacements, text=PROGRAM):
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    script(text)


def execute():
    linecache.clearcache()
    runpy.run_path("train.py")


def update():
    with bisect_repro.verify(BASELINE, update=True):
        execute()


def failure():
    verifier = Verifier(BASELINE.absolute(), Choices(), update=False, how_to_update="")
    with bisect_repro.capture("run.h5", budget=0, force=True):
        execute()
    report = verifier.compare(Path("run.h5"), Path.cwd(), None)
    assert report.exit_code == 1
    return report


def finding_after(*replacements):
    edit(*replacements)
    return failure().findings[0]


def git(*arguments):
    command = ["git", "-c", "user.name=Someone", "-c", "user.email=someone@example.com", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(subject):
    git("add", "train.py")
    git("commit", "-m", subject)
    return git("log", "-1", "--format=%h")


@pytest.fixture
def recorded():
    edit()
    update()


@pytest.fixture
def in_git(recorded):
    git("init")
    commit("Add the program")


def test_every_format_leads_with_the_value_among_other_edits(recorded):
    edit(LAMBDA, RENAME, LOGGING, MOVE)
    report = failure()

    says = "`gae_lambda` is 0.97 at train.py:12, and was 0.95 in the baseline"
    finding = report.to_dict()["findings"][0]
    assert (finding["summary"], finding["evidence"][0], finding["confidence"]) == (says, f"{says}.", "likely")
    assert finding["edit"] == {
        "name": "gae_lambda",
        "old": "0.95",
        "new": "0.97",
        "file": "train.py",
        "line": 12,
        "commit": None,
    }
    assert "Edited since the baseline: `log_every` is 20 at train.py:14, and was 10." in finding["evidence"]
    for name in ("report.txt", "report.md", "report.html"):
        report.save(name)
        text = Path(name).read_text()
        assert text.index(says) < text.index("gae_lambda: float = 0.97") < text.index("loss = (args.gamma")
        assert "need not agree" not in text


@pytest.mark.parametrize(
    ("replacement", "says"),
    [
        (("0.9, 0.999", "0.9, 0.95"), "`betas` is (0.9, 0.95) at train.py:30, and was (0.9, 0.999) in the baseline"),
        (("LayerNorm(4)", "LayerNorm(4, eps=1e-3)"), "`eps` is 1e-3 at train.py:20, and was 1e-05 in the baseline"),
        (("seed: int = 1", "seed: int = 2"), "`seed` is 2 at train.py:9, and was 1 in the baseline"),
        (("randn(8, 4)", "randn(6, 4)"), "A value is 6 at train.py:33, and was 8 in the baseline"),
        ((".square()", ".abs()"), "values).abs().mean()`, and was `loss = (args.gamma * args.gae_lambda * values).sq"),
    ],
    ids=["tuple", "new keyword", "seed", "no name", "whole line"],
)
def test_other_sorts_of_edit_beside_a_bystander(recorded, replacement, says):
    assert says in finding_after(replacement, LOGGING).summary


def test_a_tie_through_names_alone_is_only_possible(recorded):
    finding = finding_after(("spread: float = 4.0", "spread: float = 5.0"))
    assert (finding.edit["name"], finding.confidence) == ("spread", "possible")


def test_the_edit_that_shows_first_leads(recorded):
    assert finding_after(("lr=0.01", "lr=0.02"), LAMBDA).edit["name"] == "gae_lambda"


@pytest.mark.parametrize("bystander", [LOGGING, RENAME])
def test_an_edit_that_is_merely_present_is_listed_and_not_blamed(monkeypatch, bystander):
    text = "import os\n" + PROGRAM.replace("lr=0.01", "lr=float(os.environ['RATE'])")
    monkeypatch.setenv("RATE", "0.01")
    edit(text=text)
    update()
    monkeypatch.setenv("RATE", "0.02")
    edit(bystander, text=text)

    finding = failure().findings[0]

    assert (finding.edit, finding.summary) == (None, "the runs differ in the learning rate (lr)")
    assert finding.evidence[-1].startswith("Edited since the baseline: ")


def test_a_value_in_an_imported_file_that_runs_no_op(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    script("RATE = 0.01\n", "my_settings.py")
    edit(("lr=0.01", "lr=my_settings.RATE"), ("import torch\n", "import my_settings\nimport torch\n"))
    update()
    del sys.modules["my_settings"]
    script("RATE = 0.003\n", "my_settings.py")

    assert failure().findings[0].summary == "`RATE` is 0.003 at my_settings.py:1, and was 0.01 in the baseline"
    del sys.modules["my_settings"]


def test_a_threshold_that_only_changes_a_recorded_score():
    scoring = "import bisect_repro\nimport numpy as np\nlimit = 0.5\nscore = (np.linspace(0, 1, 9) > limit).mean()\n"
    text = scoring + 'with bisect_repro.capture() as run:\n    run.record("score", score)\n'
    edit(text=text)
    run("verify", BASELINE, "--update", "train.py")
    edit(("0.5", "0.9"), text=text)

    finding = json.loads(run("verify", BASELINE, "--json", "train.py").stdout)["findings"][0]
    assert finding["summary"] == "`limit` is 0.9 at train.py:3, and was 0.5 in the baseline"


def test_an_edit_leads_into_what_is_printed():
    source = read_source(script('limit = 0.5\nscore = 1 > limit\nprint(f"{score}")\nprint("done")\n'), str)
    reaches, limit = Reaches({"train.py": source}), Edit(Frame("train.py", 1, ""), "0.4", "0.5", "limit")
    assert [reaches.leads_to(limit, (Frame("train.py", line, ""),)) for line in (3, 4)] == [True, False]


class TestWithGit:
    def test_the_commit_is_the_one_that_changed_the_value(self, in_git):
        assert "That edit is not committed." in finding_after(LAMBDA).evidence
        tuned = commit("Tune lambda")
        edit(LAMBDA, ("= 0.97", "= 0.97  # as in the paper"))
        commit("Say why")

        finding = failure().findings[0]

        assert finding.edit["commit"] == tuned
        assert finding.evidence[1] == f'That line is from commit {tuned}, "Tune lambda".'

    def test_a_shallow_clone_blames_no_commit(self, in_git, monkeypatch):
        edit(LAMBDA)
        commit("Tune lambda")
        git("clone", "--depth=1", Path.cwd().as_uri(), "clone")
        shutil.copy(BASELINE, "clone")
        monkeypatch.chdir("clone")

        finding = failure().findings[0]

        assert (finding.edit["old"], finding.edit["commit"]) == ("0.95", None)
        assert "commit" not in " ".join(finding.evidence)

    def test_git_has_the_text_that_a_baseline_lacks(self, in_git):
        finding = finding_after(('"none"', '"tanh"'))
        assert finding.summary == 'A value is "tanh" at train.py:21, and was "none" in the baseline'


def test_a_baseline_of_the_last_release_leads_with_the_recorded_value():
    program = FIXTURES / "captures/baseline1.py"
    script(program.read_text().replace("rate = 0.5", "rate = 0.25"))
    done = run("verify", "--json", program.with_suffix(".h5"), "train.py")
    assert (
        json.loads(done.stdout)["findings"][0]["summary"] == "`rate` is 0.25 at train.py:7, and was 0.5 in the baseline"
    )


def test_an_argument_of_the_command():
    program = (FIXTURES / "captures/baseline1.py").read_text()
    script("import sys\n" + program.replace("rate = 0.5", "rate = float(sys.argv[2])"))
    run("verify", BASELINE, "--update", "--", "train.py", "--rate", "0.5", "--name", "one")
    done = run("verify", BASELINE, "--json", "--", "train.py", "--rate", "0.25", "--name", "two")

    finding = json.loads(done.stdout)["findings"][0]
    assert finding["summary"] == "`--rate` is 0.25 on the command line, and was 0.5 in the baseline"
    assert finding["evidence"][-1] == "Edited since the baseline: `--name` is two on the command line, and was one."


def test_commands_are_compared_by_their_options():
    old = ["python", "a.py", "--lr", "0.1", "--shift", "-1", "model.depth=2", "--fast"]
    new = ["python", "b.py", "--shift", "-2", "--lr=0.1", "model.depth=3"]
    found = {each.name: (each.old, each.new) for each in command_edits(old, new)}
    assert found == {"--shift": ("-1", "-2"), "model.depth": ("2", "3"), "--fast": ("given", "")}


@pytest.mark.parametrize(
    ("lines", "name"),
    [
        (["rate: float | None = -0.5"], "rate"),
        (['{"decay": 0.5,'], "decay"),
        (['config["decay"] = 0.5'], "decay"),
        (["parser.add_argument(", '"--clip-coef",', "default=0.5,"], "--clip-coef"),
        (["rate: float = field(default=0.5)"], "rate"),
        (["loss = 0.5 * error"], ""),
        (["if rate == 0.5:"], ""),
    ],
)
def test_what_a_line_calls_its_value(lines, name):
    *before, code = lines
    assert literals.named(code, literals.literals_in(code)[-1], before).name == name


def test_a_baseline_keeps_no_text_or_long_number_of_a_line():
    script(PROGRAM + 'account, host, port = 4111222233334444, "10.20.30.40", 8125\npassword = 918273\n')
    update()
    assert storage.load(BASELINE).line_values["train.py"][38] == ["8125"]
    assert not [text for text in (b"41112222", b"10.20", b"918273") if text in read_contents(BASELINE)]


def test_a_report_says_what_made_it(recorded):
    edit(LAMBDA)
    failure().save_bundle("ticket.zip")
    with zipfile.ZipFile("ticket.zip") as bundle:
        for name in ("README.txt", "report.md", "report.html"):
            assert "a tool that records two runs of a program" in bundle.read(name).decode()
