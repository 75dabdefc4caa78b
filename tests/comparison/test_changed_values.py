"""A tolerant comparison accepts rounding, and never a changed argument or hyperparameter."""

import shutil
from collections import OrderedDict

import pytest
import torch
from support import batch, evidence, only_finding
from torch import nn

import bisect_repro

pytestmark = pytest.mark.quick

TOLERANT = {"tolerant": True}


class Rounding(nn.Linear):
    """The same arithmetic in another order, as on another device."""

    def forward(self, inputs):
        return (inputs.flip(1)[:, None] * self.weight.flip(1)).sum(2) + self.bias


def train(*, first=nn.Linear, norm="norm", norm_eps=1e-5, gelu="none", late_rate=2e-5, loss_of=None, **options):
    torch.manual_seed(0)
    layers = {"first": first(8, 16), norm: nn.LayerNorm(16, norm_eps), "gelu": nn.GELU(gelu), "last": nn.Linear(16, 2)}
    model = nn.Sequential(OrderedDict(layers))
    optimizer = torch.optim.AdamW(model.parameters(), **{"lr": 2e-5, "weight_decay": 0.01} | options)
    for step in range(3):
        if step == 2:
            optimizer.param_groups[0]["lr"] = late_rate
        inputs, labels = batch(step)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        (loss_of(loss) if loss_of else loss).backward()
        optimizer.step()


@pytest.fixture
def changed(contrast):
    def changed(usual=None, compare=TOLERANT, **change):
        return contrast(lambda is_b: train(**(change if is_b else usual or {})), compare=compare)

    return changed


@pytest.mark.parametrize("beside", [{}, {"first": Rounding}, {"norm": "renamed"}], ids=["alone", "rounding", "renamed"])
@pytest.mark.parametrize(
    ("change", "step", "says"),
    [
        ({"weight_decay": 0}, 0, "weight_decay is 0.01 in run A and 0 in run B"),
        ({"late_rate": 2.2e-5}, 2, "(lr) is 2e-05 in run A and 2.2e-05 in run B"),
        ({"norm_eps": 1e-6}, 0, "is 1e-05 in run A and 1e-06 in run B"),
        ({"gelu": "tanh"}, 0, "approximate of aten.gelu is unset in run A and tanh in run B"),
    ],
    ids=["weight decay", "late rate", "epsilon", "gelu"],
)
def test_a_changed_value_fails_though_its_error_is_within_the_limit(changed, beside, change, step, says):
    report = changed(compare={"rtol": 0.5}, **change, **beside)

    tolerance = report.to_dict()["tolerance"]
    assert (tolerance["first_too_large"], tolerance["smallest_passing_rtol"]) == (None, None)
    assert says in evidence(only_finding(report, "config", step))


@pytest.mark.parametrize("option", [{"foreach": True}, {"fused": True}])
def test_another_implementation_passes(changed, option):
    assert changed(first=Rounding, **option).verdict == "equivalent"


def test_a_number_that_was_computed_from_rounded_ones_passes(changed):
    def normalised(loss):
        return loss * (0.5 / (loss.item() + 1e-6))

    assert changed({"loss_of": normalised}, first=Rounding, loss_of=normalised).verdict == "equivalent"


def test_terms_in_another_order_pass(changed):
    def weighted(*weights):
        return lambda loss: sum(weight * loss for weight in weights)

    report = changed({"loss_of": weighted(0.3, 0.7)}, first=Rounding, loss_of=weighted(0.7, 0.3))
    assert report.verdict == "equivalent"


def test_a_value_that_reaches_no_result_passes(changed):
    def logging(scale):
        return lambda loss: (loss, loss.detach() * scale)[0]

    assert changed({"loss_of": logging(0.1)}, first=Rounding, loss_of=logging(0.2)).verdict == "equivalent"


def test_a_constant_that_is_compiled_in_fails():
    import jax

    def decay(rate):
        with bisect_repro.capture(path := f"{rate}.h5") as run:
            run.record("weights", jax.jit(lambda weights: weights - rate * weights)(jax.numpy.arange(50.0)))
        return path

    report = bisect_repro.compare(decay(1e-5), decay(2e-5), **TOLERANT)
    assert "1e-05 in run A and 2e-05 in run B" in evidence(only_finding(report, "config"))


def test_a_bundle_gives_the_changed_value_again(changed):
    changed(first=Rounding, norm_eps=1e-6).save_bundle("ticket.zip")
    shutil.unpack_archive("ticket.zip", "ticket")

    again = bisect_repro.compare("ticket/a.h5", "ticket/b.h5", **TOLERANT)
    assert "1e-05 in run A and 1e-06 in run B" in evidence(only_finding(again, "config"))


def test_a_renamed_layer_does_not_make_two_programs(changed):
    report = changed(compare={}, norm="renamed", norm_eps=1e-3)

    assert only_finding(report, "config").confidence == "likely"
    assert "--tolerant" not in str(report)
