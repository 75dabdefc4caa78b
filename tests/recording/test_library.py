"""`bisect_repro.capture` and `bisect_repro.load`."""

import gc
import random
import subprocess
import sys
import weakref
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import torch
from support import batch, fit, mlp, only_finding, script, update, without_onednn
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import bisect_repro
from bisect_repro.errors import UsageError
from bisect_repro.trace.events import Kind, Role
from bisect_repro.trace.reader import Reader


def all_events(path, *kinds):
    with Reader(path) as capture:
        return [event for step in capture.steps for event in capture.events(step, *kinds)]


def test_values_are_those_of_the_run():
    torch.manual_seed(0)
    model, (inputs, labels) = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)), batch(0)
    hidden = model[0](inputs)
    hidden.retain_grad()
    nn.functional.cross_entropy(model[1:](hidden), labels).backward()
    weight_gradient = model[0].weight.grad.clone()

    with bisect_repro.capture("a.h5", model=model) as run:
        run.record("strided", inputs[::2, 1:].T)
        update(model, torch.optim.SGD(model.parameters(), lr=0.1), inputs, labels)

    with bisect_repro.load("a.h5") as trace:
        assert trace.layers(0) == ["0", "1", "2", ""]
        assert np.array_equal(trace.activation(0, "0"), hidden.detach())
        assert np.array_equal(trace.activation_gradients(0)["0"], hidden.grad)
        assert np.array_equal(trace.parameter_gradient(0, "0.weight"), weight_gradient)
        assert np.array_equal(trace.recorded(0, "strided"), inputs[::2, 1:].T)
        with pytest.raises(LookupError, match="no activation named 'nope'"):
            trace.activation(0, "nope")
        with pytest.raises(LookupError, match="Step 9 was not recorded"):
            trace.activations(9)


def test_beyond_the_budget_only_sketches_remain(record):
    with bisect_repro.load(record(fit, 30, budget="20kB")) as trace:
        assert trace.activation(0, "0").shape == (12, 16)
        with pytest.raises(LookupError, match="larger budget"):
            trace.activation(29, "0")


def test_step_and_layer_filters(record):
    with bisect_repro.load(record(fit, 6, steps="1,3:5", layers=["0"])) as trace:
        assert (trace.steps, trace.layers(3)) == ([1, 3, 4], ["0", ""])


def test_ops_have_phases_modules_lines_and_links(record):
    events = all_events(record(fit, 2))
    by_index = {event.index: event for event in events}
    ops = [event for event in events if event.site.kind is Kind.OP]
    assert {event.site.phase for event in ops} == {"setup", "data", "forward", "backward", "optimizer"}

    forward = next(event for event in ops if event.site.op == "aten.addmm" and event.site.module == "3")
    backward = [event for event in ops if event.link == forward.index]
    assert "aten.mm" in {event.site.op for event in backward}
    assert {(event.site.module, event.site.stack) for event in backward} == {("3", forward.site.stack)}
    assert "model(inputs)" in forward.site.stack[0].source
    assert [(o.slot.shape, o.slot.strides) for o in forward.of_role(Role.INPUT)][2] == ((16, 2), (1, 16))

    for event in ops:
        for operand in event.of_role(Role.INPUT):
            if not operand.slot.note:
                assert operand.digest in {output.digest for output in by_index[operand.source].of_role(Role.OUTPUT)}


def test_parts_of_a_model_called_on_their_own_keep_their_paths(record):
    def train():
        model = nn.ModuleDict({"encoder": mlp(), "head": nn.Linear(2, 1)})
        model.head(model.encoder(torch.ones(1, 8)))

    modules = [event.site.module for event in all_events(record(train), Kind.LAYER)]
    assert modules[-3:] == ["encoder.3", "encoder", "head"]


def test_what_counts_steps(record):
    def calls_only():
        model = mlp()
        for _ in range(3):
            model(torch.ones(1, 8))

    def calls_before_an_optimizer():
        calls_only()
        fit(2)

    with bisect_repro.capture("marked.h5") as run:
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(3):
            update(model, optimizer, *batch(step))
            run.step()
    for path, steps in (
        (record(calls_only), [0, 1, 2]),
        (record(calls_before_an_optimizer), [0, 0, 0, 0, 1]),
        ("marked.h5", [0, 1, 2]),
    ):
        assert [event.step for event in all_events(path, Kind.INPUT)] == steps


def test_settings_are_those_in_force_at_the_op(record):
    def work():
        torch.ones(2, 2) @ torch.ones(2, 2)
        with without_onednn():
            torch.ones(2, 2) @ torch.ones(2, 2)

    products = [event for event in all_events(record(work)) if event.site.op == "aten.mm"]
    assert [event.setting("mkldnn.enabled") for event in products] == [True, False]


def test_only_allowed_variables_are_stored(record, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2-hunter2")
    monkeypatch.setenv("MKL_CBWR", "AUTO")
    path = record(fit, 1)
    assert b"hunter2" not in path.read_bytes()
    with bisect_repro.load(path) as trace:
        assert trace.environment["MKL_CBWR"] == "AUTO"


TENSORS = {
    "bfloat16": lambda values: values.bfloat16(),
    "float8": lambda values: values.to(torch.float8_e4m3fn),
    "complex": lambda values: torch.complex(values, -values),
    "conjugate": lambda values: torch.complex(values, values).conj(),
    "bool": lambda values: values > 0,
    "sparse": lambda values: values.to_sparse(),
    "compressed": lambda values: values.to_sparse_csr(),
    "mkldnn": lambda values: values.to_mkldnn(),
    "nested": lambda values: torch.nested.nested_tensor([values, values[:2]], layout=torch.jagged),
    "quantized": lambda values: torch.quantize_per_tensor(values, 0.1, 0, torch.qint8),
    "strided": lambda values: values[::2, ::3],
    "transposed": lambda values: values.T,
    "broadcast": lambda values: values[:1].expand(5, -1),
    "scalar": lambda values: values[0, 0],
    "subclass": lambda values: values.as_subclass(type("Marked", (torch.Tensor,), {})),
    "wrapper": lambda values: TwoTensor(values, values.clone()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("level", ["ops", "layers"])
@pytest.mark.parametrize("kind", TENSORS)
def test_any_tensor(kind, level):
    TENSORS[kind](torch.ones(4, 4))  # PyTorch does some set-up at first use
    for path, first in (("a.h5", 1.0), ("b.h5", 1.0), ("c.h5", -1.0)):
        values = torch.arange(16.0).reshape(4, 4)
        values[0, 0] = first
        with bisect_repro.capture(path, level=level) as run:
            run.record("tensor", TENSORS[kind](values))
    assert bisect_repro.compare("a.h5", "b.h5").verdict == "identical"
    assert bisect_repro.compare("a.h5", "c.h5").verdict == "diverged"


def test_unreadable_tensors_are_counted_and_empty_ones_are_fine():
    for path in ("a.h5", "b.h5"):
        with bisect_repro.capture(path) as run:
            freed = torch.ones(1000)
            freed.untyped_storage().resize_(0)
            run.record("odd", [torch.ones(2, device="meta") * 2, torch.ones(0, 3), freed])
    report = bisect_repro.compare("a.h5", "b.h5")
    assert report.verdict == "identical"
    assert "In run A, a tensor with no readable values" in str(report)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize(("a", "b", "verdict"), [(np.nan, np.nan, "identical"), (0.0, -0.0, "diverged")])
def test_nan_and_signed_zero(make, a, b, verdict):
    for path, value in (("a.h5", a), ("b.h5", b)):
        with bisect_repro.capture(path) as run:
            run.record("value", make([1.0, value]))
    assert bisect_repro.compare("a.h5", "b.h5").verdict == verdict


def test_short_floats_load_as_numpy():
    with bisect_repro.capture("a.h5") as run:
        run.record("short", torch.tensor([1.5, -2]).bfloat16())
    with bisect_repro.load("a.h5") as trace:
        values = trace.recorded(0, "short")
    assert (values.dtype, values.tolist()) == (ml_dtypes.bfloat16, [1.5, -2])


def test_buffers_filled_piece_by_piece_never_differ(contrast):
    def work(litter):
        scraps = [bytearray([255 * litter]) * size for size in range(520, 4000, 8)]
        del scraps
        rows, scattered, grown = torch.empty(4, 60), torch.empty(8, 60), torch.empty(0)
        for index in range(4):
            rows[index] = index
        scattered[torch.tensor([0, 2, 4, 6])] = rows
        scattered.index_copy_(0, torch.tensor([1, 3, 5, 7]), rows)
        grown.resize_(200).fill_(1)
        product = torch.addmm(torch.empty(8, 4), scattered, rows.T, beta=0)
        return torch.mul(product, 2, out=torch.empty(8, 4)), torch.empty(240).double().zero_()

    assert contrast(work).verdict == "identical"


def patched_places():
    from torch.optim import optimizer
    from torch.utils.data import dataloader

    owners = [
        nn.Module,
        torch.autograd,
        torch.Generator,
        optimizer.Optimizer,
        torch.amp.GradScaler,
        random,
        random.Random,
    ]
    owners += [np.random, np.random.Generator, np.random.RandomState, np.random.bit_generator, torch._dynamo.eval_frame]
    owners += [dataloader.DataLoader, dataloader._BaseDataLoaderIter, dataloader._utils.worker]
    functions = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    hooks = len(optimizer._global_optimizer_pre_hooks), len(optimizer._global_optimizer_post_hooks)
    return functions, hooks, torch._C._len_torch_dispatch_stack(), list(sys.meta_path)


def test_every_hook_is_removed_even_after_an_error():
    fit(1)
    before = patched_places()
    with pytest.raises(KeyError), bisect_repro.capture("a.h5"):
        fit(1)
        assert patched_places() != before
        raise KeyError
    assert patched_places() == before
    assert [path.name for path in Path().iterdir()] == ["a.h5"]
    with Reader("a.h5") as capture:
        assert capture.ending["reason"] == "it ended with KeyError"


def test_no_tensor_or_model_is_kept_alive():
    with bisect_repro.capture("a.h5"):
        model = fit()
        references = weakref.ref(model), weakref.ref(model[0].weight), weakref.ref(model[0].weight.untyped_storage())
        del model
        gc.collect()
        assert [reference() for reference in references] == [None] * 3


def test_an_update_that_raises_does_not_leave_the_phase_stuck(record):
    def train():
        model = mlp()
        optimizer = torch.optim.LBFGS(model.parameters())
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        fit(2)

    assert [event.step for event in all_events(record(train), Kind.LOSS)] == [0, 1]


def test_a_futures_callback_is_unobserved_even_when_it_runs_at_once(record):
    def work():
        future = torch.futures.Future()
        future.set_result(torch.ones(2))
        assert future.then(lambda done: done.value().neg()).wait().sum() == -2

    ops = {event.site.op for event in all_events(record(work), Kind.OP)}
    assert ("aten.neg" in ops, "aten.sum" in ops) == (False, True)


def test_numpy_alone():
    for path, seed in (("a.h5", 1), ("b.h5", 2)):
        with bisect_repro.capture(path) as run:
            generator, weights = np.random.default_rng(seed), np.zeros(4)
            for step in range(3):
                weights = weights + (generator.normal(size=4) if step == 2 else 1)
                run.record("weights", weights)
                run.step()
    only_finding(bisect_repro.compare("a.h5", "b.h5"), "rng", 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "all"}, "Unknown level"),
        ({"steps": "5:5"}, "holds no step"),
        ({"steps": "-1"}, "Cannot read"),
        ({"budget": "lots"}, "as a size"),
        ({"model": 3}, "must be a model of an imported framework"),
        ({"kernels": True, "level": "steps"}, "need the ops level"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message), bisect_repro.capture("a.h5", **options):
        pass
    assert not list(Path().iterdir())


def test_an_existing_file_is_kept_unless_forced():
    Path("a.h5").write_text("mine")
    with pytest.raises(UsageError, match="not a capture"), bisect_repro.capture("a.h5", force=True):
        pass
    assert Path("a.h5").read_text() == "mine"
    Path("a.h5").write_text("")
    with pytest.raises(UsageError, match="force=True"), bisect_repro.capture("a.h5"):
        pass
    with bisect_repro.capture("a.h5", force=True) as run:
        with pytest.raises(UsageError, match="not numbers"):
            run.record("words", "text")
        run.record("number", 1)
    assert h5py.is_hdf5("a.h5")
    with pytest.raises(UsageError, match="not running"):
        run.step()


def test_in_a_notebook():
    cells = [
        "import bisect_repro, torch",
        (
            "for path in ('a.h5', 'b.h5'):\n    with bisect_repro.capture(path):\n"
            "        torch.seed()\n        torch.nn.Linear(2, 2)(torch.ones(2))"
        ),
        "finding = bisect_repro.compare('a.h5', 'b.h5').findings[0]\nprint(finding.cause, finding.stack[0].source)",
    ]
    driver = script(
        f"from IPython import InteractiveShell\nfor cell in {cells!r}:\n"
        "    InteractiveShell.instance().run_cell(cell).raise_error()"
    )
    done = subprocess.run([sys.executable, driver], capture_output=True, text=True)
    assert done.stdout.strip() == "rng torch.nn.Linear(2, 2)(torch.ones(2))", done.stderr
