"""`check --tolerant --against` blames each layer that adds more than rounding, and no other."""

import json
import shlex
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, run, script

from bisect_repro.adapters.pytorch.ops.coarse import with_fewer_bits

BLOCKS = ROOT / "fixtures" / "grafts" / "blocks.py"


def check(first, second, *options):
    commands = [[sys.executable, *map(str, command)] for command in (first, second)]
    done = run("check", "--tolerant", "--json", *options, "--against", shlex.join(commands[1]), "--", *commands[0])
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def check_blocks(changes, *options, in_both=""):
    return check([BLOCKS, *in_both.split()], [BLOCKS, *in_both.split(), *changes.split()], "--keep-writes", *options)


def blamed(report):
    return [(each["module"], each["phase"], each["cause"], each["confidence"]) for each in report["findings"]]


def told(finding):
    return " ".join([finding["summary"], *finding["evidence"]])


def test_one_run_finds_every_fault_and_blames_no_layer_for_what_it_inherits():
    changes = ["epsilon", "activation", "backward", "scale", "weight", "mode", "loss"]
    status, report = check(
        [BLOCKS, "clip"], [BLOCKS, "clip", *changes], "--folder", "runs", "--report", "report.html", "--bundle", "b.zip"
    )
    assert (status, report["check"]["runs"]) == (1, 5)
    assert blamed(report) == [
        ("0.norm", "forward", "config", "proven"),
        ("1.activation", "forward", "control-flow", "proven"),
        ("4", "forward", "config", "proven"),
        ("5.up", "forward", "config", "proven"),
        ("5.drop", "forward", "config", "proven"),
        (None, "forward", "control-flow", "proven"),
        ("2.activation", "backward", "config", "proven"),
    ]
    epsilon, activation, scale, weight, mode, _, backward = report["findings"]
    assert "1e-05 in run A and 0.01 in run B" in told(epsilon) and "The same goes for 3.norm." in told(epsilon)
    assert "Only run A runs aten.gelu. Only run B runs aten.silu." in told(activation)
    assert "0.5 in run A and 0.515 in run B" in told(scale) and "self.scale" in scale["stack"][0]["source"]
    assert "the parameter 5.up.weight" in told(weight)
    assert "train in run A and eval in run B" in told(mode)
    assert "gradient * values**2" in backward["stack"][0]["source"]
    assert "explain the whole gap in step 0" in report["check"]["notes"][0]
    assert "5.drop" in Path("report.html").read_text().partition('id="ranking"')[2]
    assert not list(Path("runs").glob("grafts*"))


@pytest.mark.parametrize("narrow_type", ["bfloat16", "float16"])
def test_a_clean_run_in_a_narrow_type_passes(narrow_type):
    status, report = check_blocks(narrow_type, in_both="clip")
    assert (status, report["verdict"]) == (0, "equivalent")
    layers = report["tolerance"]["layers"]
    assert layers and all(0 < layer["error"] < layer["limit"] for layer in layers)


def test_a_small_fault_is_found_among_the_rounding_of_bfloat16_and_recomputed_layers():
    status, report = check_blocks("bfloat16 checkpoint scale")
    assert (status, blamed(report)) == (1, [("4", "forward", "config", "proven")])


def test_a_fault_that_begins_later_is_grafted_in_its_own_step():
    status, report = check_blocks("later")
    assert (status, blamed(report)) == (1, [("1.norm", "forward", "control-flow", "proven")])
    assert report["findings"][0]["step"] == 3


def test_weights_that_move_apart_are_put_down_to_the_update():
    status, report = check_blocks("bfloat16 shrink", "--max-steps", "2")
    assert (status, blamed(report)) == (1, [(None, "optimizer", "config", "likely")])


def test_beyond_the_budget_the_outer_layers_are_grafted():
    _, report = check_blocks("activation", "--budget", "300kB", "--max-steps", "1")
    assert blamed(report) == [("1.activation", "forward", "control-flow", "proven")]
    assert "only the layers down to depth 1" in report["check"]["notes"][0]


def test_chance_is_not_measured_as_rounding():
    path = script("import torch\ntorch.nn.Linear(64, 64)(torch.ones(4, 64))")
    status, report = check([path], [path, "again"], "--keep-writes")
    assert status == 1
    assert [(each["cause"], each["confidence"]) for each in report["findings"]] == [("rng", "proven")]


REFACTOR = """
    import sys, torch
    from torch import nn

    class Scaled(nn.Linear):
        def forward(self, values):
            return super().forward(values) * 0.25

    class Shifted(nn.Linear):
        def forward(self, values):
            return super().forward(values) - 1

    class Before(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.o, self.p = (nn.Linear(16, 16) for _ in range(4))
            self.act, self.head, self.scores = nn.GELU(), nn.Linear(16, 4), nn.Linear(16, 16)

        def forward(self, x):
            x = self.scores(x).softmax(-1)
            return self.head(self.act(self.p(self.o(self.q(x) * self.k(x)) * 0.25)))

    class After(nn.Module):
        def __init__(self, old):
            super().__init__()
            self.qk, self.mix, self.project, self.last = nn.Linear(16, 32), Scaled(16, 16), old.p, old.head
            self.qk.load_state_dict({k: torch.cat([v, old.k.state_dict()[k]]) for k, v in old.q.state_dict().items()})
            self.mix.load_state_dict(old.o.state_dict())
            self.gate, self.scores = nn.SiLU(), Shifted(16, 16)
            self.scores.load_state_dict(old.scores.state_dict())

        def forward(self, x):
            q, k = self.qk(self.scores(x).softmax(-1)).chunk(2, -1)
            return self.last(self.gate(self.project(self.mix(q * k))))

    torch.manual_seed(0)
    inputs, model = torch.randn(32, 16), Before()
    model = After(model) if "after" in sys.argv else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(inputs).square().mean().backward()
    optimizer.step()
"""


def test_a_refactor_may_fuse_and_rename_layers_move_a_constant_and_shift_scores():
    path = script(REFACTOR)
    status, report = check([path], [path, "after"], "--keep-writes")
    assert (status, blamed(report)) == (1, [("gate", "forward", "control-flow", "proven")])
    assert "In run B that layer is gate." in told(report["findings"][0])


PORT = """
    import sys
    import numpy as np

    draws = np.random.default_rng(0)
    batch, *kernels = (draws.normal(size=(16, 16)).astype("float32") / 4 for _ in range(4))
    if "jax" in sys.argv:
        import flax.linen as nn
        import jax

        class Port(nn.Module):
            @nn.compact
            def __call__(self, x):
                x = nn.LayerNorm(1e-3, use_bias=False, use_scale=False)(nn.Dense(16, use_bias=False)(x))
                x = nn.Dense(16, use_bias=False)(x)
                return nn.Dense(16, use_bias=False)(nn.RMSNorm(1e-5, use_scale=False)(x))

        weights = {f"Dense_{number}": {"kernel": kernel} for number, kernel in enumerate(kernels)}
        print(jax.jit(Port().apply)({"params": weights}, batch).sum())
    else:
        import torch
        from torch import nn

        first, second, third = (nn.Linear(16, 16, bias=False) for _ in kernels)
        for layer, kernel in zip((first, second, third), kernels):
            layer.weight.data = torch.tensor(kernel.T)
        print(nn.Sequential(first, nn.LayerNorm(16), second, nn.LayerNorm(16), third)(torch.tensor(batch)).sum().item())
"""


def test_a_port_to_jax_gives_its_tensors_to_the_original():
    path = script(PORT)
    status, report = check([path], [path, "jax"], "--keep-writes")
    assert status == 1
    assert {layer["layer"] for layer in report["tolerance"]["layers"] if layer["too_large"]} == {"1", "3"}
    assert {each["confidence"] for each in report["findings"]} == {"proven"}
    assert all(name in " ".join(map(told, report["findings"])) for name in ("LayerNorm_0", "RMSNorm_0"))


COMPILED = """
    import sys, torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.first, self.shared, self.relu, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)
            self.scale = scale

        def forward(self, x):
            x = self.relu(self.shared(self.relu(self.shared(self.relu(self.first(x))))))
            return self.last(x * self.scale)

    torch.manual_seed(0)
    model = torch.compile(Net(1.1)) if "compile" in sys.argv else Net(1.0)
    model(torch.randn(16, 8)).square().mean().backward()
"""


def test_a_compiled_run_gives_its_tensors_and_a_layer_that_runs_thrice_is_not_blamed():
    path = script(COMPILED)
    status, report = check([path], [path, "compile"], "--keep-writes")
    assert (status, [each["phase"] for each in report["findings"]]) == (1, ["forward"])
    assert not {layer["layer"] for layer in report["tolerance"]["layers"] if layer["too_large"]} & {"relu", "shared"}


EXPORT = """
    import sys, torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.GELU(), nn.Linear(16, 16)).eval()
    inputs = torch.randn(2, 4, 16)
    if "int8" in sys.argv:
        import onnxruntime.quantization

        torch.onnx.export(model, (inputs,), "model.onnx", input_names=["x"], dynamo=False)
        onnxruntime.quantization.quantize_dynamic("model.onnx", "small.onnx")
        onnxruntime.InferenceSession("small.onnx").run(None, {"x": inputs.numpy()})
    else:
        model(inputs)
"""


def test_each_quantised_layer_of_an_export_is_measured():
    path = script(EXPORT)
    status, report = check([path], [path, "int8"], "--keep-writes")
    assert (status, blamed(report)) == (1, [("0", "forward", "precision", "proven")])
    assert {layer["layer"] for layer in report["tolerance"]["layers"] if layer["too_large"]} == {"0", "3"}


OUTLIER = """
    import sys, torch
    from torch import nn

    class Residual(nn.Linear):
        def forward(self, values):
            return values + self.inner(values)

    torch.manual_seed(0)
    model = Residual(1, 1)
    model.inner = nn.Linear(64, 64)
    model.inner.weight.data[0] = 0
    model.inner.bias.data[0] = 1027  # bfloat16 rounds it to 1024, which one bit less leaves as it is
    with torch.autocast("cpu", enabled="bfloat16" in sys.argv), torch.no_grad():
        model(torch.randn(4, 64))
"""


def test_the_rounding_of_an_outlier_is_no_fault():
    path = script(OUTLIER)
    status, report = check([path], [path, "bfloat16"], "--keep-writes")
    assert (status, report["findings"]) == (0, [])


ROUTED = """
    import sys, torch
    from torch import nn

    class Router(nn.Linear):
        def forward(self, values):
            scores, picks = super().forward(values).max(-1)
            return scores.sigmoid(), picks

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = Router(16, 2), nn.Embedding(2, 16)

        def forward(self, values):
            share, picks = self.router(values)
            return self.experts(picks) * share[:, None]

    torch.manual_seed(0)
    model, inputs = Experts(), torch.ones(32, 16)
    # The first score is the larger for every row but one, and for that one only in float32.
    model.router.weight.data = torch.eye(2, 16) * 1.5
    model.router.bias.data.zero_()
    inputs[:, 0] = 2.1
    inputs[0, :2] = torch.tensor([1.1, 1.1001])
    with torch.autocast("cpu", enabled="bfloat16" in sys.argv), torch.no_grad():
        model(inputs)
"""


def test_a_router_that_tips_at_a_near_tie_is_no_fault():
    path = script(ROUTED)
    status, report = check([path], [path, "bfloat16"], "--keep-writes")
    assert (status, report["findings"]) == (0, [])
    assert "got the other's picks" in report["check"]["notes"][-1]


@pytest.mark.quick
@pytest.mark.parametrize("options", [["--tolerant"], ["--budget", "1GB"], ["--rtol", "-1", "--against", "true"]])
def test_options_that_do_not_fit_are_refused(options):
    done = run("check", *options, "--", "true")
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert options[0].lstrip("-") in done.stderr


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_fewer_bits_keep_order_and_special_values_and_move_each_by_one_place_at_most(dtype):
    limits = torch.finfo(dtype)
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0), dtype=torch.float64).to(dtype).sort().values
    rounded = with_fewer_bits(values, 1)
    assert torch.equal(rounded, rounded.sort().values) and torch.equal(with_fewer_bits(rounded, 1), rounded)
    assert 400 < (rounded != values).sum() < 600
    assert ((rounded - values).abs() <= limits.eps * values.abs()).all()
    special = torch.tensor([0.5, 0.0, 1.0, limits.min, limits.max, torch.inf, torch.nan], dtype=dtype)
    torch.testing.assert_close(with_fewer_bits(special, 1), special, rtol=0, atol=0, equal_nan=True)
