"""A draw that should not be made is not seeded, and no report advises what was just done."""

import numpy as np
import pytest
import torch
from support import evidence, mlp, only_finding
from torch import nn
from torch.utils.data import DataLoader

from bisect_repro.analysis.advice import without_advice

pytestmark = pytest.mark.quick

INPUTS = torch.arange(256.0).reshape(32, 8) / 256


def seeded_model(dropout=0.5):
    torch.manual_seed(0)
    model = mlp(dropout)
    torch.seed()
    return model


def test_dropout_in_a_run_that_never_trains(contrast):
    finding = only_finding(contrast(lambda _: seeded_model()(INPUTS)), "config")
    assert (finding.summary, finding.confidence) == ("the model predicts with dropout on", "likely")


def test_attention_that_drops_values_in_eval_mode(contrast):
    class Attention(nn.Linear):
        def forward(self, rows):
            rows = super().forward(rows)
            return nn.functional.scaled_dot_product_attention(rows, rows, rows, dropout_p=0.5)

    def predict(_):
        torch.manual_seed(0)
        model = Attention(8, 8).eval()
        torch.seed()
        model(INPUTS[None])

    assert only_finding(contrast(predict), "config").fix[0].startswith("The model is in eval mode, so")


def test_dropout_in_a_training_wants_a_seed(contrast):
    only_finding(contrast(lambda _: seeded_model()(INPUTS).sum().backward()), "rng")


def loaded(names, width):
    torch.manual_seed(0)
    saved = nn.ModuleDict({"body": nn.Linear(8, 4), names[0]: nn.Linear(4, width)}).state_dict()

    def load():
        torch.seed()
        model = nn.ModuleDict({"body": nn.Linear(8, 4), names[1]: nn.Linear(4, 2)})
        model.load_state_dict(saved, strict=False)
        return nn.Sequential(*model.values())

    return load


@pytest.mark.parametrize("trains", [False, True])
def test_weights_that_a_load_missed_under_another_name(contrast, trains):
    load = loaded(["head", "top"], 2)

    def use(_):
        outputs = load()(INPUTS)
        if trains:
            outputs.sum().backward()

    finding = only_finding(contrast(use), "config")
    assert "Missing: top.weight and top.bias. Unexpected: head.weight and head.bias." in evidence(finding)
    assert "strict=False" in finding.origin[0].source


def test_a_new_head_that_is_trained_wants_a_seed(contrast):
    load = loaded(["head", "top"], 7)
    only_finding(contrast(lambda _: load()(INPUTS).sum().backward()), "rng")


def test_a_shuffled_input_to_a_prediction(contrast):
    def predict(_):
        model = seeded_model().eval()
        batches = DataLoader(INPUTS.numpy().astype(np.float32), 32, shuffle=True)
        for batch in batches:
            model(batch)

    finding = only_finding(contrast(predict), "rng")
    assert ("shuffle=False" in finding.fix[0], "shuffle=True" in finding.origin[0].source) == (True, True)


@pytest.mark.parametrize(
    ("text", "fitting"),
    [
        ("Use one dtype, or compare with --tolerant.", "Use one dtype."),
        ("Devices differ. Compare with --tolerant.", "Devices differ."),
        ("Compare with --tolerant, or pair their names with --map.", "Pair their names with --map."),
        ("torch.manual_seed(0)", "torch.manual_seed(0)"),
    ],
)
def test_an_option_that_was_given_is_not_advised(text, fitting):
    assert without_advice(text, ["--tolerant"]) == fitting


def test_a_tolerant_report_does_not_advise_tolerance(contrast):
    def predict(in_half):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=in_half):
            mlp(0)(INPUTS)

    assert "--tolerant" in str(contrast(predict))
    tolerant = contrast(predict, compare={"rtol": 1e-9}).to_dict()
    advice = [
        line for each in (*tolerant["findings"], tolerant["tolerance"]["first_bit_difference"]) for line in each["fix"]
    ]
    assert advice and not [line for line in advice if "--tolerant" in line]
