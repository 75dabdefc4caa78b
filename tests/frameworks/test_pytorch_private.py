"""The private PyTorch names that the adapter rests on still mean what it takes them to mean."""

import importlib
import inspect

import pytest
import torch
from support import without_onednn
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from bisect_repro.adapters.pytorch import private
from bisect_repro.recording.hooking.patches import Patches
from bisect_repro.trace.reader import Reader

pytestmark = pytest.mark.quick


class Counting(private.TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += 1
        return op(*args, **(kwargs or {}))


def test_a_mode_can_be_pushed_hidden_and_popped():
    mode = Counting()
    private.push_mode(mode)
    torch.ones(1)
    with private.no_dispatch():
        torch.ones(1)
    with Counting():
        assert not private.pop_mode(mode)
    assert private.pop_mode(mode)
    torch.ones(1)
    assert mode.calls == 1


def test_a_handler_can_switch_on_again_what_was_on_at_the_call():
    seen = []

    class Switching(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            before = torch.is_autocast_enabled("cpu")
            switched = private.switch_on_again(private.AUTOCAST)
            during = torch.is_autocast_enabled("cpu")
            private.switch_off(switched)
            seen.append((before, during, torch.is_autocast_enabled("cpu"), private.in_users_mode()))
            return op(*args, **(kwargs or {}))

    with Switching():
        torch.ones(1)
        with torch.autocast("cpu"):
            torch.ones(1)
    assert seen == [(False, False, False, True), (False, True, False, True)]
    assert (private.switch_on_again(private.LAZY_VALUES), private.in_users_mode()) == ((), False)


def test_kinds_of_op():
    aten = torch.ops.aten
    custom = torch.library.custom_op(
        "private_tests::twice", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    ops = aten.linear.default, aten.add_.Tensor, torch.ops.prim.device.default, torch.ops.private_tests.twice.default
    assert [private.is_composite(op) for op in ops] == [True, False, False, False]
    assert [private.tracks_own_views_and_versions(op) for op in ops] == [False, True, False, False]
    assert [private.is_python_custom_op(op) for op in ops] == [False, False, False, True]
    assert custom(torch.ones(1)).item() == 1


def test_the_callbacks_that_end_a_backward_pass_count_as_part_of_it():
    seen, leaf = [], torch.ones(1, requires_grad=True)
    engine = torch.autograd.Variable._execution_engine
    leaf.register_hook(lambda _: engine.queue_callback(lambda: seen.append(private.in_backward())))
    leaf.sum().backward()
    assert (seen, private.in_backward()) == ([True], False)


def test_autograd_numbers_its_nodes_in_order():
    number, running = private.next_sequence_number(), []
    result = torch.ones(1, requires_grad=True).sin()
    result.grad_fn.register_prehook(lambda _: running.append(private.sequence_number(private.running_node())))
    result.backward()
    assert (running, private.running_node()) == ([number], None)


@pytest.mark.parametrize(
    ("place", "use"),
    [
        (private.MODULE_CALL, lambda: nn.Identity()(1)),
        (private.RUN_BACKWARD, lambda: torch.ones(1, requires_grad=True).sum().backward()),
        (private.NEXT_BATCH, lambda: next(iter(torch.utils.data.DataLoader([1])))),
    ],
)
def test_wrapped_functions_lie_on_the_way(request, place, use):
    patches = Patches()
    request.addfinalizer(patches.remove)
    patches.replace(*place, lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        use()


def test_the_worker_loop_is_told_its_seed_and_number():
    assert {"base_seed", "worker_id"} <= inspect.signature(getattr(*private.WORKER_LOOP)).parameters.keys()


def test_a_compiled_call_passes_the_switch_twice_with_its_arguments_and_result(monkeypatch):
    import torch._dynamo.eval_frame as dynamo

    compiled, original, seen = (
        torch.compile(lambda x: x + 1, backend="eager"),
        getattr(dynamo, private.DYNAMO_SWITCH),
        [],
    )

    def switch(callback):
        previous = original(callback)
        frame = inspect.currentframe().f_back
        if private.is_compiled_call(frame):
            seen.append(private.compiled_call_parts(frame)[1])
            if len(seen) == 2:
                private.with_compiled_result(frame, seen.append)
        return previous

    for function in (switch, inspect.currentframe, private.is_compiled_call, private.compiled_call_parts):
        private.hide_from_dynamo(function)
    monkeypatch.setattr(dynamo, private.DYNAMO_SWITCH, switch)
    compiled(torch.tensor(1))
    assert (dynamo.__name__, seen) == (private.DYNAMO_MODULE, [(1,), (1,), 2])


def test_dynamo_classifies_each_value_in_one_method(monkeypatch):
    module, class_name, name = private.CLASSIFY_VALUE
    owner = getattr(importlib.import_module(module), class_name)
    seen, original, function = [], getattr(owner, name), torch.sin
    monkeypatch.setattr(owner, name, lambda builder, value: seen.append(value) or original(builder, value))
    torch.compile(lambda x: function(x), backend="eager")(torch.ones(1))
    assert any(value is function for value in seen)


def test_ordinary_tensors():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(1)
    answers = [private.is_ordinary(each) for each in (torch.ones(1), nn.Parameter(torch.ones(1)), fake)]
    torch.func.grad(lambda wrapped: answers.append(private.is_ordinary(wrapped)) or wrapped)(torch.ones(()))
    assert answers == [True, True, False, False]


def test_optimizer_hooks_can_leave_during_a_step_and_spare_the_users_own():
    seen, optimizer = [], torch.optim.SGD([torch.ones(1)])
    private.set_optimizer_hooks("first", lambda *_: private.set_optimizer_hooks("first", None, None), None)
    private.set_optimizer_hooks("second", lambda *_: seen.append("before"), lambda *_: seen.append("after"))
    optimizer.step()
    with register_optimizer_step_pre_hook(lambda *_: seen.append("user")):
        private.set_optimizer_hooks("second", None, None)
        optimizer.step()
    optimizer.step()
    assert seen == ["before", "after", "user"]


def test_module_internals():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.LSTM(2, 2))
    parameters, buffers = private.own_tensors(model[0])
    assert (list(parameters), list(buffers)) == (
        ["weight", "bias"],
        ["running_mean", "running_var", "num_batches_tracked"],
    )
    assert list(private.children(model).values()) == list(model)
    assert "_flat_weights" in private.BOOKKEEPING & vars(model[1]).keys()


def test_tensor_and_generator_internals():
    tensor, scaler = torch.ones(1), torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(tensor)
    assert (private.version(tensor), private.version(tensor.add_(1)), private.loss_scale(scaler)) == (0, 1, 8)
    assert [part.tolist() for part in private.inner_tensors(tensor.to_sparse())] == [[[0]], [2]]
    assert not private.has_own_dispatch(nn.Parameter)
    generators = torch.Generator(), torch.Generator()
    assert len({private.generator_identity(generator) for generator in generators * 2}) == 2


def test_the_convolution_back_end_follows_the_switch():
    arguments = {
        "input": torch.ones(8, 16, 24, 24),
        "weight": torch.ones(32, 16, 3, 3),
        "transposed": False,
        "groups": 1,
    }
    arguments |= {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1], "output_padding": [0, 0]}
    with without_onednn():
        without = private.convolution_backend(arguments)
    assert (private.convolution_backend(arguments), without) == ("Mkldnn", "Slow2d")


@pytest.mark.parametrize(
    ("setting", "on_cpu", "on_gpu"), [("highest", "ieee", "ieee"), ("high", "tf32", "tf32"), ("medium", "bf16", "tf32")]
)
def test_the_old_precision_flag_reads_the_same_on_every_release(request, setting, on_cpu, on_gpu):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(setting)
    places = [("mkldnn", "matmul"), ("cuda", "matmul"), ("mkldnn", "conv"), ("cudnn", "conv")]
    expected = [on_cpu, on_gpu, "ieee", "tf32"]

    assert [private.fp32_precision(*place) for place in places] == expected
    assert [private._precision_by_old_flags(*place) for place in places] == expected


def test_the_profiler_is_noticed():
    with torch.profiler.profile():
        assert private.profiler_running()
    assert not private.profiler_running()


def test_a_custom_function_is_known_by_its_frame_and_its_node():
    seen = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, values):
            frame = inspect.currentframe()
            seen.extend(filter(None, map(private.function_applied_in, (frame, frame.f_back))))
            context.mark_dirty(values)
            return values

    values = torch.ones(1, requires_grad=True).clone()
    assert private.node_that_changed(values) is None
    Double.apply(values)
    assert seen == [(Double, (values,))]
    assert private.function_behind(private.node_that_changed(values)) is Double
    assert private.function_behind(values.exp().grad_fn) is None


def test_a_custom_function_is_known_by_its_forward_where_apply_has_no_frame():
    seen, values = [], torch.ones(1)

    class Decorated(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(context, *given):
            seen.append(private.function_whose_forward_runs_in(inspect.currentframe()))
            return given[0].clone()

    class WithoutContext(torch.autograd.Function):
        @staticmethod
        def forward(given, factor):
            seen.append(private.function_whose_forward_runs_in(inspect.currentframe()))
            return given * factor

        @staticmethod
        def setup_context(context, inputs, output):
            pass

    class Layer(nn.Module):
        def forward(self, given):
            seen.append(private.function_whose_forward_runs_in(inspect.currentframe()))

    Decorated.apply(values, 2), WithoutContext.apply(values, 3), Layer()(values)

    assert seen == [(Decorated, (values, 2)), (WithoutContext, (values, 3)), None]


@pytest.mark.parametrize(
    ("place", "use"),
    [
        (private.SET_BENCHMARK[0], lambda: setattr(torch.backends.cudnn, "benchmark", False)),
        (private.SET_BENCHMARK[1], lambda: torch.backends.cudnn.set_flags(_benchmark=False)),
        pytest.param(
            private.SET_FP32_PRECISION,
            lambda: setattr(torch.backends.mkldnn.rnn, "fp32_precision", "none"),
            marks=pytest.mark.skipif(torch.__version__ < "2.9", reason="an older release has no such setter"),
        ),
        *(
            (place, lambda: torch.profiler.profile().__enter__().__exit__(None, None, None))
            for place in private.START_PROFILER
        ),
        (private.FETCHES[0], lambda: list(torch.utils.data.DataLoader([1]))),
    ],
)
def test_these_pass_through_the_names_that_are_watched(monkeypatch, place, use):
    calls, original = [], getattr(*place)
    monkeypatch.setattr(*place, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    use()
    assert calls


def test_the_top_mode_and_dynamos_switch():
    assert (private.top_mode(), private.dynamo_is_on()) == (None, False)
    with Counting() as mode:
        assert private.top_mode() is mode


def test_an_older_release_is_left_alone_and_the_capture_says_so(record, monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.5.1"))
    modes = []

    path = record(lambda: modes.append(private.top_mode()))

    assert modes == [None]
    assert "torch 2.5.1 is not supported" in capsys.readouterr().err
    with Reader(path) as run:
        assert any("older than 2.6" in text for text in run.noted.blind_spots)


def test_a_bare_call_runs_the_op_with_no_python_in_between():
    call = private.bare_call(torch.ops.aten.add.Tensor)
    assert inspect.isbuiltin(call)
    assert call(torch.ones(2), 1, alpha=3).tolist() == [4, 4]
