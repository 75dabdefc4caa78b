"""Runs that do not line up event for event."""

import copy
import time

import numpy as np
import pytest
import torch
from support import batch, evidence, fit, mlp, only_finding, sources, update
from torch import nn

import bisect_repro
from bisect_repro.comparison.alignment import Tier, Trust, align
from bisect_repro.errors import NotComparableError


def validate(model):
    model.eval()
    with torch.no_grad():
        for step in range(3):
            model(batch(100 + step)[0]).argmax(1).float().mean().item()
    model.train()


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, inputs):
        return self.module(inputs)


EXTRA_WORK = {
    "validation": lambda step, model: validate(model),
    "logging": lambda step, model: [parameter.norm().item() for parameter in model.parameters()],
    "a copy": lambda step, model: step == 1 and validate(copy.deepcopy(model)),
    "a checkpoint": lambda step, model: torch.save(model.state_dict(), "checkpoint.pt"),
    "a private draw": lambda step, model: torch.rand(3, generator=torch.Generator()),
    "a clock": lambda step, model: torch.tensor(time.perf_counter()) * 2,
}


@pytest.mark.parametrize("level", ["ops", "layers"])
@pytest.mark.parametrize("work", EXTRA_WORK)
class TestExtraWork:
    def test_changes_nothing(self, contrast, work, level):
        report = contrast(lambda faulty: fit(before=EXTRA_WORK[work] if faulty else None), level=level)
        assert report.verdict == "equivalent" or (level, report.verdict) == ("layers", "identical"), str(report)

    def test_does_not_hide_a_real_difference(self, contrast, work, level):
        def train(faulty):
            shift = lambda step, inputs: inputs + torch.tensor(float(faulty and step == 3))  # noqa: E731
            fit(before=EXTRA_WORK[work] if faulty else None, prepare=shift)

        only_finding(contrast(train, level=level), "data", 3)


def test_draws_inside_fork_rng_change_nothing(contrast):
    def sample(step, model):
        with torch.random.fork_rng():
            model(torch.randn(2, 8))

    assert contrast(lambda faulty: fit(before=sample if faulty else None)).verdict == "equivalent"


def test_running_totals_reset_at_other_moments_change_nothing(contrast):
    def train(faulty):
        torch.manual_seed(0)
        model, total = mlp(), torch.zeros(())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(6):
            total += update(model, optimizer, *batch(step)).detach()
            if step % (2 + faulty) == 0:
                total.zero_()

    assert contrast(train).verdict == "equivalent"


def test_unseeded_weights_that_a_checkpoint_overwrites_change_nothing(contrast):
    weights = mlp().state_dict()

    def build():
        torch.seed()
        model = mlp(0)
        model.load_state_dict(weights)
        return model

    assert contrast(lambda _: fit(build=build)).verdict == "equivalent"


def test_unseeded_sampling_from_the_model_counts(contrast):
    def train(_):
        model = fit().eval()
        torch.seed()
        torch.multinomial(model(batch(9, rows=200)[0]).softmax(1), 1)

    assert only_finding(contrast(train), "rng", 4).op == "aten.multinomial"


def test_with_no_model_every_difference_counts(contrast):
    only_finding(contrast(lambda _: torch.tensor(time.perf_counter(), dtype=torch.float64) * 2), "data", 0)


class Scaled(nn.Linear):
    form = "fused"

    def forward(self, inputs):
        if self.form == "fused":
            return super().forward(inputs * 2)
        if self.form == "decomposed":
            return super().forward(inputs + inputs)
        return super().forward(inputs / 3 * 6)


@pytest.mark.parametrize(("form", "verdict"), [("decomposed", "equivalent"), ("rounded", "diverged")])
def test_other_ops_matter_only_if_the_result_differs(contrast, monkeypatch, form, verdict):
    def train(faulty):
        monkeypatch.setattr(Scaled, "form", form if faulty else "fused")
        fit(build=lambda: nn.Sequential(nn.Linear(8, 8), Scaled(8, 2)))

    report = contrast(train)
    assert report.verdict == verdict
    assert [(finding.cause, finding.module) for finding in report.findings] == [("control-flow", "1")] * (
        form == "rounded"
    )


def test_wrapper_prefix(contrast):
    assert contrast(lambda faulty: fit(build=lambda: Wrapper(mlp()) if faulty else mlp())).verdict == "equivalent"
    report = contrast(lambda faulty: fit(build=lambda: Wrapper(mlp(0.5)) if faulty else mlp()))
    assert only_finding(report, "config", 0).module == "2"


def test_a_shorter_run_is_incomplete_and_its_evaluation_is_not_mistaken_for_training(contrast):
    report = contrast(lambda faulty: validate(fit(3 if faulty else 5)))
    assert (report.verdict, report.exit_code) == ("incomplete", 2)
    assert "5 in run A and 3 in run B" in str(report)


@pytest.mark.parametrize("level", ["layers", "steps"])
def test_different_levels(record, level):
    def train(faulty):
        fit(before=lambda step, _: faulty and step == 2 and torch.rand(1).item())

    full = record(train, False)
    assert bisect_repro.compare(full, record(train, False, level=level)).verdict == "equivalent"
    only_finding(bisect_repro.compare(full, record(train, True, level=level)), "rng", 2)


def test_a_window_against_a_whole_run(record):
    assert bisect_repro.compare(record(fit), record(fit, steps="1:3")).verdict == "equivalent"
    with pytest.raises(NotComparableError, match="share no step"):
        bisect_repro.compare(record(fit, steps=0), record(fit, steps=2))


def test_a_difference_from_before_the_window_is_not_given_a_cause(contrast):
    report = contrast(lambda faulty: fit(prepare=lambda step, inputs: inputs + (faulty and step == 0)), steps="2:")
    assert "before the recorded steps" in only_finding(report, "unexplained", 2).summary


def test_unrelated_programs(record):
    def other():
        nn.Conv1d(2, 2, 1)(torch.ones(1, 2, 3))

    with pytest.raises(NotComparableError, match="unrelated"):
        bisect_repro.compare(record(fit), record(other))


def test_two_empty_captures_never_agree(record):
    with pytest.raises(NotComparableError, match="no events"):
        bisect_repro.compare(record(lambda: None), record(lambda: None))


PARTS = {
    "generator": "PyTorch's CPU generator",
    "position": "data position",
    "optimizer": "optimizer's state",
    "schedule": "schedule",
    "scaler": "scaler",
}


def resumable(checkpoint, lost=()):
    torch.manual_seed(0)
    model, first, position = mlp(), 0, 0
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    if checkpoint:
        first, position = 3, 0 if "position" in lost else 3
        for name in parts.keys() - lost:
            parts[name].load_state_dict(copy.deepcopy(checkpoint[name]))
        if "optimizer" in lost:
            optimizer.param_groups[0]["lr"] = checkpoint["optimizer"]["param_groups"][0]["lr"]
        if "generator" not in lost:
            torch.set_rng_state(checkpoint["generator"])
    for step in range(first, 8):
        inputs, labels = batch(position)
        position += 1
        optimizer.zero_grad()
        scaler.scale(nn.functional.cross_entropy(model(inputs), labels)).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        if step == 2:
            checkpoint |= {name: copy.deepcopy(part.state_dict()) for name, part in parts.items()}
            checkpoint["generator"] = torch.get_rng_state()


@pytest.mark.parametrize("level", ["ops", "layers"])
class TestResume:
    @pytest.fixture
    def runs(self, record, level):
        checkpoint = {}
        whole = record(resumable, checkpoint, level=level)
        return lambda *lost: (whole, record(resumable, checkpoint, lost, level=level))

    def test_a_full_resume_is_equivalent_either_way_round(self, runs):
        paths = runs()
        for order, offset in ((paths, 3), (paths[::-1], -3)):
            report = bisect_repro.compare(*order)
            assert (report.verdict, report.to_dict()["compared"]["step_offset"]) == ("equivalent", offset)

    @pytest.mark.parametrize("lost", PARTS)
    def test_names_what_was_not_restored(self, runs, lost):
        finding = only_finding(bisect_repro.compare(*runs(lost)), "config", 4 if lost == "schedule" else 3)
        assert finding.summary.startswith("the checkpoint did not restore")
        assert PARTS[lost] in finding.summary

    def test_the_offset_can_be_given(self, runs):
        assert bisect_repro.compare(*runs(), step_offset=3).verdict == "equivalent"
        assert bisect_repro.compare(*runs(), step_offset=2).verdict == "diverged"


def test_a_resume_that_lost_two_things_names_both(record):
    checkpoint = {}
    report = bisect_repro.compare(
        record(resumable, checkpoint), record(resumable, checkpoint, ("generator", "optimizer"))
    )
    assert [
        PARTS[lost] in evidence(finding)
        for lost, finding in zip(("generator", "optimizer"), report.findings, strict=True)
    ] == [True, True]


def test_extra_iteration_of_one_line_is_set_apart_by_content(contrast):
    def train(faulty):
        model = fit(1).eval()
        for seed in [1, 2, 9, 3] if faulty else [1, 2, 3]:
            model(batch(seed)[0])

    assert contrast(train).verdict == "equivalent"


def test_micro_batches_in_another_order_are_data(contrast):
    def train(faulty):
        torch.manual_seed(0)
        model, ready = mlp(0), [batch(seed)[0] for seed in range(3)]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for inputs in ready[::-1] if faulty else ready:
            model(inputs).sum().backward()
        optimizer.step()

    assert "model(inputs)" in sources(only_finding(contrast(train), "data", 0))


def test_align_keeps_order_and_falls_back_to_looser_keys():
    strict = Tier([1, 2, 3, 4], [1, 9, 8, 3, 4], Trust.BALANCED)
    loose = Tier([0, 5, 0, 0], [0, 6, 5, 0, 0], Trust.ANY)
    assert align([strict]) == [(0, 0), (2, 3), (3, 4)]
    assert align([strict, loose]) == [(0, 0), (1, 2), (2, 3), (3, 4)]
    assert len(align([Tier([1, 2], [2, 1], Trust.UNIQUE)])) == 1


@pytest.mark.parametrize("usual", [["tokens"], ["tokens", "seen"]])
@pytest.mark.parametrize("faulty_run", [False, True])
def test_a_batch_is_not_taken_for_a_counter_that_enters_on_the_same_line(contrast, usual, faulty_run):
    def train(run):
        torch.manual_seed(0)
        model, is_faulty = nn.Embedding(99, 2), run == faulty_run
        arrays = {"tokens": np.arange(64).reshape(4, 16), "seen": np.array(1, "float32")}
        arrays["tokens"][2] += is_faulty
        names = ["seen", "tokens"] if is_faulty else usual
        given = {name: torch.from_numpy(arrays[name]).clone() for name in names}
        model(given["tokens"])

    finding = only_finding(contrast(train), "data")

    assert "changed values in 1 of 4 rows (2)" in evidence(finding)
    assert "float32[]" not in evidence(finding)
