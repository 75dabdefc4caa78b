"""Recording changes no bit of the run."""

import functools
import random
import warnings

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from support import batch, fit, mlp, update
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import bisect_repro
from bisect_repro.trace.reader import Reader


def bits(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).tolist()


def outcome(work):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    result = work()
    tensors = result.state_dict().values() if isinstance(result, nn.Module) else result
    return [*map(bits, tensors)], torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    optimizer = torch.optim.AdamW(layer.parameters())
    for _ in range(2):
        layer(torch.randn(3, 5, 16) * random.random() + np.random.rand()).square().mean().backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
        optimizer.step()
    with torch.no_grad():
        fast = layer.eval()(torch.randn(3, 5, 16))
    with torch.inference_mode():
        return [*layer.parameters(), fast, layer(torch.randn(3, 5, 16))]


def convolution_and_lstm():
    convolution = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    lstm = nn.LSTM(9, 7, 2, dropout=0.3, bidirectional=True)
    lstm(convolution(torch.randn(4, 3, 8, 8)).flatten(2))[0].sum().backward()
    return [parameter.grad for parameter in (*convolution.parameters(), *lstm.parameters())]


def ops_that_notice_a_mode():
    values, square = torch.randn(7, 9, requires_grad=True), torch.randn(40, 40)
    (values.prod() + values.prod(1).sum() + values.cumprod(1).sum()).backward()
    with torch.no_grad():
        spectra = torch.linalg.svdvals(square), torch.linalg.eigvalsh(square + square.T), torch.linalg.eigvals(square)
        return [values.grad, *spectra, torch.linalg.matrix_norm(square, "nuc")]


def ctc_loss():
    scores = torch.randn(12, 3, 5, requires_grad=True)
    lengths = torch.tensor([12, 10, 9]), torch.tensor([4, 3, 2])
    loss = nn.functional.ctc_loss(scores.log_softmax(2), torch.randint(1, 5, (3, 4)), *lengths)
    loss.backward()
    return [loss, scores.grad]


def checkpointing_and_second_derivatives():
    model, inputs = mlp(), torch.randn(4, 8, requires_grad=True)
    for reentrant in (True, False):
        checkpoint(model, inputs, use_reentrant=reentrant).sum().backward()
    (gradient,) = torch.autograd.grad(model(inputs).tanh().sum(), inputs, create_graph=True)
    gradient.square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def closure():
    model = mlp(0)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def evaluate():
        optimizer.zero_grad()
        loss = model(batch(0)[0]).square().mean()
        loss.backward()
        return loss

    optimizer.step(evaluate)
    return model


def autocast():
    with torch.autocast("cpu", torch.bfloat16):
        return fit()


def transforms():
    model = mlp(0.0)
    each = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(torch.randn(5, 8))
    return [each, torch.fx.symbolic_trace(model)(each)]


def torchscript():
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this release has no TorchScript")
    model, inputs = mlp(0.0), torch.randn(5, 8)
    with warnings.catch_warnings(action="ignore"):
        traced, scripted = torch.jit.trace(model, torch.randn(2, 8)), torch.jit.script(model)
    return [traced(inputs), scripted(inputs)]


def sparse_gradients():
    table, bags = nn.Embedding(20, 4, sparse=True), nn.EmbeddingBag(20, 4)
    optimizer = torch.optim.SparseAdam(table.parameters())
    (table(torch.randint(20, (9,))).sum() + bags(torch.randint(20, (3, 4))).sum()).backward()
    optimizer.step()
    return [table.weight, bags.weight.grad]


def lazy_and_default_device():
    with torch.device("cpu"):
        return fit(
            build=lambda: nn.Sequential(nn.LazyLinear(4), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)))
        )


WORK = [
    fit,
    transformer,
    convolution_and_lstm,
    ops_that_notice_a_mode,
    ctc_loss,
    checkpointing_and_second_derivatives,
    closure,
    autocast,
    transforms,
    torchscript,
    sparse_gradients,
    lazy_and_default_device,
]


@pytest.mark.parametrize("level", ["ops", "layers", "steps"])
@pytest.mark.parametrize("work", WORK)
def test_same_bits_and_generator_states(work, level):
    outcome(work)  # TorchScript draws from the generator the first time it is used
    plain = outcome(work)
    for path in ("a.h5", "b.h5"):
        with bisect_repro.capture(path, level=level):
            assert outcome(work) == plain
    report = bisect_repro.compare("a.h5", "b.h5")
    assert report.verdict == "identical", str(report)


class Graphs:
    """A compiler back end that keeps each graph it is given."""

    def __init__(self):
        self.seen = []

    def __call__(self, graph, _):
        self.seen.append([str(node.target) for node in graph.graph.nodes])
        return graph


def compiled_module(backend):
    model = mlp()
    fit(build=lambda: torch.compile(model, backend=backend))
    return model


class Net(nn.Module):
    """Unlike a `Sequential` it has no length, so once compiled it raises when it is tested for truth."""

    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, inputs):
        return self.layers(inputs)


def compiled_class(backend):
    model = Net()
    fit(build=lambda: torch.compile(model, backend=backend))
    return model


def compiled_in_place(backend):
    model = mlp()
    model.compile(backend=backend)
    return fit(build=lambda: model)


def compiled_step(backend):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend=backend)
    def step(inputs, labels):
        return update(model, optimizer, inputs * random.random(), labels)

    for number in range(3):
        step(*batch(number))
    return model


def compiled_with_a_generator(backend):
    model, generator = mlp(), random.Random(0)
    scaled = torch.compile(lambda inputs: model(inputs + 1) * generator.uniform(1, 2), backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in range(4):
        update(scaled, optimizer, *batch(number))
    return model


COMPILED_WORK = [compiled_module, compiled_class, compiled_in_place, compiled_step, compiled_with_a_generator]


@pytest.mark.parametrize("work", COMPILED_WORK)
def test_the_compiler_sees_the_same_graphs(work):
    def compile_and_run():
        torch.compiler.reset()
        graphs = Graphs()
        return outcome(lambda: work(graphs)), graphs.seen

    plain = compile_and_run()
    with bisect_repro.capture("a.h5"):
        assert compile_and_run() == plain
    with Reader("a.h5") as capture:
        assert (capture.ending["status"], capture.last_step) == ("complete", 3 if work is compiled_step else 4)


def imported_by_name():
    from random import uniform

    return lambda: uniform(1, 2)


def from_numpy_by_name():
    from numpy.random import rand

    return lambda: torch.as_tensor(rand(3))  # the compiler draws these from PyTorch's generator


def kept_in_a_container():
    draws = {"integer": random.randint, "real": functools.partial(random.uniform, 1)}
    return lambda: torch.ones(3) * draws["integer"](1, 9) * draws["real"](2)


def as_a_default_argument():
    return lambda draw=random.randrange: draw(5)


def by_name_and_by_attribute():
    uniform = random.uniform
    return lambda: torch.ones(3) * uniform(1, 2) * random.uniform(1, 2)


@pytest.mark.parametrize(
    "take", [imported_by_name, from_numpy_by_name, kept_in_a_container, as_a_default_argument, by_name_and_by_attribute]
)
def test_the_compiler_knows_a_function_that_the_script_took_during_a_recording(take):
    def compile_and_run(draw):
        torch.compiler.reset()
        graphs = Graphs()
        scaled = torch.compile(lambda values: (values.sin() * draw()).cos(), backend=graphs, fullgraph=True)
        return outcome(lambda: [scaled(torch.ones(3)) for _ in range(3)]), [len(graph) for graph in graphs.seen]

    plain = compile_and_run(take())
    with bisect_repro.capture("a.h5"):
        taken = take()
        assert compile_and_run(taken) == plain
    with bisect_repro.capture("b.h5"):
        assert compile_and_run(taken) == plain


def test_inductor_gives_the_same_bits_and_a_fault_before_it_is_found(record):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 2))
    start, compiled = {name: value.clone() for name, value in model.state_dict().items()}, torch.compile(model)

    def train(faulty=False):
        model.load_state_dict(start)
        return fit(build=lambda: compiled, before=lambda step, _: faulty and step == 2 and torch.rand(1))

    plain = outcome(train)
    with bisect_repro.capture("a.h5"):
        assert outcome(train) == plain
    finding = bisect_repro.compare(record(train), record(train, True)).findings[0]
    assert (finding.cause, finding.step, finding.op) == ("rng", 2, "torch.compile")


@pytest.mark.parametrize("level", ["ops", "layers"])
def test_a_cold_compiler_cache_does_not_tell_runs_apart(contrast, level):
    compiled_in = []

    def train(cold):
        def compile_backward(graph, _):
            compiled_in.append(torch._C._current_graph_task_id() != -1)
            if cold:  # as Inductor and the libraries beneath it do
                random.Random().random()
                torch.set_rng_state(torch.get_rng_state())
            return make_boxed_func(graph)

        torch.compiler.reset()
        backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=compile_backward)
        fit(build=lambda: torch.compile(Net(), backend=backend))

    report = contrast(train, level=level)
    assert compiled_in == [True, True]  # during the backward pass, outside the compiled call
    assert report.verdict == "identical", str(report)


class Switching(Net):
    """Calls functions that the recorder wraps."""

    def forward(self, inputs):
        self.layers.eval()
        return torch.linalg.svdvals(self.layers(inputs))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("kind", [Net, Switching])
def test_export_gives_the_same_graph_and_counts_no_step(kind, strict):
    if strict and kind is Switching and torch.__version__ < "2.9":
        pytest.skip("this release cannot export a model that calls eval()")

    def export():
        torch.manual_seed(0)
        model, inputs = kind(), batch(0)[0]
        model(inputs)
        program = torch.export.export(model.train(), (inputs,), strict=strict)
        return str(program.graph), bits(model(inputs))

    plain = export()
    with bisect_repro.capture("a.h5"):
        assert export() == plain
    with Reader("a.h5") as capture:
        assert (capture.ending["status"], capture.last_step) == ("complete", 2)


def test_reading_leaves_storage_resizable():
    with bisect_repro.capture("a.h5") as run:
        tensor = torch.ones(4)
        run.record("tensor", tensor)
        assert tensor.untyped_storage().resizable()
