"""A bundle gives the finding again, anywhere, and holds no data unless asked."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from report_support import checked, compared_again, essence, extra_draw, program, unpack, write_pair
from support import fit
from torch import nn

import bisect_repro
from bisect_repro.trace.arrays import digest_array, row_digests
from bisect_repro.trace.reader import Reader


def test_a_generator_history_reaches_back_past_the_steps_kept_whole(contrast):
    def train(faulty):
        noise = np.random.default_rng(0)

        def prepare(step, inputs):
            if faulty and step == 3:
                noise.random()
            return inputs + torch.from_numpy(noise.random(8, np.float32)) if step == 25 else inputs

        fit(30, prepare=prepare)

    report = contrast(train)
    again = compared_again(report)

    assert (again.findings[0].step, again.findings[0].origin[0].source) == (25, "noise.random()")
    assert again.to_dict()["runs"][0]["events"] < report.to_dict()["runs"][0]["events"] / 5


def test_inherited_weights_are_still_recognised(record):
    torch.manual_seed(0)
    model = nn.Linear(8, 2)

    report = bisect_repro.compare(*(record(lambda: fit(12, build=lambda: model)) for _ in "ab"))

    assert compared_again(report).findings[0].cause == "state-reuse"


@pytest.mark.parametrize("level", ["layers", "steps"])
def test_coarse_captures(level, contrast):
    assert compared_again(contrast(extra_draw, level=level)).findings[0].step == 2


def test_agreeing_runs_still_agree(contrast):
    assert compared_again(contrast(lambda _: fit(8))).verdict == "identical"


@pytest.mark.parametrize(("factor", "verdict"), [(1.5, "diverged"), (1 + 2e-7, "equivalent")])
def test_a_tolerant_comparison_keeps_its_errors_without_the_values(factor, verdict, contrast):
    def train(faulty):
        fit(8, prepare=lambda step, inputs: inputs * (factor if faulty and step == 4 else 1.0))

    report = contrast(train, compare={"rtol": 1e-3})
    again = compared_again(report, rtol=1e-3)

    assert again.verdict == verdict
    assert "compare a.h5 b.h5 --tolerant --rtol=0.001" in Path("ticket/README.txt").read_text()
    place = "first_too_large" if verdict == "diverged" else "largest"
    errors = [each.to_dict()["tolerance"][place]["error"] for each in (report, again)]
    assert errors[1] == pytest.approx(errors[0])


def test_a_step_too_large_to_keep_whole():
    report = bisect_repro.compare(*write_pair(steps=1, layers=100, ops=999))

    assert compared_again(report).to_dict()["runs"][0]["events"] < 10_000


def test_no_framework_is_needed_to_compare_again(contrast):
    report = contrast(extra_draw)
    unpack(report)
    without = "import sys; sys.modules.update(dict.fromkeys(['torch', 'jax', 'tensorflow']))"
    command = [sys.executable, "-c", f"{without}; from bisect_repro.cli.main import main; main()"]

    done = subprocess.run([*command, "compare", "a.h5", "b.h5", "--json"], cwd="ticket", capture_output=True, text=True)

    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["findings"][0]["stack"] == report.to_dict()["findings"][0]["stack"]
    assert sorted(path.name for path in Path("ticket").iterdir()) == [
        *("README.txt", "a.h5", "b.h5", "report.html", "report.json", "report.md", "report.txt")
    ]


def test_data_cannot_be_read_or_guessed_from_a_default_bundle(contrast):
    rows = np.random.default_rng(0).random((6, 4), np.float32)
    labels, single, number = np.array([2, 0, 1, 1, 0, 2]), np.array([0.8125], np.float32), 731.4159

    def train(faulty):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Identity(), nn.Linear(4, 3))
        torch.from_numpy(single).item()
        torch.zeros(2).fill_(number)
        inputs = torch.from_numpy(rows[::-1].copy() if faulty else rows)
        nn.functional.cross_entropy(model(inputs), torch.from_numpy(labels)).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    traces = {
        "values": rows[0].tobytes(),
        "a sketch": np.float64(abs(rows[0, 0])).tobytes()[:7],
        "labels": labels.tobytes(),
        "row digests": row_digests(rows).tobytes()[:8],
        "a small tensor's digest": digest_array(single).to_bytes(8, "little"),
        "an item": np.float64(single[0]).tobytes(),
        "an argument": np.float64(number).tobytes(),
    }

    def found():
        data = b"".join(path.read_bytes() for path in Path("ticket").iterdir())
        return {name for name, trace in traces.items() if trace in data}

    report = contrast(train)

    assert "another order" in compared_again(report).findings[0].summary
    assert found() == set()
    assert "may hold training data" in unpack(report, include_values=True)
    assert found() == traces.keys() - {"a sketch", "row digests"}  # both are computed from the values
    with bisect_repro.load("ticket/a.h5") as trace:
        np.testing.assert_array_equal(trace.activation(0, "0"), rows)


def test_values_stay_within_the_size_limit(contrast):
    def train(faulty):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12)))
        model(torch.randn(4096, 64) + float(faulty)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    report = contrast(train)
    unpack(report, include_values=True)

    assert 5_000_000 < Path("ticket.zip").stat().st_size < 25_000_000 < Path("run0.h5").stat().st_size
    again = bisect_repro.compare("ticket/a.h5", "ticket/b.h5")
    assert (essence(again), again.findings[0].difference) == (essence(report), report.findings[0].difference)


def test_masked_captures_refuse_any_partner_but_their_own(contrast, capsys):
    report = contrast(extra_draw)
    unpack(report)

    done = program(capsys, "compare", "ticket/a.h5", "run0.h5")

    assert done.status == 2 and "--include-values" in done.err
    with Reader("ticket/a.h5") as run:
        assert "trimmed for a bundle" in run.notes("blind spot")[-1]


def test_the_bundle_says_when_its_captures_cannot_give_the_finding(monkeypatch):
    monkeypatch.setattr("bisect_repro.reports.bundle.masking._MAX_MEASURED", 0)

    said = unpack(bisect_repro.compare(*write_pair(), tolerant=True))

    assert "does not give the same verdict" in said
    assert "does not give the same verdict" in Path("ticket/README.txt").read_text()


@pytest.mark.parametrize(
    ("values", "size", "says"),
    [(False, 10, "--include-values adds them"), (True, 10, "with its inputs"), (True, 25_000_000, "do not fit")],
)
def test_a_reproducer_always_goes_in_and_its_inputs_on_request(values, size, says):
    Path("repro.py").write_text("# from /home/ferdinand/train.py\n")
    Path("inputs.npz").write_bytes(bytes(size))
    report = checked(*write_pair(), reproducers=[{"script": "repro.py", "inputs": "inputs.npz"}])

    assert says in unpack(report, include_values=values)
    assert Path("ticket/reproducer-1/repro.py").read_text() == "# from ~/train.py\n"
    assert Path("ticket/reproducer-1/inputs.npz").exists() == (says == "with its inputs")


def test_the_command_says_what_went_in(capsys):
    plain, asked = (
        program(capsys, "compare", *pair, "--bundle", "t.zip", "--report", "r.html", *flag)
        for pair in [write_pair()]
        for flag in ([], ["--include-values"])
    )

    assert plain.status == 1 and "trimmed to steps 0 to 1" in plain.err and "No tensor values" in plain.err
    assert "r.html, with the values" in asked.err and "may hold training data" in asked.err


def test_a_capture_that_has_gone_leaves_no_bundle():
    report = bisect_repro.compare(*write_pair())
    Path("b.h5").unlink()

    with pytest.raises(bisect_repro.BisectReproError, match="no longer exists"):
        report.save_bundle("ticket.zip")
    assert not Path("ticket.zip").exists()
