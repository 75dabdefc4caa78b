"""Kinds of fault that the fixtures do not show, and look-alikes that must not be confused."""

import random
import time

import numpy as np
import pytest
import torch
from support import batch, evidence, fit, mlp, only_finding, sources, update
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bisect_repro

LEVELS = ["ops", "layers", "steps"]


def noisy(draw):
    return lambda step, inputs: inputs + torch.tensor(draw(), dtype=torch.float32) if step >= 2 else inputs


class TestGenerators:
    @pytest.mark.parametrize(
        "make",
        [
            lambda: np.random.default_rng(),
            lambda: np.random.RandomState(),
            lambda: np.random.Generator(np.random.Philox()),
            lambda: np.random.default_rng(np.random.SeedSequence().spawn(2)[1]),
            lambda: random.Random(),
        ],
    )
    def test_private_generator_from_entropy(self, contrast, make):
        def train(_):
            generator = make()
            fit(prepare=noisy(lambda: generator.random()))

        finding = only_finding(contrast(train), "rng", 2)
        assert "was given no seed" in finding.summary
        assert finding.origin[0].line == make.__code__.co_firstlineno

    def test_explicit_torch_generator_seeded_from_the_clock(self, contrast):
        def train(_):
            generator = torch.Generator()
            generator.manual_seed(time.time_ns())
            fit(prepare=lambda step, inputs: inputs + torch.rand(8, generator=generator))

        finding = only_finding(contrast(train), "rng", 0)
        assert finding.summary == "an explicit torch.Generator was seeded differently"
        assert finding.origin[0].source == "generator.manual_seed(time.time_ns())"

    @pytest.mark.parametrize("module", [np.random, random])
    def test_extra_draw_from_a_global_generator(self, contrast, module):
        def train(faulty):
            module.seed(0)

            def log(step, _):
                if faulty and step == 3:
                    module.uniform(0, 1)

            fit(before=log, prepare=noisy(lambda: module.random()))

        finding = only_finding(contrast(train), "rng", 3)
        assert finding.origin[0].source == "module.uniform(0, 1)"

    def test_reseeding_in_one_run(self, contrast):
        def train(faulty):
            fit(before=lambda step, _: faulty and step == 2 and torch.manual_seed(5))

        assert "only run B seeded" in only_finding(contrast(train), "rng", 2).summary

    def test_draw_of_another_size_is_the_origin(self, contrast):
        def train(faulty):
            fit(before=lambda step, _: torch.rand(50 if faulty and step == 1 else 20))

        finding = only_finding(contrast(train), "rng", 1)
        assert "torch.rand(50" in finding.origin[0].source

    def test_shuffle_leads_back_through_the_sampler_to_the_seed(self, contrast):
        def train(faulty):
            torch.manual_seed(0)
            model, data = mlp(0), TensorDataset(*batch(0, rows=48))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            torch.manual_seed(1 + faulty)
            for inputs, labels in DataLoader(data, batch_size=12, shuffle=True):
                update(model, optimizer, inputs, labels)

        finding = only_finding(contrast(train), "rng", 0)
        assert finding.origin[0].source == "torch.manual_seed(1 + faulty)"
        assert "sampler=RandomSampler" in evidence(finding)

    def test_shuffled_list_of_ready_batches(self, contrast):
        def train(faulty):
            torch.manual_seed(0)
            model, ready = mlp(), [batch(step) for step in range(6)]
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            random.Random(faulty).shuffle(ready)
            for inputs, labels in ready:
                update(model, optimizer, inputs, labels)

        assert "random.Random(faulty)" in sources(only_finding(contrast(train), "rng", 0))

    def test_a_drawn_number_used_as_an_argument(self, contrast):
        def train(_):
            generator = np.random.default_rng()
            fit(prepare=lambda step, inputs: inputs * generator.beta(1, 1))

        assert "default_rng()" in sources(only_finding(contrast(train), "rng", 0))

    def test_a_drawn_branch(self, contrast):
        def train(faulty):
            coin = random.Random(faulty)  # the first draws are 0.84 and 0.13

            def flip(step, inputs):
                if coin.random() < 0.5:
                    inputs = inputs.flip(1)
                return inputs

            fit(prepare=flip)

        assert "random.Random(faulty)" in sources(only_finding(contrast(train), "rng", 0))

    @pytest.mark.parametrize("level", LEVELS)
    def test_extra_draw_at_every_level(self, contrast, level):
        def train(faulty):
            fit(before=lambda step, _: faulty and step == 2 and torch.rand(1).item())

        assert "extra draw in run B" in only_finding(contrast(train, level=level), "rng", 2).summary

    @pytest.mark.parametrize("level", LEVELS)
    def test_different_seeds_at_every_level(self, contrast, level):
        def train(faulty):
            fit(build=lambda: (torch.manual_seed(faulty + 1), mlp())[1])

        assert "1 in run A and 2 in run B" in evidence(only_finding(contrast(train, level=level), "rng", 0))


class TestData:
    @staticmethod
    def train_on(rows, labels=None):
        torch.manual_seed(0)
        model = nn.Linear(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, block in enumerate(rows):
            targets = torch.tensor(labels[step] if labels is not None else [0] * len(block))
            update(model, optimizer, torch.from_numpy(block), targets)

    ROWS = np.random.default_rng(0).normal(size=(4, 12, 8)).astype("float32")

    @pytest.mark.parametrize("budget", ["128MB", 0])
    @pytest.mark.parametrize("level", LEVELS)
    @pytest.mark.parametrize("pattern", ["reordered", "moved between batches", "changed"])
    def test_patterns_are_told_apart(self, contrast, pattern, level, budget):
        changed = self.ROWS.copy()
        if pattern == "reordered":
            changed[1, [2, 7]] = changed[1, [7, 2]]
        elif pattern == "changed":
            changed[1, 2, 0] += 1
        else:
            changed[[1, 3], 5] = changed[[3, 1], 5]

        report = contrast(lambda faulty: self.train_on(changed if faulty else self.ROWS), level=level, budget=budget)

        assert only_finding(report, "data", 1).subject == pattern

    def test_relabelled(self, contrast):
        labels = np.array([[0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 0]] * 4)
        report = contrast(lambda faulty: self.train_on(self.ROWS, np.array([2, 0, 1, 3])[labels] if faulty else labels))
        assert only_finding(report, "data", 0).subject == "relabelled"

    def test_an_unseeded_draw_for_the_run_name_is_not_blamed(self, contrast):
        def train(faulty):
            run_name = f"run-{random.Random().randrange(10**9)}"
            print(run_name)
            self.train_on(self.ROWS + np.float32(faulty))

        only_finding(contrast(train), "data", 0)

    def test_a_buffer_refilled_from_numpy_is_data(self, contrast):
        def train(faulty):
            array = np.zeros((12, 8), "float32")
            shared = torch.from_numpy(array)

            def refill(step, _):
                array[:] = self.ROWS[step] + (faulty and step == 2)
                return shared

            fit(prepare=refill)

        only_finding(contrast(train), "data", 2)

    @pytest.mark.parametrize("columns", [8, 4096])  # a slice of a large tensor does not digest all of it
    @pytest.mark.parametrize("changed_in", [False, True])
    @pytest.mark.parametrize("picks", [slice(24, 36), list(range(24, 36))], ids=["slice", "index"])
    def test_extra_work_that_changes_a_data_set_in_place_is_named(self, contrast, columns, changed_in, picks):
        def train(faulty):
            everything = torch.ones(48, columns)

            def pick(step, inputs):
                if step == 1 and faulty is changed_in:
                    everything[30:].mul_(2)
                return everything[picks][:, :8] if step == 3 else inputs

            fit(prepare=pick)

        finding = only_finding(contrast(train), "control-flow", 3)
        assert finding.origin[0].source == "everything[30:].mul_(2)"

    def test_one_row_of_a_data_set_shows_at_the_step_that_uses_it(self, contrast):
        def train(faulty):
            rows = self.ROWS.copy()
            rows[3, 0, 0] += faulty
            everything = torch.from_numpy(rows)
            fit(prepare=lambda step, _: everything[step])

        finding = only_finding(contrast(train), "data")
        assert "torch.from_numpy(rows)" in sources(finding)
        assert finding.loss_step == 3


class TestState:
    @pytest.mark.parametrize("level", LEVELS)
    def test_running_statistics_moved_by_an_extra_pass(self, contrast, level):
        def train(faulty):
            def peek(step, model):
                if faulty and step == 2:
                    with torch.no_grad():
                        model(torch.ones(4, 8))

            fit(build=lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)), before=peek)

        finding = only_finding(contrast(train, level=level), "state-reuse", 2)
        assert "running_mean" in evidence(finding)
        assert "model(torch.ones(4, 8))" in sources(finding)

    @pytest.mark.parametrize("set_to_none", [True, False])
    @pytest.mark.parametrize("fault", ["skipped zero_grad", "extra backward"])
    def test_stale_gradients(self, contrast, fault, set_to_none):
        def train(faulty):
            torch.manual_seed(0)
            model = mlp(0)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for step in range(4):
                if not (faulty and step == 2 and fault == "skipped zero_grad"):
                    optimizer.zero_grad(set_to_none)
                if faulty and step == 2 and fault == "extra backward":
                    model(torch.ones(1, 8)).sum().backward()
                model(batch(step)[0]).square().mean().backward()
                optimizer.step()

        finding = only_finding(contrast(train), "state-reuse", 2)
        assert "stale gradients" in finding.summary
        assert ("torch.ones" if fault == "extra backward" else "square()") in sources(finding)

    def test_state_passed_between_calls(self, contrast):
        def train(faulty):
            torch.manual_seed(0)
            cell, hidden = nn.GRUCell(8, 4), torch.zeros(12, 4)
            optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
            for step in range(4):
                if faulty and step == 2:
                    hidden = cell(torch.ones(12, 8), hidden)
                hidden = cell(batch(step)[0], hidden.detach())
                optimizer.zero_grad()
                hidden.sum().backward()
                optimizer.step()

        assert "torch.ones(12, 8)" in sources(only_finding(contrast(train), "state-reuse", 2))

    def test_optimizer_kept_from_the_first_call(self, record):
        model = mlp(0)
        optimizer, weights = torch.optim.Adam(model.parameters()), {k: v.clone() for k, v in model.state_dict().items()}

        def train():
            model.load_state_dict(weights)
            for step in range(2):
                update(model, optimizer, *batch(step))

        finding = only_finding(bisect_repro.compare(record(train), record(train)), "state-reuse", 0)
        assert "optimizer state" in evidence(finding)

    @pytest.mark.parametrize("level", LEVELS)
    def test_second_call_at_every_level(self, record, level):
        model = mlp()
        paths = [record(lambda: fit(build=lambda: model), level=level) for _ in "ab"]
        assert "trained weights" in only_finding(bisect_repro.compare(*paths), "state-reuse", 0).summary

    def test_weights_that_differ_beforehand_are_not_called_reused(self, record):
        paths = [record(lambda model=model: fit(build=lambda: model)) for model in (mlp(), mlp())]
        finding = only_finding(bisect_repro.compare(*paths), "unexplained", 0)
        assert finding.alternatives == ["rng", "state-reuse", "data"]


class TestConfig:
    @pytest.mark.parametrize("level", LEVELS)
    @pytest.mark.parametrize("option", [{"lr": 0.2}, {"weight_decay": 0.1}, {"betas": (0.8, 0.999)}, {"amsgrad": True}])
    def test_hyperparameter(self, contrast, option, level):
        def train(faulty):
            fit(8, optimize=lambda parameters: torch.optim.Adam(parameters, **(option if faulty else {})))

        assert next(iter(option)) in evidence(only_finding(contrast(train, level=level), "config"))

    def test_argument_of_an_op(self, contrast):
        def train(faulty):
            fit(
                build=lambda: nn.Sequential(
                    nn.Linear(8, 8), nn.LayerNorm(8, eps=0.1 if faulty else 1e-5), nn.Linear(8, 2)
                )
            )

        finding = only_finding(contrast(train), "config", 0)
        assert (finding.module, finding.subject) == ("1", "eps")

    def test_dropout_rate_is_not_a_generator_fault(self, contrast):
        only_finding(contrast(lambda faulty: fit(build=lambda: mlp(0.5 if faulty else 0.2))), "config", 0)

    def test_layer_of_another_width(self, contrast):
        def train(faulty):
            fit(build=lambda: nn.Sequential(nn.Linear(8, 4 + faulty), nn.Linear(4 + faulty, 2)))

        assert contrast(train).findings[0].cause == "config"

    @pytest.mark.parametrize("level", LEVELS)
    def test_eval_mode(self, contrast, level):
        report = contrast(
            lambda faulty: fit(before=lambda step, model: model.train(not faulty or step < 2)), level=level
        )
        assert only_finding(report, "config", 2).subject == "mode"
