"""A fault planted at a random step and layer of a random model is found exactly there."""

import random
import weakref

import pytest
import torch
from support import sources
from torch import nn

WIDTH = 12
STEPS = 5


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs):
        return inputs + self.inner(inputs).tanh()


class Recurrent(nn.GRU):
    def forward(self, inputs):
        return super().forward(inputs)[0]


class Attention(nn.MultiheadAttention):
    def forward(self, inputs):
        return super().forward(inputs, inputs, inputs)[0]


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Conv1d(8, 8, 3, padding=1),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.Dropout(0.2),
    lambda: Recurrent(WIDTH, WIDTH),
    lambda: Attention(WIDTH, 2),
    nn.GELU,
    nn.ReLU,
    Residual,
]
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9),
    lambda parameters: torch.optim.AdamW(parameters, foreach=True),
    lambda parameters: torch.optim.Adam(parameters, fused=True),
    torch.optim.RMSprop,
]
FAULTS = weakref.WeakKeyDictionary()  # by tap. An attribute would be found, and named as the cause


class Tap(nn.Module):
    """Passes its input through NumPy, where a fault can be planted out of the recorder's sight."""

    def forward(self, inputs):
        fault = FAULTS.get(self)
        if fault == "extra draw":
            torch.rand(1)  # planted
        if fault == "extra op":
            inputs = inputs * 1.001  # planted
        values = inputs.detach().clone().numpy().copy()
        if fault == "one ulp":
            values.view("i4")[divmod(abs(values).argmax(), WIDTH)] += 1
        if fault == "swapped rows":
            values[[0, 5]] = values[[5, 0]]
        return inputs - inputs.detach() + torch.from_numpy(values)  # planted


def train(seed, fault=None, step=None, tap=None):
    choices = random.Random(seed)
    torch.manual_seed(seed)
    layers = [part for _ in range(4) for part in (choices.choice(LAYERS)(), Tap())]
    model = nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(WIDTH, 1))
    optimizer = choices.choice(OPTIMIZERS)(model.parameters())
    for now in range(STEPS):
        if fault:
            FAULTS[model[tap]] = fault if now == step else None
        optimizer.zero_grad()
        model(torch.randn(8, WIDTH)).square().mean().backward()
        optimizer.step()


CAUSES = {"one ulp": "data", "swapped rows": "data", "extra draw": "rng", "extra op": "control-flow"}


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("seed", range(12))
def test_found_where_it_was_planted(contrast, seed, fault):
    place = random.Random(f"{seed} {fault}")
    step, tap = place.randrange(STEPS), place.choice([1, 3, 5, 7])

    report = contrast(lambda faulty: train(seed, fault if faulty else None, step, tap))

    assert [(finding.cause, finding.step) for finding in report.findings] == [(CAUSES[fault], step)], str(report)
    finding = report.findings[0]
    assert "# planted" in sources(finding)
    if fault != "extra draw":  # that one shows at the next dropout
        assert finding.module == str(tap)
    if fault == "one ulp":
        assert (finding.difference["differing"], finding.difference["max_ulp"]) == (1, 1)
    if fault == "swapped rows":
        assert finding.subject == "reordered"


@pytest.mark.parametrize("level", ["ops", "layers", "steps"])
@pytest.mark.parametrize("seed", range(12))
def test_clean_pairs_are_identical(contrast, seed, level):
    assert contrast(lambda _: train(seed), level=level).verdict == "identical"
