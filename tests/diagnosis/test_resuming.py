"""A resumed run is told what its checkpoint lost, and never to load what it already loads."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from support import batch, capture, evidence, mlp, only_finding, script, sources, update
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils.checkpoint import checkpoint

import bisect_repro

pytestmark = pytest.mark.quick

SAVED = {}


def warm_up(optimizer, length=10):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / length)


def resumable(restore):
    """The second run starts from what the first saved after step 2. `restore` loads it, and returns the scheduler."""

    def train(resumed):
        torch.manual_seed(0)
        model = SAVED["live model"] = mlp(0.0)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        if resumed:
            model.load_state_dict(SAVED["model"])
        schedule = restore(optimizer) if resumed else warm_up(optimizer)
        for step in range(3 if resumed else 0, 6):
            update(model, optimizer, *batch(step))
            schedule.step()
            if step == 2:
                parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
                SAVED.update(copy.deepcopy({name: part.state_dict() for name, part in parts.items()}))

    return train


def in_the_right_order(optimizer, length=10):
    schedule = warm_up(optimizer, length)
    optimizer.load_state_dict(SAVED["optimizer"])
    schedule.load_state_dict(SAVED["schedule"])
    return schedule


def test_a_whole_checkpoint_agrees(contrast):
    assert contrast(resumable(in_the_right_order)).verdict == "equivalent"


def test_a_scheduler_built_after_the_load(contrast):
    def restore(optimizer):
        optimizer.load_state_dict(SAVED["optimizer"])
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 10)  # too late
        schedule.load_state_dict(SAVED["schedule"])
        return schedule

    finding = only_finding(contrast(resumable(restore)), "config", 3)
    assert finding.summary == "optimizer.param_groups[0]['lr'] is restored and then overwritten"
    assert finding.origin[0].source.endswith("# too late")


def test_a_setting_that_is_assigned_after_the_load(contrast):
    def restore(optimizer):
        schedule = in_the_right_order(optimizer)
        optimizer.load_state_dict(SAVED["optimizer"])
        optimizer.param_groups[0]["eps"] = 1e-3  # from the command line
        return schedule

    finding = only_finding(contrast(resumable(restore)), "config", 3)
    assert "['eps'] is restored and then overwritten" in finding.summary
    assert finding.origin[0].source.endswith("# from the command line")


def test_a_scheduler_that_is_not_loaded(contrast):
    def restore(optimizer):
        schedule = warm_up(optimizer)
        optimizer.load_state_dict(SAVED["optimizer"])
        return schedule

    finding = only_finding(contrast(resumable(restore)), "config", 4)
    assert "and no scheduler" in evidence(finding)
    assert "optimizer" not in finding.fix[0]


def test_another_schedule_though_everything_is_loaded(contrast):
    finding = only_finding(contrast(resumable(lambda optimizer: in_the_right_order(optimizer, 20))), "config", 4)
    assert "It does load the optimizer and the scheduler" in evidence(finding)
    assert "same length" in finding.fix[0]


def test_moments_that_passed_through_a_narrower_dtype(contrast):
    def restore(optimizer):
        for state in SAVED["optimizer"]["state"].values():
            state["exp_avg"] = state["exp_avg"].bfloat16()
        return in_the_right_order(optimizer)

    finding = only_finding(contrast(resumable(restore)), "config", 3)
    assert "passes through bfloat16" in evidence(finding)
    assert ".bfloat16()" in sources(finding)


def test_checkpointing_that_updates_running_statistics_twice(contrast):
    class Net(nn.Sequential):
        def forward(self, inputs):
            if self.saves_memory:
                return self[1](checkpoint(self[0], inputs, use_reentrant=False))  # recomputed
            return self[1](self[0](inputs))

    def train(saves_memory):
        torch.manual_seed(0)
        model = Net(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()), nn.Linear(8, 2))
        model.saves_memory = saves_memory
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            update(model, optimizer, *batch(step))

    finding = only_finding(contrast(train), "state-reuse", 1)
    assert "activation checkpointing" in evidence(finding)
    assert "# recomputed" in sources(finding)
    assert "eval" not in finding.fix[0]


class Average:
    def __init__(self, model):
        self.weight = model[0].weight.detach().clone()
        self.updates = 0

    def follow(self, model):
        self.updates += 1
        self.weight.lerp_(model[0].weight.detach(), 1 / self.updates)


class Collator:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)  # the collator's own

    def __call__(self, inputs):
        return inputs + torch.randn(inputs.shape, generator=self.generator)


def through_a_file(save=dict, load=dict, after_loading=lambda model: None, *, averages=False, collates=False):
    """`save` and `load` may change the checkpoint."""

    def train(resumed):
        torch.manual_seed(0)
        model = mlp(0.0)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        parts, average, collate = {"model": model, "optimizer": optimizer}, Average(model), Collator()
        if resumed:
            saved = load(torch.load("checkpoint.pt"))
            average.weight = saved.pop("average")
            for name, state in saved.items():
                parts[name].load_state_dict(state)
            after_loading(model)
        for step in range(3 if resumed else 0, 6):
            inputs, labels = batch(step)
            update(model, optimizer, collate(inputs) if collates else inputs, labels)
            if averages:
                average.follow(model)
            if step == 2:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save(save(states | {"average": average.weight}), "checkpoint.pt")  # saved here

    return train


def without_optimizer(checkpoint):
    return {name: state for name, state in checkpoint.items() if name != "optimizer"}


def in_half(checkpoint):
    return checkpoint | {"model": {name: weight.half() for name, weight in checkpoint["model"].items()}}


def only_weights_in_half(checkpoint):
    return without_optimizer(in_half(checkpoint))


@pytest.mark.parametrize(
    ("changes", "told", "line"),
    [
        ({"save": without_optimizer}, "It is never saved", "# saved here"),
        ({"load": without_optimizer}, "does not train on with those values", "# saved here"),
        ({"after_loading": lambda model: nn.init.zeros_(model[0].bias)}, "and then overwritten", "nn.init.zeros_"),
        ({"save": in_half}, "passes through float16", "# saved here"),
        ({"save": only_weights_in_half}, "passes through float16", "# saved here"),
        ({"load": in_half}, "passes through float16", "weight.half()"),
    ],
)
def test_how_the_state_was_lost_is_told(contrast, changes, told, line):
    report = contrast(through_a_file(**changes))
    finding = report.findings[0]
    assert (finding.cause, finding.step) == ("config", 3), str(report)
    assert told in evidence(finding), str(report)
    assert line in sources(finding), str(report)


def test_a_count_in_an_object_is_named(contrast):
    finding = only_finding(contrast(through_a_file(averages=True)), "config")
    assert finding.summary == "the checkpoint did not restore average.updates"


def with_a_rollout(restore):
    """Each rollout serves two steps, and the checkpoint falls between them."""

    def train(resumed):
        torch.manual_seed(0)
        model, agent = mlp(0.0), SimpleNamespace(rollout=None)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if resumed:
            saved = torch.load("checkpoint.pt")
            model.load_state_dict(saved["model"])
            restore(agent, saved)  # last use
        for step in range(3 if resumed else 0, 6):
            if agent.rollout is None or step % 2 == 0:
                agent.rollout = batch(step)[0].tanh()
            update(model, optimizer, agent.rollout, batch(0)[1])
            if step == 2:
                torch.save({"model": model.state_dict(), "rollout": agent.rollout}, "checkpoint.pt")

    return train


def test_a_buffer_that_is_read_and_dropped_goes_by_the_users_path(contrast):
    finding = only_finding(contrast(with_a_rollout(lambda agent, saved: None)), "config", 3)
    assert (finding.summary, finding.confidence) == ("the checkpoint did not restore agent.rollout", "likely")
    assert ("`saved['rollout']`" in evidence(finding), "# last use" in sources(finding)) == (True, True)


def test_a_buffer_that_is_put_back_agrees(contrast):
    assert (
        contrast(with_a_rollout(lambda agent, saved: setattr(agent, "rollout", saved["rollout"]))).verdict
        == "equivalent"
    )


def test_a_logged_copy_from_before_the_checkpoint_is_no_difference(contrast):
    def train(resumed):
        torch.manual_seed(0)
        model = mlp(0.0)
        optimizer, logged = torch.optim.SGD(model.parameters(), lr=0.1), torch.zeros(12, 2)
        if resumed:
            model.load_state_dict(torch.load("checkpoint.pt"))
        for step in range(3 if resumed else 0, 6):
            copy.deepcopy(logged)
            logged = model(batch(step)[0]).detach().clone()
            update(model, optimizer, *batch(step))
            if step == 2:
                torch.save(model.state_dict(), "checkpoint.pt")

    report = contrast(train)
    assert report.verdict == "equivalent", str(report)


@pytest.mark.parametrize("keeps_it", [False, True])
def test_a_run_that_loads_and_evaluates_lines_up_with_one_that_trains_and_evaluates(contrast, keeps_it):
    def run(loads):
        torch.manual_seed(0)
        model = mlp(0.0)
        if loads:
            (model if keeps_it else mlp(0.0)).load_state_dict(torch.load("trained.pt"))  # loads here
        else:
            optimizer = torch.optim.Adam(model.parameters())
            for step in range(3):
                update(model, optimizer, *batch(step))
            torch.save(model.state_dict(), "trained.pt")
        for step in range(2):
            model(batch(10 + step)[0])

    report = contrast(run)
    if keeps_it:
        assert report.verdict == "equivalent", str(report)
    else:
        finding = only_finding(report, "config", 3)
        assert ("# loads here" in sources(finding), "does not go on to use" in evidence(finding)) == (True, True)


@pytest.mark.parametrize("refines", [False, True])
def test_an_extra_call_before_a_prediction_counts_if_it_changes_the_model(contrast, refines):
    def predict(warms_up):
        torch.manual_seed(0)
        model = nn.utils.spectral_norm(nn.Linear(8, 8)) if refines else nn.Linear(8, 8)
        if warms_up:
            model(batch(0)[0])  # extra
        model.eval()(batch(1)[0])

    report = contrast(predict)
    if refines:
        finding = only_finding(report, "state-reuse")
        assert ("weight_u" in finding.summary, "# extra" in sources(finding)) == (True, True)
    else:
        assert report.verdict == "equivalent", str(report)


def test_a_collators_own_generator_is_named(contrast):
    finding = only_finding(contrast(through_a_file(collates=True)), "config", 3)
    assert finding.origin[0].source.endswith("# the collator's own")
    assert "Save the state of the generator that" in finding.fix[0]


def test_a_seed_that_ends_with_fork_rng():
    script("""
        import torch
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        model(torch.ones(8, 4)).sum().backward()
    """)
    capture("a.h5", "train.py")
    capture("b.h5", "train.py")
    finding = only_finding(bisect_repro.compare("a.h5", "b.h5"), "rng")
    assert "has no seed outside the block" in finding.summary
    assert finding.fix[-1] == "torch.manual_seed(0)"


def test_a_generator_that_is_restored_after_the_first_batch_was_fetched(contrast):
    def train(resumed):
        torch.manual_seed(0)
        model = mlp(0.0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if resumed:
            model.load_state_dict(SAVED["model"])
        for step in range(3 if resumed else 0, 6):
            inputs, labels = batch(step)
            noisy = inputs + torch.randn(inputs.shape)  # fetched
            if resumed and step == 3:
                torch.set_rng_state(SAVED["random"])
            update(model, optimizer, noisy, labels)
            if step == 2:
                weights = {name: each.clone() for name, each in model.state_dict().items()}
                SAVED.update(model=weights, random=torch.get_rng_state())

    finding = only_finding(contrast(train), "config", 3)
    assert ("restored only after" in finding.summary, "# fetched" in sources(finding)) == (True, True)


@pytest.mark.parametrize(("prefix", "missing"), [("", "2.weight"), ("module.", "0.weight")])
def test_a_load_that_leaves_weights_out_shows_both_sets_of_keys(tmp_path, prefix, missing):
    path = script(f"""
import sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
rows = torch.randn(8, 4)
if "--load" in sys.argv:
    model.load_state_dict(torch.load("model.pt"), strict=False)
else:
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(rows).sum().backward()
        optimizer.step()
    weights = {{"{prefix}" + name.replace("2.", "head."): each for name, each in model.state_dict().items()}}
    torch.save(weights, "model.pt")
print(model(rows[:2]).tolist())
""")
    capture("whole.h5", path)
    capture("loaded.h5", path, "--load")
    finding = bisect_repro.compare("whole.h5", "loaded.h5").findings[0]
    assert (finding.summary, finding.origin[0].line) == ("a load leaves some weights as they were initialised", 7)
    assert f"Missing: {missing}" in evidence(finding)
    assert f"Unexpected: {prefix}" in evidence(finding)


def test_an_estimator_that_is_loaded_agrees_with_the_one_that_was_fitted(contrast):
    rows = np.random.default_rng(0).normal(size=(30, 2))

    def predict(loads):
        model = pickle.loads(SAVED["ridge"]) if loads else Ridge().fit(rows[:20], rows[:20, 0])
        SAVED["ridge"] = pickle.dumps(model)
        model.predict(rows[20:])

    assert contrast(predict).verdict == "equivalent"


def test_a_booster_that_goes_on_from_a_file_agrees(contrast):
    xgboost = pytest.importorskip("xgboost")
    rows = np.random.default_rng(0).normal(size=(60, 3))

    def train(resumes):
        data, parameters = xgboost.DMatrix(rows, rows[:, 0]), {"max_depth": 2, "nthread": 1}
        if resumes:
            booster = xgboost.Booster(model_file="half.json")
        else:
            booster = xgboost.train(parameters, data, 2)
            booster.save_model("half.json")
        xgboost.train(parameters, data, 2, xgb_model=booster).predict(data)

    assert contrast(train).verdict == "equivalent"


def test_an_update_that_only_makes_the_optimizers_state_is_no_step(contrast):
    def restore(optimizer):
        schedule = warm_up(optimizer)
        get_optimizer_state_dict(SAVED["live model"], optimizer)  # as before every load of a distributed checkpoint
        optimizer.load_state_dict(SAVED["optimizer"])
        schedule.load_state_dict(SAVED["schedule"])
        return schedule

    report = contrast(resumable(restore))
    assert (report.verdict, report.to_dict()["compared"]["step_offset"]) == ("equivalent", 3)
