"""What `check` concludes from a given series of runs. Each run is a function, recorded in this process."""

import itertools
import random
from pathlib import Path

import pytest
import torch
from check_support import remedies_undone, verdicts

import bisect_repro
from bisect_repro.experiments.bench import Bench
from bisect_repro.experiments.check import Investigation
from bisect_repro.launch.ended import Captured
from bisect_repro.reports.report import Report

pytestmark = pytest.mark.quick


@pytest.fixture
def investigate(monkeypatch):
    """Run `check` on a function that gives the batches of one run, one for each step.

    The function gets the run's number, from 0, and its level. Pasted code is the only remedy that takes effect.
    The runs that are to record statements repeat the first two.
    """

    def investigate(batches, *, runs=2):
        numbers, first_two = itertools.count(), itertools.cycle([0, 1])

        def record_in_this_process(plan, *_):
            with remedies_undone(), bisect_repro.capture(plan.output, level=plan.options.level) as run:
                for snippet in plan.snippets:
                    exec(snippet.code, {})
                for batch in batches(next(first_two if plan.options.lines else numbers), plan.options.level):
                    run.data("x", [float(batch)])
                    run.step()
            return Captured(0, [Path(plan.output)], "")

        monkeypatch.setattr("bisect_repro.experiments.bench.capture_command", record_in_this_process)
        monkeypatch.setattr("bisect_repro.experiments.bench.usable_memory", lambda: 0)  # so no run is given garbage
        bench = Bench(Path.cwd(), print, seconds=600, most_runs=50)
        report = Report(Investigation(bench, ["train"], against=None, runs=runs, max_steps=None).run())
        return report.exit_code, report.to_dict()

    return investigate


def test_runs_that_all_agree_are_confirmed_once_with_no_op_recorded(investigate):
    levels = []

    def batches(number, level):
        levels.append(level)
        return [1, 2]

    status, report = investigate(batches, runs=3)
    assert (status, report["check"]["notes"], levels) == (0, [], ["ops", "ops", "ops", "steps"])


def test_a_seed_that_helps_is_proven(investigate):
    status, report = investigate(lambda number, level: [random.random()])
    assert (status, verdicts(report), report["check"]["verified"]) == (1, [("rng", "proven")], True)
    assert report["check"]["paste"] == ["import random", "random.seed(0)"]


def test_runs_that_agree_in_pairs_by_luck_are_not_passed(investigate):
    values = [0, 0, 1, 1, 1]
    status, report = investigate(lambda number, level: [values[number]])
    assert (status, report["check"]["verified"]) == (1, False)
    assert "--runs" in report["check"]["notes"][0]


def test_a_guess_that_helps_by_luck_is_not_proven(investigate):
    values = [0, 1] + [0] * 4 + [0, 1] * 12

    def batches(number, level):
        random.random()
        return [values[number]]

    report = investigate(batches)[1]
    assert "proven" not in dict(verdicts(report)).values()
    assert "some runs agreed and others did not" in " ".join(report["findings"][0]["evidence"])


def test_a_proof_is_withdrawn_when_the_difference_comes_back(investigate):
    values = [0, 0, 0, 0, 1, 0]
    report = investigate(lambda number, level: [random.random() + values[number]])[1]
    assert (verdicts(report)[0], report["check"]["verified"]) == (("rng", "possible"), False)


def test_a_last_run_that_ends_sooner_is_not_passed(investigate):
    steps = [3, 3, 2]
    status, report = investigate(lambda number, level: [1] * steps[number])
    assert (status, report["verdict"]) == (2, "incomplete")


def test_the_report_says_when_recording_disturbs_the_run(investigate):
    status, report = investigate(lambda number, level: [level == "ops"])
    assert (status, ["Recording disturbed the run" in note for note in report["check"]["notes"]]) == (0, [True])


def test_a_race_that_no_table_lists_yields_to_a_general_remedy(investigate):
    calls = itertools.count(1)

    @torch.library.custom_op("check_logic::total", mutates_args=())
    def total(x: torch.Tensor) -> torch.Tensor:
        return x * (1 if torch.are_deterministic_algorithms_enabled() else 1 + next(calls) * 1e-6)

    def train(number, level):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        for _ in range(2):
            model(total(torch.ones(4)))
        return []

    report = investigate(train)[1]
    assert "(unexplained)" in report["check"]["experiments"][0]["result"]
    assert verdicts(report) == [("atomic-reduction", "proven")]
    assert report["findings"][0]["fix"] == ["torch.use_deterministic_algorithms(True)"]
