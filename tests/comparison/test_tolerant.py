import numpy as np
import pytest
import torch
from support import batch, evidence, fit, only_finding, update
from torch import nn

import bisect_repro
from bisect_repro.comparison.measure import gap_between, gap_between_sketches
from bisect_repro.errors import UsageError
from bisect_repro.reports.phrases import tolerance_lines
from bisect_repro.trace.sketch import sketch

pytestmark = pytest.mark.quick

TOLERANT = {"tolerant": True}


class Rounding(nn.Linear):
    """The same arithmetic in another order, as on another device."""

    reorder = False

    def forward(self, inputs):
        if self.reorder:
            return (inputs.flip(1)[:, None] * self.weight.flip(1)).sum(2) + self.bias
        return super().forward(inputs)


def network(reorder, eps=1e-5, width=32):
    model = nn.Sequential(
        Rounding(8, width), nn.Tanh(), nn.LayerNorm(width, eps), Rounding(width, width), nn.Tanh(), Rounding(width, 2)
    )
    for layer in model:
        layer.reorder = reorder
    return model


@pytest.mark.parametrize("budget", ["128MB", 0])
def test_rounding_passes_and_the_smallest_tolerance_is_the_smallest(record, budget):
    paths = [
        record(lambda reorder=reorder: fit(build=lambda: network(reorder)), budget=budget) for reorder in (False, True)
    ]

    report = bisect_repro.compare(*paths, tolerant=True)

    tolerance = report.to_dict()["tolerance"]
    assert (bisect_repro.compare(*paths).verdict, report.verdict) == ("diverged", "equivalent")
    assert tolerance["first_bit_difference"]["module"] == "0"
    assert (tolerance["tensors_estimated"] > 3) == (budget == 0)  # the last weights always have only sketches
    assert bisect_repro.compare(*paths, rtol=tolerance["smallest_passing_rtol"]).verdict == "equivalent"
    assert bisect_repro.compare(*paths, rtol=tolerance["smallest_passing_rtol"] * 0.8).verdict == "diverged"
    assert bisect_repro.compare(*paths, rtol=0, atol=1e-3).verdict == "equivalent"


@pytest.mark.parametrize(("level", "cause"), [("ops", "config"), ("layers", "unexplained")])
@pytest.mark.parametrize("budget", ["128MB", 0])
def test_a_wrong_constant_is_a_jump_at_its_layer(contrast, level, cause, budget):
    report = contrast(
        lambda faulty: fit(build=lambda: network(faulty, 1e-2 if faulty else 1e-5)),
        compare=TOLERANT,
        level=level,
        budget=budget,
    )

    finding = only_finding(report, cause, 0)
    assert (finding.module, report.to_dict()["tolerance"]["pattern"]) == ("2", "jump")
    assert ("estimated" in evidence(finding)) == (budget == 0)


def test_a_learning_rate_is_found_beneath_rounding(contrast):
    def train(faulty):
        fit(
            build=lambda: network(faulty),
            optimize=lambda parameters: torch.optim.SGD(parameters, lr=0.1 + 0.1 * faulty),
        )

    assert "learning rate" in only_finding(contrast(train, compare=TOLERANT), "config").summary


def test_amplified_rounding_reads_differently_from_a_jump(contrast):
    def train(faulty):
        torch.manual_seed(0)
        model = network(faulty)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.5)
        for step in range(80):
            update(model, optimizer, *batch(step))

    report = contrast(train, compare=TOLERANT, level="layers")

    tolerance = report.to_dict()["tolerance"]
    assert (report.verdict, tolerance["pattern"]) == ("diverged", "amplified")
    assert tolerance["first_too_large"]["step"] > 2
    assert tolerance["growth_per_step"] > 1
    assert "slowly amplifies" in evidence(report.findings[0])
    for growth, shown in {1.0004: "1.0004", 1.00712: "1.007", 1.234: "1.23"}.items():
        assert f"Growth: {shown} times per step" in tolerance_lines(tolerance | {"growth_per_step": growth})


@pytest.mark.parametrize("level", ["ops", "layers"])
@pytest.mark.parametrize("rounds_otherwise", [False, True])
def test_another_weight_decay_is_not_called_rounding(contrast, level, rounds_otherwise):
    def train(faulty):
        fit(
            30,
            build=lambda: network(faulty and rounds_otherwise),
            optimize=lambda parameters: torch.optim.SGD(parameters, lr=0.1, weight_decay=1e-4 * (1 + faulty)),
        )

    report = contrast(train, compare=TOLERANT, level=level)

    finding = only_finding(report, "config")
    assert report.to_dict()["tolerance"]["pattern"] == "amplified"
    assert finding.summary.startswith("the runs differ in weight_decay")
    assert finding.confidence == ("possible" if rounds_otherwise else "likely")
    assert "is 0.0001 in run A and 0.0002 in run B" in evidence(finding)
    assert "amplified rounding" not in str(report)


@pytest.mark.parametrize("budget", ["128MB", 0])
def test_nan_in_one_run(contrast, budget):
    def train(faulty):
        fit(
            build=lambda: network(faulty),
            prepare=lambda step, inputs: inputs / torch.tensor(float(not (faulty and step == 2))),
        )

    tolerance = contrast(train, compare=TOLERANT, budget=budget).to_dict()["tolerance"]

    assert (tolerance["first_not_finite"]["step"], tolerance["first_not_finite"]["not_finite"]) == (2, "B")
    assert tolerance["smallest_passing_rtol"] is None


def test_limits_follow_the_coarsest_dtype(record):
    def train(short):
        with torch.autocast("cpu", torch.bfloat16, enabled=short, cache_enabled=False):
            fit(2, build=lambda: network(False))

    paths = record(train, False), record(train, True)
    assert bisect_repro.compare(*paths, tolerant=True).verdict == "equivalent"
    assert bisect_repro.compare(*paths, rtol=1e-4).verdict == "diverged"


def test_a_gradient_that_is_pure_rounding_does_not_fail(contrast):
    def build(reorder):
        model = nn.Sequential(Rounding(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 2))
        model[0].reorder = reorder
        nn.init.ones_(model[0].bias)
        return model

    assert contrast(lambda faulty: fit(build=lambda: build(faulty)), compare=TOLERANT).verdict == "equivalent"


def test_sketches_that_infinities_have_drowned_measure_nothing():
    def masked_logits(sign):
        with bisect_repro.capture(path := f"{sign}.h5", budget=0) as run:
            logits = sign * np.arange(1.0, 4001.0)
            logits[::2] = -np.inf
            run.record("logits", logits)
        return path

    report = bisect_repro.compare(masked_logits(1), masked_logits(-1), **TOLERANT)
    assert report.verdict == "incomplete" and "has NaNs or infinities in both" in " ".join(str(report).split())


@pytest.mark.parametrize("limit", [-1.0, float("nan"), float("inf")])
def test_a_limit_must_be_a_number(limit):
    with pytest.raises(UsageError, match="rtol"):
        bisect_repro.compare("a.h5", "b.h5", rtol=limit)


SHAPES_OF_ERROR = {
    "everywhere": lambda noise: noise,
    "one row": lambda noise: noise * (np.arange(len(noise)) == 3)[:, None],
    "one column": lambda noise: noise * (np.arange(noise.shape[1]) == 5),
    "one value": lambda noise: noise * (noise == noise.max()),
    "a constant": lambda noise: np.ones_like(noise),
    "rank one": lambda noise: noise[:, :1] * noise[:1],
}


@pytest.mark.parametrize("kind", SHAPES_OF_ERROR)
@pytest.mark.parametrize("shape", [(16, 64), (64, 768), (300, 1000), (2048, 33)])
def test_sketches_estimate_the_error_within_a_factor_of_three(kind, shape):
    generator = np.random.default_rng(0)
    for relative in (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1):
        values = generator.normal(0.5, 1, shape).astype("float32")
        error = SHAPES_OF_ERROR[kind](generator.normal(size=shape))
        changed = (values + error * relative * np.linalg.norm(values) / np.linalg.norm(error)).astype("float32")

        estimate = gap_between_sketches(sketch(values), sketch(changed), values.size).relative

        assert 1 / 3 < estimate / gap_between(values, changed).relative < 3


def test_ulps_count_across_zero():
    tiny = np.float32(1e-45)
    assert gap_between(np.array([-tiny]), np.array([tiny + tiny])).max_ulp == 3
    assert gap_between(np.array([0.0]), np.array([-0.0])).differing == 1


def in_a_narrow_type(dtype, steps=3):
    """A deep network of ReLUs, whose gradients pass the fixed limit though no layer adds more than rounding."""

    def train(is_narrow):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 64), *(nn.Sequential(nn.ReLU(), nn.Linear(64, 64)) for _ in range(8)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=is_narrow and dtype is torch.float16)
        for step in range(steps):
            with torch.autocast("cpu", dtype, enabled=is_narrow):
                loss = nn.functional.cross_entropy(model(batch(step, 64)[0]), batch(step, 64)[1])
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    return train


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 5e-2), (torch.float16, 1e-2)])
def test_an_error_that_a_gradient_only_inherits_passes_unless_the_limit_is_the_users(contrast, dtype, limit):
    report = contrast(in_a_narrow_type(dtype), compare=TOLERANT)
    assert report.verdict == "equivalent", report
    assert limit < report.to_dict()["tolerance"]["largest"]["error"] < 0.5
    assert contrast(in_a_narrow_type(dtype), compare={"rtol": limit}).verdict == "diverged"


def test_quantisation_is_named_and_only_quantised_layers_are_ranked(contrast):
    def predict(is_quantised):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 2)).eval()
        if is_quantised:
            model = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
        model(batch(0)[0])

    assert only_finding(contrast(predict), "precision").summary == "run B is quantised"
    report = contrast(predict, compare=TOLERANT)
    assert only_finding(report, "precision").module == "0"
    assert {layer["layer"] for layer in report.to_dict()["tolerance"]["layers"]} <= {"0", "3"}
    assert "################  0" in str(report) or "################  3" in str(report)


def test_no_sentence_blames_training_before_an_update_or_rounding_for_a_shape(contrast):
    def deep(reorder):
        torch.manual_seed(0)
        layers = [Rounding(8, 8) for _ in range(80)]
        for layer in layers:
            layer.reorder, layer.weight.data = reorder, torch.randn(8, 8)
        nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers))(batch(0, 200)[0])

    assert "depth slowly amplifies" in evidence(contrast(deep, compare=TOLERANT).findings[0])
    wider = contrast(pooled, compare=TOLERANT)
    assert wider.verdict == "diverged" and "too large for rounding" not in evidence(wider.findings[0])


def pooled(is_wider):
    torch.manual_seed(0)
    nn.Sequential(nn.Linear(8, 16), nn.AdaptiveAvgPool1d(4 + is_wider))(batch(0)[0])


def test_one_capture_named_twice_is_refused(record):
    path = record(fit)
    with pytest.raises(UsageError, match="are the same file"):
        bisect_repro.compare(path, path, tolerant=True)
