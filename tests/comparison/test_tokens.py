"""Generation, chunks and packed rows against one forward pass, and `only`."""

import pytest
import torch
from support import evidence, only_finding
from torch import nn
from torch.nn import functional

import bisect_repro
from bisect_repro.errors import UsageError

pytestmark = pytest.mark.quick
TOLERANT = {"tolerant": True}
TOKENS = torch.randint(1, 40, (3, 12), generator=torch.Generator().manual_seed(0))


class Attention(nn.Linear):
    def forward(self, hidden, cache, sees):
        query, key = super().forward(hidden).chunk(2, -1)
        cache.append(key)
        keys = torch.cat(cache, 1)
        causal = torch.ones(len(query[0]), len(keys[0]), dtype=torch.bool).tril(len(keys[0]) - len(query[0]))
        return functional.scaled_dot_product_attention(query, keys, keys, causal if sees is None else causal & sees)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(40, 16), nn.Embedding(40, 16)
        self.attention, self.head = Attention(16, 32), nn.Linear(16, 40)

    @torch.no_grad()
    def forward(self, ids, cache=None, positions=None, sees=None):
        cache = [] if cache is None else cache
        if positions is None:
            positions = torch.arange(ids.shape[1]) + sum(len(keys[0]) for keys in cache)
        hidden = self.words(ids) + self.places(positions)
        return self.head(hidden + self.attention(hidden, cache, sees))


class Cache(list):
    """As a library's cache is, it is no tensor among the arguments."""


def in_pieces(sizes, spoil=lambda cache: None, **given):
    def run(model):
        cache = Cache()
        for piece in TOKENS[:, : sum(sizes)].split(sizes, 1):
            model(piece, cache, **given if cache else {})
            spoil(cache)

    return run


def packed(restarts=True, apart=True):
    def run(model):
        which = torch.arange(3).repeat_interleave(12)
        positions = torch.arange(12).repeat(3) if restarts else None
        model(TOKENS.view(1, -1), positions=positions, sees=which == which[:, None] if apart else None)

    return run


def without_a_cache(model):
    for length in range(4, 12):
        model(TOKENS[:, :length])


def against_a_pass(run):
    return lambda is_whole: Model()(TOKENS) if is_whole else run(Model())


DECODING = [4] + [1] * 7


@pytest.mark.parametrize("budget", [2**20, 2**13])
@pytest.mark.parametrize("run", [in_pieces(DECODING), in_pieces([5, 5, 2]), packed(), without_a_cache])
def test_the_same_tokens_in_other_calls_pass(contrast, run, budget):
    report = contrast(against_a_pass(run), compare=TOLERANT, budget=budget)
    assert report.verdict == "equivalent", str(report)
    tokens = report.to_dict()["tolerance"]["tokens"]
    assert {(each["sequence"], each["position"]) for each in tokens} >= {
        (row, at) for row in range(3) for at in range(11)
    }


def forget_the_fourth(cache):
    if len(cache) == 4:
        cache[-1] = cache[-2]


@pytest.mark.parametrize(
    ("run", "cause", "layer", "said"),
    [
        (in_pieces(DECODING, positions=torch.tensor([4])), "data", "places", "Run A gives that token position 4"),
        (in_pieces(DECODING, forget_the_fourth), "state-reuse", "attention", "at position 7 of sequence 0"),
        (packed(apart=False), "data", "attention", "a packed sequence sees the one before it"),
        (packed(restarts=False), "data", "places", "the same tokens get other positions"),
    ],
)
def test_a_fault_is_named_with_its_layer(contrast, run, cause, layer, said):
    finding = only_finding(contrast(against_a_pass(run), compare=TOLERANT), cause)
    assert (finding.module, finding.confidence) == (layer, "likely")
    assert said in evidence(finding)


def test_the_gap_is_that_of_the_next_tokens_log_probability(contrast, tmp_path):
    report = contrast(against_a_pass(in_pieces(DECODING, forget_the_fourth)), compare=TOLERANT)
    model, scores = Model(), []
    model.register_forward_hook(lambda *arguments: scores.append(arguments[2]))
    in_pieces(DECODING, forget_the_fourth)(model)
    generated, whole = torch.cat(scores, 1).log_softmax(-1), model(TOKENS)[:, :11].log_softmax(-1)
    expected = (whole - generated).gather(-1, TOKENS[:, 1:, None]).flatten().tolist()
    assert [each["gap"] for each in report.to_dict()["tolerance"]["tokens"]] == pytest.approx(expected, abs=1e-5)
    report.save(tmp_path / "report.html")
    assert "Token by token" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("spoil", "verdict"), [(lambda cache: None, "equivalent"), (forget_the_fourth, "diverged")])
def test_one_run_that_generates_and_then_scores(record, spoil, verdict):
    def run():
        model = Model()
        in_pieces(DECODING, spoil)(model)
        model(TOKENS)

    assert bisect_repro.compare(record(run), tolerant=True).verdict == verdict


class Padded(Model):
    def forward(self, ids, cache=None, mask=None, kept=None):
        is_real = torch.ones(1, 1, dtype=torch.bool) if mask is None else mask[:, None].bool()
        positions = None if mask is None else (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        scores = super().forward(ids, cache, positions, is_real)
        return scores if kept is None else scores[:, kept]


@pytest.mark.parametrize(("masks", "verdict"), [(True, "equivalent"), (False, "diverged")])
def test_a_row_is_compared_though_only_the_generation_masks_its_padding(record, masks, verdict):
    ids = TOKENS.clone()
    ids[0, :2] = 0

    def run():
        model, cache, end = Padded(), Cache(), 0
        for piece in ids[:, :11].split(DECODING, 1):
            end += piece.shape[1]
            model(piece, cache, mask=ids[:, :end].sign())
        model(ids, mask=ids.sign() if masks else None)

    assert bisect_repro.compare(record(run), tolerant=True).verdict == verdict


def test_scores_are_paired_by_the_positions_that_the_call_lists(contrast):
    report = contrast(lambda whole: Padded()(TOKENS, kept=None if whole else torch.tensor([4, 5])), compare=TOLERANT)
    assert report.verdict == "equivalent", str(report)


@pytest.mark.parametrize(("scale", "verdict"), [(1, "equivalent"), (2, "incomplete")])
def test_an_evaluation_on_other_rows_is_no_agreement(contrast, scale, verdict):
    def train(in_parts):
        torch.manual_seed(0)
        model, rows = nn.Sequential(nn.Linear(4, 2)), torch.rand(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for part in rows.chunk(1 + in_parts):
            model(part).sum().backward()
        optimizer.step()
        with torch.no_grad():
            model(rows[:3] * (scale if in_parts else 1))

    assert contrast(train, compare=TOLERANT).verdict == verdict


def test_one_run_that_only_scores_is_no_pass(record):
    assert bisect_repro.compare(record(lambda: Model()(TOKENS)), tolerant=True).verdict == "incomplete"


def test_a_near_tie_in_a_generation_is_no_fault(contrast):
    def generate(is_tipped):
        model, cache, ids = Model(), Cache(), TOKENS[:1, :4]
        model.head.weight.data[1:3], model.head.bias.data[1:3] = 0, 9
        model.head.bias.data[2] += 2e-6 * is_tipped
        for _ in range(4):
            ids = model(ids, cache)[:, -1:].argmax(-1)

    report = contrast(generate, compare=TOLERANT)
    assert (report.verdict, "It is a near-tie" in report.to_dict()["missing"][0]["text"]) == ("incomplete", True)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.experts = nn.Identity(), nn.Parameter(torch.randn(4, 4))

    def forward(self, rows):
        return self.experts[self.gate(rows * (1 + 1e-6 * len(rows) * torch.arange(4))).argmax(-1)]


def test_a_near_tie_in_a_router_is_told_from_a_fault(contrast):
    rows = torch.rand(8, 4, generator=torch.Generator().manual_seed(0))
    rows[5] = torch.tensor([1 + 6e-6, 1, 0, 0])
    report = contrast(lambda at_once: [Router()(part) for part in rows.chunk(1 if at_once else 2)], compare=TOLERANT)
    assert "near-tie" in evidence(only_finding(report, "kernel-choice"))


@pytest.mark.parametrize(("shift", "verdict"), [(0, "equivalent"), (1, "diverged")])
def test_only_compares_a_tensor_whatever_its_step(shift, verdict):
    for name, calls in (("a.h5", 1), ("b.h5", 3)):
        with bisect_repro.capture(name) as run:
            model = Model()
            for length in range(calls):
                model(TOKENS[:, : length + calls])
            run.record("hidden", torch.ones(4) + shift * calls)
    assert bisect_repro.compare("a.h5", "b.h5", only=["hidden"]).verdict == verdict
    with pytest.raises(UsageError, match=r"called 'hiden'\. It has .*hidden"):
        bisect_repro.compare("a.h5", "b.h5", only=["hiden"])
