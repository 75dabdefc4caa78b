"""The kernels of torch.compile: recorded with their lines, with no changed bit, and blamed only when at fault."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from check_support import check, verdicts
from support import evidence, only_finding, script, sources
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config, lowering

import bisect_repro
from bisect_repro.adapters.pytorch.compiling.inductor import private
from bisect_repro.adapters.pytorch.compiling.inductor.launches import Access, Wrapper, access_of, listening
from bisect_repro.trace.events import Kind, Role, Tag
from bisect_repro.trace.reader import Reader

aten = torch.ops.aten


class Squash(nn.Module):
    def __init__(self, scale=0.5, pause=None):
        super().__init__()
        self.scale, self.pause = scale, pause

    def forward(self, hidden):
        if self.pause:
            hidden = self.pause(hidden)
        return torch.tanh(hidden * self.scale)


def train(middle=Squash, compiled=True, rows=(8, 8), **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), middle(), nn.Linear(16, 16))
    run = torch.compile(model, **options) if compiled else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for count in rows:
        optimizer.zero_grad()
        run(torch.randn(count, 16)).square().mean().backward()
        optimizer.step()
    return [weight.detach().clone() for weight in model.parameters()]


def kernels_in(path, step=0):
    with Reader(path) as run:
        return [event.site for event in run.events(step, Kind.CALL) if Tag.COMPILED in event.site.tags]


def test_each_kernel_has_its_line_and_layer_from_a_cold_cache_and_a_warm_one(record):
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        cold = record(train)
    record(train)
    counters.clear()
    warm = record(train)
    assert counters["inductor"]["fxgraph_cache_hit"] == 2
    for path in (cold, warm):
        generated = [site for site in kernels_in(path) if "tanh" in site.op]
        places = [(site.phase, site.module, site.stack[0].source) for site in generated]
        assert places[0] == ("forward", "1", "return torch.tanh(hidden * self.scale)")
        assert places[1][0] == "backward"
        products = [site.module for site in kernels_in(path) if Tag.MATMUL in site.tags]
        assert products == ["0", "2", "2", "2", "0"]
    assert bisect_repro.compare(cold, warm).verdict == "identical"


def test_a_cached_graph_does_not_keep_the_lines_of_an_older_script(record):
    def run_at(line):
        names = {"torch": torch}
        text = "\n" * (line - 2) + "def double(x):\n    return x + x\n"
        exec(compile(text, str(script(text, f"at{line}.py")), "exec"), names)
        torch.compiler.reset()
        torch.compile(names["double"])(torch.ones(4))

    assert [kernels_in(record(run_at, line))[0].stack[0].line for line in (2, 9)] == [2, 9]


def with_a_break():
    return Squash(pause=torch.compiler.disable(lambda hidden: hidden + 1))


@pytest.mark.parametrize(
    "options", [{}, {"middle": with_a_break}, {"rows": (8, 4, 6)}], ids=["plain", "break", "dynamic"]
)
def test_recording_changes_no_bit(record, options):
    results = [train(**options)]
    paths = [record(lambda: results.append(train(**options))) for _ in "ab"]
    assert all(map(torch.equal, results[0], results[1]))
    assert bisect_repro.compare(*paths).verdict == "identical"
    assert any("tanh" in site.op for site in kernels_in(paths[0], step=1))


class Block(nn.Sequential):
    def forward(self, hidden):  # the compiler leaves PyTorch's own containers alone
        return super().forward(hidden)


def test_one_graph_for_several_blocks_names_each(record):
    def by_blocks():
        torch.compiler.reset()
        model = nn.Sequential(*(Block(nn.Linear(16, 16), Squash(), nn.Linear(16, 16)) for _ in range(2)))
        for block in model:
            block.compile()
        model(torch.randn(8, 16, requires_grad=True)).sum().backward()

    with Reader(record(by_blocks)) as run:
        kernels = [event.site for step in run.steps for event in run.events(step, Kind.CALL)]
    assert [site.module for site in kernels if Tag.MATMUL in site.tags and site.op.endswith(".mm")][::4] == [
        "1.2",
        "0.2",
    ]
    assert [site.module for site in kernels if site.op.endswith("addmm")] == ["0.0", "0.2", "1.0", "1.2"]


def test_a_changed_constant_is_named_with_its_line(contrast):
    finding = only_finding(contrast(lambda faulty: train(lambda: Squash(0.25 if faulty else 0.5))), "config", 0)
    assert finding.module == "1"
    assert "is 0.5 in run A and 0.25 in run B" in evidence(finding)
    assert finding.origin[0].source == "return torch.tanh(hidden * self.scale)"


def test_a_difference_at_a_graph_break_is_put_on_its_op(contrast):
    def shifted(faulty):
        train(lambda: Squash(pause=torch.compiler.disable(lambda hidden: torch.empty(16).fill_(1 + faulty) + hidden)))

    finding = only_finding(contrast(shifted), "config", 0)
    assert finding.op == "aten.fill_"
    assert "torch.compiler.disable" in finding.stack[0].source
    assert "runs eagerly, at a graph break" in evidence(finding)


def test_values_from_outside_at_a_graph_break_are_not_put_on_a_kernel(contrast):
    def shifted(faulty):
        shift = torch.frombuffer(bytearray([1 + faulty]), dtype=torch.uint8)
        train(lambda: Squash(pause=torch.compiler.disable(lambda hidden: hidden + shift)))

    finding = only_finding(contrast(shifted), "unexplained", 0)
    assert finding.op == "torch.compile"
    assert "aten.add at" in evidence(finding) and "is already given other values" in evidence(finding)


def test_a_release_with_other_internals_gets_the_whole_call(record, monkeypatch):
    monkeypatch.setattr(private, "draw_chart", lambda *_: [].no_such_name)
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        paths = [record(train) for _ in "ab"]
    report = bisect_repro.compare(*paths)
    assert (report.verdict, kernels_in(paths[0])) == ("identical", [])
    assert any("other internals" in note for note in report.to_dict()["unobserved"])


class TestAgainstEager:
    @pytest.fixture
    def tolerant(self, contrast):
        return lambda middle=Squash: contrast(lambda compiled: train(middle, compiled), compare={"tolerant": True})

    @pytest.fixture
    def miscompile(self, monkeypatch):
        def lower_as(op, other):
            monkeypatch.setitem(lowering.lowerings, op, lowering.lowerings[other])

        with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
            yield lower_as

    def test_rounding_passes(self, tolerant):
        assert tolerant().verdict == "equivalent"

    def test_a_wrong_forward_kernel(self, tolerant, miscompile):
        miscompile(aten.tanh.default, aten.erf.default)
        finding = only_finding(tolerant(), "kernel-choice", 0)
        assert (finding.phase, finding.module, finding.confidence) == ("forward", "1", "possible")
        assert "return torch.tanh(hidden * self.scale)" in sources(finding)

    def test_a_wrong_backward_kernel(self, tolerant, miscompile):
        miscompile(aten.sub.Tensor, aten.add.Tensor)  # as in the derivative of tanh
        finding = only_finding(tolerant(), "kernel-choice", 0)
        assert (finding.phase, finding.module) == ("backward", "1")

    def test_the_compilers_random_numbers(self, tolerant):
        finding = only_finding(
            tolerant(lambda: Squash(pause=lambda hidden: hidden + torch.rand_like(hidden))), "rng", 0
        )
        assert finding.fix == ["torch._inductor.config.fallback_random = True"]
        with config.patch(fallback_random=True):
            assert (
                tolerant(lambda: Squash(pause=lambda hidden: hidden + torch.rand_like(hidden))).verdict == "equivalent"
            )


def test_check_proves_a_wrong_kernel_and_its_reproducer_runs():
    path = Path(__file__).resolve().parents[1] / "programs" / "miscompiled.py"
    status, report = check(
        "--keep-writes", "--against", f"{sys.executable} {path} compiled", "--", sys.executable, path
    )
    assert (status, verdicts(report)) == (1, [("kernel-choice", "proven")])
    (reproducer,) = report["check"]["reproducers"]
    assert "torch.ops.aten.tanh.default(" in Path(reproducer["script"]).read_text()
    alone = subprocess.run([sys.executable, "-I", reproducer["script"]], capture_output=True, text=True, check=True)
    assert "the recorded kernel: relative error" in alone.stdout


def test_the_parameters_of_a_kernel_in_a_narrow_type():
    signature = 'extern "C"  void  kernel(const at::BFloat16* in_ptr0,\n  at::BFloat16* out_ptr0, const int64_t ks0) {}'
    source = f"cpp_0 = async_compile.cpp_pybinding([], {signature!r})\ncpp_0(buf0, buf1, 4)"
    assert Wrapper(source).launches[0].parameters == ["in_ptr0", "out_ptr0", "ks0"]


TRITON_WRAPPER = """
triton_poi_fused_0 = async_compile.triton('triton_poi_fused_0', '''
@triton_heuristics.pointwise(size_hints={'x': 64})
@triton.jit
def triton_poi_fused_0(in_ptr0, out_ptr0, xnumel, XBLOCK : tl.constexpr):
    tl.atomic_add(out_ptr0, tl.load(in_ptr0))
''', device_str='cuda')

def call(arg0_1, buf0):
    return triton_poi_fused_0.run(arg0_1, reinterpret_tensor(buf0, 8), 64, stream=0)
"""


def test_a_triton_launch_is_found_and_passed_on(monkeypatch):
    class Kernel:
        def run(self, *args, **kwargs):
            return args, kwargs

    compiler = type("Compiler", (), {"triton": lambda *_, **__: Kernel()})()
    names = {"async_compile": compiler, "reinterpret_tensor": lambda buffer, _: buffer, "__file__": "wrapper.py"}
    exec(TRITON_WRAPPER, names)
    call, wrapper = names["call"], Wrapper(TRITON_WRAPPER)
    wrapper.apply_to(names)
    (launch,) = wrapper.launches
    assert (launch.name, launch.buffers, launch.adds_atomically) == ("triton_poi_fused_0", ["arg0_1", "buf0", ""], True)
    assert list(map(access_of, launch.parameters[:2])) == [Access.READS, Access.WRITES]
    assert call("x", "y") == (("x", "y", 64), {"stream": 0})
    monkeypatch.setattr(listening, "listener", lambda number, kernel, args, kwargs: (number, args))
    assert call("x", "y") == (0, ("x", "y", 64))


def test_the_unfilled_seed_of_attention_is_no_input_of_its_backward_kernel(record):
    """CPU kernels stand in for CUDA's, which leave a seed and an offset unfilled when there is no dropout."""
    garbage = iter(range(100))

    def forward(query, key, value, *_, **__):
        output, sums = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)
        return output, sums.contiguous(), torch.tensor(next(garbage)), torch.tensor(next(garbage))

    def backward(gradient, query, key, value, _, output, sums, *__, **___):
        arguments = gradient, query, key, value, output, sums, 0.0, False
        return *aten._scaled_dot_product_flash_attention_for_cpu_backward(*arguments), None

    def attend(rows):
        heads = rows.view(1, 32, 2, 8).transpose(1, 2)
        return aten._scaled_dot_product_efficient_attention(heads, heads, heads, None, True)[0]

    def program():
        torch.compiler.reset()
        torch.manual_seed(0)
        torch.compile(attend)(torch.randn(32, 16, requires_grad=True)).square().sum().backward()

    with torch.library._scoped_library("aten", "IMPL") as kernels:
        kernels.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
        kernels.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
        paths = record(program), record(program)

    def inputs_of_backward(path):
        with Reader(path) as run:
            (event,) = [each for each in run.events(0, Kind.CALL) if "attention_backward" in each.site.op]
            return [operand.digest for operand in event.of_role(Role.INPUT)]

    assert inputs_of_backward(paths[0]) == inputs_of_backward(paths[1])
