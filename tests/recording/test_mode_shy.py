"""Composite ops that compute otherwise under a dispatch mode keep their bits, and stay visible to the recorder."""

import contextlib
import itertools
import subprocess
import sys

import pytest
import torch
from functorch.compile import make_boxed_func
from support import capture, only_finding, script, sources
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional

import bisect_repro
from bisect_repro.trace.reader import Reader


def into_a_buffer(left, right):
    return torch.matmul(left.detach(), right.detach(), out=torch.empty(0))


PRODUCTS = {
    "@": lambda left, right: left @ right,
    "matmul": torch.matmul,
    "linalg.matmul": torch.linalg.matmul,
    "out=": into_a_buffer,
    "linear": lambda left, right: functional.linear(left, right.reshape(-1, *right.shape[-2:])[0].mT),
    "einsum": lambda left, right: torch.einsum("...ij,...jk->...ik", left, right),
    "attention": lambda left, right: functional.scaled_dot_product_attention(left, right.mT, right.mT),
}
SHAPES = [
    ((4, 1, 96), (1, 96, 50)),
    ((4, 3, 96), (1, 96, 1)),
    ((1, 50, 96), (4, 96, 1)),
    ((1, 1, 96), (4, 96, 50)),
    ((1, 3, 96), (1, 96, 50)),
    ((4, 1, 96), (4, 96, 50)),
    ((0, 1, 96), (1, 96, 50)),
    ((4, 1, 96), (96, 50)),
    ((2, 2, 1, 96), (1, 96, 50)),
]
SETTINGS = {
    "grad": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "default device": lambda: torch.device("cpu"),
}


def describe(tensor):
    dense = tensor.detach().clone(memory_format=torch.contiguous_format)
    return type(tensor), tensor.dtype, tensor.stride(), dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def with_gradients(result, *inputs):
    """Describe a result, and the gradients of those inputs that need one."""
    gradients = []
    if result.requires_grad:
        wanted = [each for each in inputs if each.requires_grad]
        gradients = torch.autograd.grad(result, wanted, torch.randn_like(result))
    return [describe(each) for each in (result, *gradients)]


def products(setting):
    torch.manual_seed(0)
    results = {}
    for name, shapes, needs in itertools.product(PRODUCTS, SHAPES, itertools.product([False, True], repeat=2)):
        left, right = (torch.randn(shape, requires_grad=need) for shape, need in zip(shapes, needs, strict=True))
        with setting():
            result = PRODUCTS[name](left, right)
        results[name, shapes, needs] = with_gradients(result, left, right)
    return results


def changed_by_recording(work, *args):
    plain = work(*args)
    with bisect_repro.capture("a.h5"):
        recorded = work(*args)
    return [case for case in plain if recorded[case] != plain[case]]


@pytest.mark.quick
@pytest.mark.parametrize("setting", SETTINGS)
def test_products_keep_their_bits(setting):
    assert changed_by_recording(products, SETTINGS[setting]) == []


class Announcing(torch.Tensor):
    """Notes each function that it is given to."""

    heard = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.heard.append(function.__name__)
        return super().__torch_function__(function, types, args, kwargs)


def product_of_a_subclass(_):
    Announcing.heard = []
    result = torch.randn(4, 1, 96).as_subclass(Announcing) @ torch.randn(1, 96, 50)
    return list(Announcing.heard), describe(result)


def smoothed_loss(needs_gradient):
    scores, labels = torch.randn(999, 7, requires_grad=needs_gradient), torch.randint(7, (999,))
    loss = functional.cross_entropy(scores, labels, torch.rand(7), ignore_index=2, label_smoothing=0.3)
    return with_gradients(loss, scores)


def pooled_over_time(needs_gradient):
    values = torch.randn(4, 99, 9, requires_grad=needs_gradient)
    return with_gradients(functional.max_pool1d(values.mT, 3), values)


def linear_with_a_wider_bias(needs_gradient):
    values, bias = torch.randn(3, 8, 4, requires_grad=needs_gradient), torch.randn(5, dtype=torch.float64)
    return with_gradients(functional.linear(values.mT, torch.randn(5, 8), bias), values)


@pytest.mark.quick
@pytest.mark.parametrize("work", [product_of_a_subclass, smoothed_loss, pooled_over_time, linear_with_a_wider_bias])
def test_other_calls_keep_their_bits(work):
    def with_each_seed():
        results = {}
        for seed, needs_gradient in itertools.product(range(12), [False, True]):
            torch.manual_seed(seed)
            results[seed, needs_gradient] = work(needs_gradient)
        return results

    assert changed_by_recording(with_each_seed) == []


@pytest.mark.quick
@pytest.mark.parametrize("pick", [torch.max, torch.min, torch.median, torch.nanmedian])
def test_the_gradient_of_one_picked_value_keeps_its_zeros(pick):
    def gradients():
        values, results = torch.arange(5.0, requires_grad=True), {}
        for incoming in (-1.0, float("inf")):
            (gradient,) = torch.autograd.grad(pick(values), values, torch.tensor(incoming))
            results[incoming] = describe(gradient)
        return results

    assert changed_by_recording(gradients) == []


def test_the_compiler_knows_the_tensor_methods_that_a_recording_wraps():
    """In a process of its own, since the compiler lists them as it is imported."""
    script("""
        import torch, bisect_repro

        def scale(x):
            return torch.from_numpy(torch.Tensor.numpy(x)) * torch.Tensor.tolist(x)[0]

        def compile_and_print():
            torch.compiler.reset()
            print(torch.compile(scale, fullgraph=True, backend="eager")(torch.arange(2, 4)).tolist())

        with bisect_repro.capture("a.h5"):
            compile_and_print()
        with bisect_repro.capture("b.h5"):
            torch._dynamo.trace_rules.get_tensor_method.cache_clear()
            torch._dynamo.trace_rules.get_tensor_method()  # as the import does
        compile_and_print()
    """)
    assert subprocess.check_output([sys.executable, "train.py"], text=True) == "[4, 6]\n" * 2


def test_a_script_ends_with_the_same_weights():
    script("""
        import torch
        torch.manual_seed(0)
        model, table = torch.nn.Linear(256, 256), torch.randn(256, 300)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        for _ in range(3):
            optimizer.zero_grad()
            (model(torch.randn(8, 1, 256)) @ table[None]).square().mean().backward()
            optimizer.step()
        print(hash(tuple(model.weight.flatten().tolist())))
    """)
    plain = subprocess.check_output([sys.executable, "train.py"], text=True)
    assert capture("a.h5", sys.executable, "train.py").stdout == plain


def test_a_shielded_call_is_one_op_and_its_backward_ops_have_its_line(record):
    def train():
        result = nn.Linear(8, 8)(torch.ones(4, 1, 8)) @ torch.ones(1, 8, 3)  # the product
        (result @ torch.ones(3, 2)).sum().backward()

    with Reader(record(train)) as run:
        ops = [event.site for step in range(run.last_step + 1) for event in run.events(step, "op")]
    (forward,) = [site for site in ops if site.op == "aten.matmul"]
    (backward,) = [site for site in ops if site.op == "aten.bmm"]
    assert (backward.phase, backward.stack[0]) == ("backward", forward.stack[0])


def test_a_difference_is_followed_through_a_shielded_call(contrast):
    def train(faulty):
        torch.manual_seed(0)
        model = nn.Linear(8, 8)
        table = torch.full((1, 8, 3), 1.0 + faulty)  # fault
        (model(torch.ones(4, 1, 8)) @ table).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    assert "# fault" in sources(only_finding(contrast(train), "config"))


def test_the_compiler_keeps_its_symbolic_sizes_during_a_recording_and_after_it():
    def graphs_for_three_sizes():
        graphs = []

        def keep(graph, _):
            graphs.append([str(node.target) for node in graph.graph.nodes])
            return make_boxed_func(graph)

        torch.compiler.reset()
        product = torch.compile(lambda x, y: x @ y, backend=aot_autograd(fw_compiler=keep), dynamic=True)
        for size in (4, 5, 6):
            product(torch.ones(size, 3, 8, requires_grad=True), torch.ones(1, 8, 7)).sum().backward()
        return graphs

    plain = graphs_for_three_sizes()
    torch.ops.aten.matmul.default._dispatch_cache.clear()  # as in a process that first compiles under a recording
    with bisect_repro.capture("a.h5"):
        recorded = graphs_for_three_sizes()
    assert len(plain) == 2  # forward and backward
    assert recorded == plain == graphs_for_three_sizes()


def test_another_thread_multiplies_while_recordings_begin_and_end():
    """In a process of its own, since a kernel that is freed too soon may crash it."""
    script("""
        from concurrent.futures import ThreadPoolExecutor
        import torch, bisect_repro

        square, running = torch.ones(2, 2), True

        def multiply():
            while running:
                square @ square

        with ThreadPoolExecutor() as pool:
            other = pool.submit(multiply)
            for number in range(10):
                with bisect_repro.capture(f"{number}.h5"):
                    square + 1
            running = False
            other.result()
    """)
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
