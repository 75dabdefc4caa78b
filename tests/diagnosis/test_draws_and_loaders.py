"""Faults around seeds and loaders that look alike in the generator's state, and need different fixes."""

import pytest
import torch
from support import batch, capture, compare_json, evidence, fit, mlp, only_finding, script, update
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

ROWS = TensorDataset(*batch(0))


def epochs(loader, numbers, before=lambda epoch, model: None):
    torch.manual_seed(0)
    model = mlp(0.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in numbers:
        before(epoch, model)
        for inputs, labels in loader:
            update(model, optimizer, inputs, labels)


@pytest.mark.parametrize(("at", "then_draws"), [(0, False), (2, False), (2, True)])
def test_seeding_again_with_the_same_seed(contrast, at, then_draws):
    def train(faulty):
        def reseed(step, _):
            if faulty and step == at:
                torch.manual_seed(0)  # again
                torch.rand(int(then_draws))

        fit(before=reseed)

    finding = only_finding(contrast(train), "rng", at)
    assert (finding.summary.startswith("only run B seeded"), finding.origin[0].source[-7:]) == (True, "# again")


def test_seeding_twice_in_a_row_is_not_blamed_for_a_later_draw(contrast):
    def train(faulty):
        def build():
            if faulty:
                torch.manual_seed(0)
            return mlp()

        fit(build=build, before=lambda step, _: faulty and step == 2 and torch.rand(1))

    assert only_finding(contrast(train), "rng", 2).summary.startswith("an extra draw")


def test_a_resume_between_epochs_that_loses_only_the_generator(contrast):
    saved = {}

    def checkpoint(epoch, model):
        if epoch == 1 and saved:
            model.load_state_dict(saved)
        elif epoch == 1:
            saved.update({name: value.clone() for name, value in model.state_dict().items()})

    report = contrast(lambda resumed: epochs(DataLoader(ROWS, 4, shuffle=True), range(resumed, 3), checkpoint))
    assert "torch.set_rng_state" in only_finding(report, "config", 3).fix[0]
    assert "does this work" not in str(report)


def test_persistent_workers_draw_fewer_seeds(contrast):
    def train(faulty):
        epochs(DataLoader(ROWS, 4, shuffle=True, num_workers=1, persistent_workers=faulty), range(2))

    assert only_finding(contrast(train), "rng", 3).fix[0].startswith("Give the loader the same persistent_workers")


def test_a_sampler_that_is_not_told_the_epoch(contrast):
    def train(faulty):
        sampler = DistributedSampler(ROWS, 1, 0)
        epochs(DataLoader(ROWS, 4, sampler=sampler), range(2), lambda epoch, _: faulty or sampler.set_epoch(epoch))

    assert "set_epoch" in only_finding(contrast(train), "rng", 3).fix[0]


def test_changed_data_beside_another_number_of_workers(contrast):
    def train(faulty):
        inputs, labels = ROWS.tensors
        rows = TensorDataset(torch.from_numpy(inputs.numpy() + faulty), labels)
        epochs(DataLoader(rows, 4, num_workers=1 + faulty), [0])

    assert "If they still differ, find what" in only_finding(contrast(train), "data", 0).fix[0]


def test_moved_rows_name_the_step_that_has_most_of_them(contrast):
    picks = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 0, 1, 2], [8, 9, 10, 11]]

    def train(faulty):
        torch.manual_seed(0)
        model = mlp(0.0)
        for step in range(4):
            model(torch.from_numpy(ROWS.tensors[0].numpy()[picks[3 if faulty and step == 1 else step]]))

    assert "run A has in step 3" in evidence(only_finding(contrast(train), "data", 1))


@pytest.mark.parametrize("between", [0, 1, 3])
def test_an_extra_draw_of_the_same_size_as_those_that_follow(contrast, between):
    def train(faulty, generator=None):
        def validate(step, _):
            if faulty and step == 1:
                list(DataLoader([0], generator=generator))  # extra
            for _ in range(between):
                list(DataLoader([0]))

        fit(2, before=validate)

    finding = only_finding(contrast(train), "rng", 1)
    assert (finding.origin[0].source.endswith("# extra"), "generator=torch.Generator()" in finding.fix[0]) == (
        True,
        True,
    )
    assert contrast(lambda faulty: train(faulty, torch.Generator())).verdict == "equivalent"


def test_a_late_seeding_inside_a_library_is_not_for_the_user_to_move():
    source = """
        import bisect_repro, random
        from trainer import train
        with bisect_repro.capture() as run:
            run.record("weights", random.random())
            train()
    """
    script("import random\ndef train(): random.seed(0)", "site-packages/trainer.py")
    for name in ("a.h5", "b.h5"):
        capture(name, script(source), env={"PYTHONPATH": "site-packages"})
    (finding,) = compare_json("a.h5", "b.h5")[1]["findings"]
    assert finding["fix"] == ["Seed it yourself above train.py:5: random.seed(0)"]
