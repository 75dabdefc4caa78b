"""Refactors, and the same rows in other batches."""

from collections import OrderedDict

import pytest
import torch
from support import evidence, only_finding
from torch import nn
from torch.nn import functional

TOLERANT = {"tolerant": True}


class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 6), nn.Linear(8, 6), nn.Linear(6, 8)

    def forward(self, rows):
        rows = self.norm(rows)
        return self.down(functional.silu(self.gate(rows)) * self.up(rows))


class Fused(nn.Module):
    """Every layer is renamed, and two are one matrix."""

    def __init__(self, old, activate=functional.silu, eps=1e-5):
        super().__init__()
        self.out, self.both, self.ln = nn.Linear(6, 8), nn.Linear(8, 12), nn.LayerNorm(8, eps)
        self.out.load_state_dict(old.down.state_dict())
        self.both.load_state_dict(
            {name: torch.cat([each, old.up.state_dict()[name]]) for name, each in old.gate.state_dict().items()}
        )
        self.activate = activate

    def forward(self, rows):
        gate, up = self.both(self.ln(rows)).chunk(2, -1)
        mixed = self.activate(gate) * up
        return self.out(mixed)


class Swapped(Apart):
    """Two layers have each other's names."""

    def __init__(self, old):
        super().__init__()
        self.gate, self.up, self.last = old.up, old.gate, old.down
        del self.down

    def forward(self, rows):
        rows = self.norm(rows)
        return self.last(functional.silu(self.up(rows)) * self.gate(rows))


def refactored(build, rate=0.1):
    def train(is_new):
        torch.manual_seed(0)
        batches, model = torch.randn(3, 5, 8), Apart()
        model = build(model) if is_new else model
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, rows in enumerate(batches):
            optimizer.param_groups[0]["lr"] = rate if is_new and step == 2 else 0.1
            optimizer.zero_grad()
            model(rows).square().mean().backward()
            optimizer.step()
        return model

    return train


class TestRefactors:
    def test_layers_pair_through_renames_and_a_fusion(self, contrast):
        report = contrast(refactored(Fused), compare=TOLERANT)
        assert report.verdict == "equivalent"
        pairs = {(pair["a"], pair["b"], pair["by"]): pair["columns"] for pair in report.to_dict()["tolerance"]["pairs"]}
        assert pairs == {
            ("norm", "ln", "weights"): None,
            ("gate", "both", "values"): [0, 6],
            ("up", "both", "values"): [6, 12],
            ("down", "out", "weights"): None,
            ("", "", "name"): None,
        }

    def test_a_transposed_weight_under_the_same_name(self, contrast):
        class Transposed(nn.Module):
            def __init__(self, old):
                super().__init__()
                self.weight, self.bias = nn.Parameter(old.weight.detach().T.contiguous()), old.bias

            def forward(self, rows):
                return rows @ self.weight + self.bias

        def transpose(model):
            model.up = Transposed(model.up)
            return model

        assert contrast(refactored(transpose), compare=TOLERANT).verdict == "equivalent"

    def test_weights_outrank_names(self, contrast):
        report = contrast(refactored(Swapped), compare=TOLERANT)
        assert report.verdict == "equivalent"
        assert ("gate", "up") in [(pair["a"], pair["b"]) for pair in report.to_dict()["tolerance"]["pairs"]]

    def test_a_fault_between_layers_has_both_programs_lines(self, contrast):
        report = contrast(refactored(lambda old: Fused(old, functional.gelu)), compare=TOLERANT)
        finding = only_finding(report, "unexplained", 0)
        assert (finding.module, finding.origin[0].source) == ("down", "mixed = self.activate(gate) * up")
        assert "aten.silu" in evidence(finding)
        assert "aten.gelu" in evidence(finding)

    def test_a_fault_in_a_layer_is_put_on_it(self, contrast):
        report = contrast(refactored(lambda old: Fused(old, eps=0.1)), compare=TOLERANT)
        assert only_finding(report, "unexplained", 0).module == "norm"

    def test_other_last_weights_are_no_agreement(self, contrast):
        assert contrast(refactored(Fused, rate=0.2), compare=TOLERANT).verdict == "diverged"

    def test_exact_comparison_gives_the_command(self, contrast):
        (finding,) = contrast(refactored(Swapped)).findings
        assert finding.confidence == "possible"
        assert "--tolerant" in finding.fix[0]


class Reader(nn.Module):
    def __init__(self, counts_padding=False, mix=None):
        super().__init__()
        self.words, self.places, self.out = nn.Embedding(20, 8), nn.Embedding(9, 8), nn.Linear(8, 20)
        self.mix, self.counts_padding = mix or nn.Identity(), counts_padding

    def forward(self, ids, mask=None):
        real = torch.ones_like(ids) if self.counts_padding else ids != 0
        hidden = self.words(ids) + self.places((real.cumsum(1) - 1).clamp(min=0))
        return self.out(self.mix(hidden))


class Centre(nn.Module):
    def forward(self, hidden):
        return hidden - hidden.mean(0)


def prompts(side="left", masked=True, one_by_one=False, **options):
    def run(in_batch):
        torch.manual_seed(0)
        model, rows = Reader(**options), [torch.randint(1, 20, (length,)) for length in (7, 4, 6)]
        groups = [rows] if in_batch else [[row] for row in (rows if one_by_one else rows[1:2])]
        for group in groups:
            ids = nn.utils.rnn.pad_sequence(group, batch_first=True, padding_side=side)
            with torch.no_grad():
                model(ids, mask=ids != 0) if masked else model(ids)

    return run


class TestAloneAndInABatch:
    @pytest.mark.parametrize("side", ["left", "right"])
    @pytest.mark.parametrize("options", [{}, {"masked": False}, {"one_by_one": True}], ids=str)
    def test_padding_that_changes_nothing(self, contrast, side, options):
        report = contrast(prompts(side, **options), compare=TOLERANT)
        assert report.verdict == "equivalent"
        assert any("bit for bit" in note or "within rounding" in note for note in report.to_dict()["unobserved"])

    def test_positions_that_count_the_padding(self, contrast):
        assert only_finding(contrast(prompts(counts_padding=True), compare=TOLERANT), "data").module == "places"

    def test_a_layer_that_mixes_rows(self, contrast):
        assert only_finding(contrast(prompts(mix=Centre()), compare=TOLERANT), "data").module == "mix"

    def test_dropout_is_told_apart(self, contrast):
        assert only_finding(contrast(prompts(mix=nn.Dropout()), compare=TOLERANT), "rng").module == "mix"

    def test_outputs_that_were_not_kept_are_no_agreement(self, contrast):
        assert contrast(prompts(), compare=TOLERANT, budget=0).verdict == "incomplete"

    def test_exact_comparison_gives_the_command(self, contrast):
        assert "--tolerant" in contrast(prompts()).findings[0].fix[0]


def accumulation(by_part=False, rows_in_parts=8, other_row_at=None):
    def train(in_parts):
        torch.manual_seed(0)
        model = Reader()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for step, ids in enumerate(torch.randint(1, 20, (3, 8, 9))):
            ids[4:, 3:] = 0
            if in_parts and step == other_row_at:
                ids[0] = 1
            optimizer.zero_grad()
            for part in ids[:rows_in_parts].chunk(2) if in_parts else [ids]:
                losses = functional.cross_entropy(model(part).mT, part, ignore_index=0, reduction="sum")
                count = 2 * part.count_nonzero() if by_part and in_parts else ids.count_nonzero()
                (losses / count).backward()
            optimizer.step()

    return train


class TestAccumulation:
    def test_a_correct_one_passes(self, contrast):
        assert contrast(accumulation(), compare=TOLERANT).verdict == "equivalent"

    def test_a_mean_over_each_part_does_not(self, contrast):
        finding = only_finding(contrast(accumulation(by_part=True), compare=TOLERANT), "config", 0)
        assert finding.origin[0].source == "(losses / count).backward()"

    def test_fewer_rows_are_other_data(self, contrast):
        assert contrast(accumulation(rows_in_parts=6), compare=TOLERANT).verdict == "diverged"

    def test_another_row_in_a_later_step_is_other_data(self, contrast):
        only_finding(contrast(accumulation(other_row_at=1), compare=TOLERANT), "data", 1)

    @pytest.mark.parametrize(("scale", "verdict"), [(1, "equivalent"), (2, "diverged")])
    def test_gradients_count_with_no_optimizer(self, contrast, scale, verdict):
        def differentiate(in_parts):
            torch.manual_seed(0)
            model, rows = nn.Linear(8, 2), torch.randn(6, 8)
            for part in rows.chunk(3) if in_parts else [rows]:
                (model(part).square().sum() * (scale if in_parts else 1)).backward()

        assert contrast(differentiate, compare=TOLERANT).verdict == verdict


def test_a_renamed_layers_running_statistics_count(contrast):
    def train(is_new):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(8, momentum=0.5 if is_new else 0.1)
        model = nn.Sequential(OrderedDict({"new" if is_new else "old": norm}))
        model(torch.randn(4, 8))
        return model

    assert contrast(train, compare=TOLERANT).verdict == "diverged"
