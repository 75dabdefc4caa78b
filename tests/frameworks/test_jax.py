"""Recording JAX by default: compiled calls from outside, eager ops, keys, and what the reports say of them."""

import asyncio
import functools
import itertools
import pickle
import runpy
import signal
import sys
import time
from types import FunctionType

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax_support import OPTIMIZER, Net, bits, compiled_update, events, fit, initial, loss_of, notes, rows, update
from support import FIXTURES, capture, evidence, only_finding, script, sources

import bisect_repro
from bisect_repro.adapters.jax.calls import Calls
from bisect_repro.recording.hooking.guard import Guard
from bisect_repro.recording.hooking.held_signals import holding_signals
from bisect_repro.trace.events import Holds, Kind, Role
from bisect_repro.trace.reader import Reader


def named(event, role):
    return {operand.slot.name: operand.slot.holds for operand in event.of_role(role)}


def reversed_in_step_2(faulty):
    return lambda step: rows(step)[::-1] if faulty and step == 2 else rows(step)


@pytest.mark.parametrize(
    ("name", "flag", "cause", "says"),
    [
        ("linen_extra_split", "--sample", "rng", "a key of its own"),
        ("nnx_eval_mode", "--validate", "config", "call model.train()"),
    ],
)
def test_a_fixture_gets_its_cause_line_and_fix(name, flag, cause, says, contrast, monkeypatch):
    def run(faulty):
        monkeypatch.setattr(sys, "argv", [name, *[flag] * faulty])
        runpy.run_path(str(FIXTURES / "jax" / f"{name}.py"))

    finding = only_finding(contrast(run), cause, step=2)

    assert finding.confidence == "likely"
    assert "# fault" in sources(finding)
    assert says in finding.fix[0]


def test_a_jitted_call_is_recorded_by_path_and_role(record):
    path = record(fit)

    (call,) = events(path, Kind.CALL, step=1)
    read, written = named(call, Role.INPUT), named(call, Role.OUTPUT)
    assert call.site.op == "update"
    assert read["first.kernel"] is written["first.kernel"] is Holds.PARAMETER
    assert read["moments.0.trace.params.head.bias"] is written["moments.0.trace.params.head.bias"] is Holds.OPTIMIZER
    assert read["x"] is Holds.NOTHING
    assert len(events(path, Kind.LOSS, step=1)) == 1
    assert notes(path, "blind spot") == ["Of each jitted call, only the inputs and results were observed."]


@pytest.mark.parametrize("level", ["ops", "layers", "steps"])
def test_every_level_leaves_the_bits_alone_and_finds_reordered_rows(level, record, contrast):
    results = []
    paths = [record(lambda: results.append(bits(fit())), level=level) for _ in range(2)]

    assert results == [bits(fit())] * 2
    assert bisect_repro.compare(*paths).verdict == "identical"
    only_finding(contrast(lambda faulty: fit(batch=reversed_in_step_2(faulty)), level=level), "data", step=2)


def test_a_constant_compiled_in_is_named_with_its_layer_and_callers(contrast):
    finding = only_finding(contrast(lambda faulty: fit(Net(factor=1.1 if faulty else 1.25))), "config", step=0)

    assert (finding.phase, finding.module) == ("forward", "block")
    assert "1.25 in run A and 1.1 in run B" in evidence(finding)
    assert [frame.function for frame in finding.origin[:5]] == ["scaled", "__call__", "__call__", "loss_of", "update"]


def test_an_evaluation_that_only_one_run_makes_is_harmless(contrast):
    def train(evaluates):
        params = fit()
        if evaluates:
            jax.jit(Net().apply)(params, rows(9))

    assert contrast(train).verdict == "equivalent"


def test_an_average_of_the_weights_counts_though_it_never_feeds_the_model(contrast):
    def train(faulty):
        blend = jax.jit(lambda old, new, decay: jax.tree.map(lambda a, b: decay * a + (1 - decay) * b, old, new))
        blend(initial(), fit(), 0.5 if faulty else 0.9)

    assert "decay" in evidence(only_finding(contrast(train), "config"))


def test_a_program_compiled_ahead_of_time_is_recorded_like_any_other(record):
    def train():
        fit(step=compiled_update(Net()).lower(initial(), OPTIMIZER.init(initial()), rows(0)).compile())

    (call,) = events(record(train), Kind.CALL, step=2)
    assert named(call, Role.OUTPUT)["head.bias"] is Holds.PARAMETER


def descend(weights, rate=lambda step: 0.1):
    for step in range(3):
        gradient = jax.grad(lambda weights, x: jnp.tanh(x @ weights).mean())(weights, rows(step))
        weights = weights - rate(step) * gradient


def test_an_update_by_hand_ends_a_step_and_belongs_to_the_optimizer(contrast):
    def train(faulty):
        descend(jnp.asarray(rows(0)[:4]), lambda step: 0.2 if faulty and step == 2 else 0.1)

    finding = only_finding(contrast(train), "config", step=2)

    assert (finding.phase, finding.op) == ("optimizer", "jnp.multiply")


def test_weights_drawn_by_an_unseeded_numpy_generator(contrast):
    def train(_):
        drawn = np.random.default_rng().normal(size=(4, 4)).astype("float32")
        descend(jnp.asarray(drawn))

    assert "default_rng()" in sources(only_finding(contrast(train), "rng", step=0))


def test_eager_flax_and_optax_give_layers_gradients_and_steps(record):
    path = record(lambda: fit(step=functools.partial(update, Net())))

    with bisect_repro.load(path) as trace:
        first = initial()["params"]["first"]
        np.testing.assert_allclose(trace.activation(0, "first"), rows(0) @ first["kernel"] + first["bias"], atol=1e-5)
        assert set(trace.parameter_gradients(2)) == {"first.kernel", "first.bias", "head.kernel", "head.bias"}


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_with_another_seed(make_key, contrast):
    def train(faulty):
        key = make_key(7 + faulty)
        fit(batch=lambda step: jax.random.uniform(jax.random.fold_in(key, step), (8, 4)))

    finding = only_finding(contrast(train), "rng", step=0)

    assert "the seed 7 in run A and 8 in run B" in evidence(finding)
    assert "make_key(" in finding.stack[0].source


class Normed(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(x)


def test_nnx_variables_keep_their_names_and_stale_statistics_are_state(record):
    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: (model(x) ** 3).mean())(model))

    def train(predicts):
        model = Normed()
        optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
        for number in range(3):
            if predicts and number == 2:
                model(rows(9))
            step(model, optimizer, rows(number))

    paths = [record(train, predicts, inside=True) for predicts in (False, True)]

    written = named(events(paths[0], Kind.CALL, step=1)[0], Role.OUTPUT)
    assert (written["norm.scale"], written["norm.mean"]) == (Holds.PARAMETER, Holds.BUFFER)
    with bisect_repro.load(paths[0]) as trace:
        assert list(trace.activations(1)) == list(reversed(trace.activation_gradients(1))) == ["norm", ""]
    assert "model(rows(9))" in sources(only_finding(bisect_repro.compare(*paths), "state-reuse", step=2))


def test_an_nnx_model_passed_to_plain_jit_shows_its_mode(contrast):
    predict = jax.jit(lambda model, x: model(x))

    def run(faulty):
        model = Normed()
        (model.eval if faulty else model.train)()
        predict(model, rows(0))

    assert "norm.use_running_average" in evidence(only_finding(contrast(run), "config"))


def test_pmap_keeps_its_name_paths_and_steps(record):
    @functools.partial(jax.pmap, axis_name="devices", static_broadcasted_argnums=0)
    def parallel_step(model, params, x):
        gradients = jax.lax.pmean(jax.grad(loss_of)(params, model, x), "devices")
        return optax.apply_updates(params, jax.tree.map(lambda gradient: -0.1 * gradient, gradients))

    def train(faulty):
        params = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), initial())
        for step in range(3):
            params = parallel_step(Net(), params, reversed_in_step_2(faulty)(step).reshape(2, 4, 4))

    paths = [record(train, faulty) for faulty in (False, True)]

    (call,) = events(paths[0], Kind.CALL, step=1)
    assert (call.site.op, named(call, Role.OUTPUT)["head.kernel"]) == ("parallel_step", Holds.PARAMETER)
    assert "input x" in evidence(only_finding(bisect_repro.compare(*paths), "data", step=2))


def test_shard_map_keeps_its_bits_and_its_donation(record):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    whole, split = PartitionSpec(), PartitionSpec("rows")

    @functools.partial(jax.jit, donate_argnums=0)
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(whole, split), out_specs=whole)
    def step(weights, x):
        return weights - 0.1 * jax.grad(lambda weights: jax.lax.pmean(jnp.tanh(x @ weights).mean(), "rows"))(weights)

    results = []

    def train():
        first = step(jax.device_put(rows(0)[:4].copy(), NamedSharding(mesh, whole)), rows(0))
        results.append((bits(step(first, rows(1))), first.is_deleted()))

    train()
    path = record(train, inside=True)

    assert results[1] == results[0]
    assert notes(path, "blind spot") == ["In the rerun op by op, a whole pmap or shard_map is one op."]


def test_the_users_error_is_raised_once_and_recording_goes_on(record):
    traces = []

    @jax.jit
    def broken(x):
        traces.append(x)
        raise KeyError("mine")

    def train():
        with pytest.raises(KeyError, match="mine"):
            broken(rows(0))
        with pytest.raises(TypeError, match="abstract array"):
            broken("text")
        fit()

    assert events(record(train), Kind.CALL, step=2)
    assert len(traces) == 1


def test_a_tracer_cannot_be_recorded_by_hand():
    with bisect_repro.capture("a.h5") as run, pytest.raises(bisect_repro.BisectReproError, match="inside jit"):
        jax.jit(lambda x: run.record("x", x))(1.0)


def test_every_hook_is_removed_after_a_capture(record):
    def hooked():
        owners = (type(compiled_update(Net())), linen.Module, nnx.Module, nnx.Linear, jax.stages.Compiled, optax)
        return [dict(vars(owner)) for owner in owners], owners[0].__flags__ & 1 << 11

    before, during = hooked(), []
    record(lambda: during.append(hooked()))

    assert all(one != other for one, other in zip(during[0][0], before[0], strict=True))
    assert hooked() == before


def test_a_program_that_leaves_jax_idle_shows_no_sign_of_it():
    with bisect_repro.capture("a.h5") as run:
        run.record("x", rows(0))

    assert "jax" not in str([notes("a.h5", name) for name in ("blind spot", "environment", "advice")]).lower()
    assert not events("a.h5", Kind.STATE)


def test_recording_goes_on_after_a_ctrl_c_that_struck_as_a_guard_was_being_left(monkeypatch):
    double, weights = jax.jit(lambda weights: weights * 2), jnp.ones(3)

    def interrupted(*_):
        raise KeyboardInterrupt

    with bisect_repro.capture("a.h5"):
        with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
            patches.setattr(Guard, "__exit__", interrupted)
            double(weights)
        double(weights)
    with Reader("a.h5") as recorded:
        assert "<lambda>" in [site.op for site in recorded.sites]


def test_an_event_loops_signals_are_not_held():
    async def handler_while_holding():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print)
        before = signal.getsignal(signal.SIGTERM)
        with holding_signals():
            return signal.getsignal(signal.SIGTERM) is before

    assert asyncio.run(handler_while_holding())


def test_importing_optax_before_jax():
    source = """
        import optax, jax.numpy as jnp
        weights = jnp.ones(3)
        for _ in range(2):
            weights = optax.apply_updates(weights, weights)
        print(type(optax.__spec__).__module__)
    """
    assert capture("a.h5", script(source)).stdout == "_frozen_importlib\n"
    with Reader("a.h5") as recorded:
        assert (recorded.last_step, recorded.counts_updates) == (2, True)


def test_every_function_that_a_module_offers_can_still_be_pickled():
    def wrappers():
        modules = [module for name, module in list(sys.modules.items()) if not name.startswith(("bisect_repro", "six"))]
        found = (value for module in modules for value in list(getattr(module, "__dict__", {}).values()))
        return {each for each in found if type(each) is FunctionType and "/bisect_repro/" in each.__code__.co_filename}

    before = wrappers()
    with bisect_repro.capture("a.h5"):
        added = wrappers() - before
        assert optax.apply_updates in added
        assert [pickle.loads(pickle.dumps(each)) for each in added] == list(added)


@pytest.mark.parametrize(("steps", "struck"), [(2, 1), (5, 1), (5, 0)])
@pytest.mark.parametrize("moment", ["_look_after", "run"])
def test_ctrl_c_during_our_look_at_a_donating_call_leaves_the_script_its_weights(moment, steps, struck, monkeypatch):
    double = jax.jit(lambda weights: weights * 2, donate_argnums=0)
    work, calls = getattr(Calls, moment), itertools.count()

    def interrupted(*args):
        result = work(*args)
        if next(calls) == struck:
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(Calls, moment, interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with bisect_repro.capture("a.h5"), pytest.raises(KeyboardInterrupt):
        weights = jnp.ones(3)
        for _ in range(steps):
            weights = double(weights)
        time.sleep(30)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert weights.tolist() == [2 ** (struck + 1)] * 3
