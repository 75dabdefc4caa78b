"""The shadow run, which looks inside JAX's compiled calls."""

import functools
import json
import shlex
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_support import OPTIMIZER, Net, bits, compiled_update, fit, initial, loss_of, notes, rows, scaled, update
from support import FIXTURES, evidence, only_finding, run, script

import bisect_repro
from bisect_repro.adapters.jax import shadow


def in_scan(x, factor):
    return x + jax.lax.scan(lambda carry, row: (scaled(carry + row, factor), carry), x[0], x, reverse=True)[1]


def in_cond(x, factor):
    return jax.lax.cond(x.sum() < 1e6, lambda x: scaled(x, factor), jnp.sin, x)


def in_while(x, factor):
    start = 0, jax.lax.stop_gradient(x)
    return x * jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, scaled(s[1], factor)), start)[1]


def in_remat(x, factor):
    return jax.checkpoint(lambda x: scaled(x, factor))(x)


def in_custom_jvp(x, factor):
    work = jax.custom_jvp(jnp.tanh)
    work.defjvp(lambda primals, tangents: (jnp.tanh(primals[0]), tangents[0] * scaled(primals[0], factor)))
    return work(x)


def in_custom_vjp(x, factor):
    work = jax.custom_vjp(lambda x: jnp.tanh(x))
    work.defvjp(lambda x: (jnp.tanh(x), None), lambda _, gradient: (scaled(gradient, factor),))
    return work(x)


@pytest.mark.parametrize("work", [scaled, in_scan, in_cond, in_while, in_remat, in_custom_jvp, in_custom_vjp])
def test_the_shadow_finds_the_equation_and_computes_the_true_gradients(work, record):
    results = []

    def train(factor):
        results.append(bits(fit(Net(work, factor), steps=1)))

    paths = [record(train, factor, inside=True) for factor in (1.25, 1.5)]

    finding = only_finding(bisect_repro.compare(*paths), "config", step=0)
    phase = "backward" if work is in_custom_vjp else "forward"
    assert (finding.op, finding.module, finding.phase) == ("lax.mul", "block", phase)
    callers = [frame.function for frame in finding.stack]
    assert callers[0] == ("in_custom_vjp" if work is in_custom_vjp else "scaled")
    if work is not in_remat:  # JAX inlines its forward half, and drops the callers as it does
        assert callers.count(work.__name__) == callers.count("loss_of") == 1
    assert results[0] == bits(fit(Net(work), steps=1))
    assert notes(paths[0], "blind spot") == []
    # The first momentum is the gradient itself.
    real = compiled_update(Net(work))(initial(), OPTIMIZER.init(initial()), rows(0))[1][0].trace["params"]
    with bisect_repro.load(paths[0]) as trace:
        np.testing.assert_allclose(trace.parameter_gradient(0, "first.kernel"), real["first"]["kernel"], atol=1e-4)
        np.testing.assert_allclose(trace.activation_gradient(0, "first").sum(0), real["first"]["bias"], atol=1e-4)
        assert list(trace.activations(0)) == ["first", "block", "head", ""]


@pytest.mark.parametrize("inside", [False, True])
def test_a_static_argument_of_one_of_jaxs_own_functions_is_named(inside, contrast):
    def train(faulty):
        jax.jit(lambda x: jnp.cumsum(x, axis=int(faulty)))(rows(0))

    finding = only_finding(contrast(train, inside=inside), "config")

    assert "The argument axis of" in evidence(finding)
    assert "0 in run A and 1 in run B" in evidence(finding)


def test_equal_runs_agree_with_and_without_a_shadow(record):
    first, second, outside = record(fit, inside=True), record(fit, inside=True), record(fit)

    assert bisect_repro.compare(first, second).verdict == "identical"
    assert bisect_repro.compare(first, outside).exit_code == 0


@pytest.mark.parametrize("inside", [False, True])
def test_donated_buffers_are_read_first_and_still_donated(inside, record):
    used_up = []

    def step(params, *rest):
        result = compiled_update(Net())(params, *rest)
        used_up.extend(leaf.is_deleted() for leaf in jax.tree.leaves(params))
        return result

    path = record(lambda: fit(step=step), inside=inside)

    assert used_up == [True] * 12
    assert notes(path, "unseen") == []


def test_the_shadow_does_not_give_away_an_input(record):
    moved = jax.jit(lambda x: jax.device_put(x, jax.devices()[0], donate=True) * 2)
    x, results = jnp.array(rows(0)), []

    record(lambda: results.append(moved(x)), inside=True)

    assert not x.is_deleted()
    np.testing.assert_array_equal(results[0], rows(0) * 2)


def test_side_effects_happen_once(record, capsys):
    calls, counter = [], jax.new_ref(jnp.zeros(()))

    def noted(name, x):
        calls.append(name)
        return x

    def turn(x, _):
        jax.debug.print("printed")
        jax.debug.callback(functools.partial(noted, "debug"), x)
        return x * 2, None

    @jax.jit
    def step(x):
        calls.append("traced")
        counter[...] += 1
        x = jax.lax.scan(turn, x, length=2)[0]
        io = jax.experimental.io_callback(functools.partial(noted, "io"), x, x)
        return io + jax.pure_callback(functools.partial(noted, "pure"), x, x)

    path = record(lambda: (step(rows(0)), jax.effects_barrier()), inside=True)

    assert sorted(calls) == ["debug", "debug", "io", "pure", "traced"]
    assert capsys.readouterr().out == "printed\n" * 2
    assert counter[...] == 1
    assert any("leaves out lax.pure_callback" in text for text in notes(path, "blind spot"))


def test_a_callback_that_differs_is_not_blamed_on_the_compiler(contrast):
    offset = [0]

    @jax.jit
    def step(x):
        return jax.pure_callback(lambda x: np.asarray(x) + offset[0], x, x) * 2

    def train(faulty):
        offset[0] = int(faulty)
        step(rows(0))

    assert "depends on Python code" in " ".join(only_finding(contrast(train, inside=True), "unexplained").evidence)


def test_when_only_the_real_call_differs_it_is_inside_the_compiled_step(contrast):
    def train(fast_math):
        options = {"xla_cpu_enable_fast_math": True, "xla_backend_optimization_level": 0} if fast_math else {}
        fit(step=jax.jit(functools.partial(update, Net()), compiler_options=options))

    finding = only_finding(contrast(train, inside=True), "unexplained")

    assert finding.summary == "the difference is inside the compiled step"
    assert finding.op == "update"


def test_long_loops_are_cut_short_and_say_so(record, monkeypatch):
    monkeypatch.setattr(shadow, "MAX_EQUATIONS", 1)
    monkeypatch.setattr(shadow, "MAX_TURNS", 2)

    path = record(lambda: jax.jit(loss_of, static_argnums=1)(initial(), Net(in_while), rows(0)), inside=True)

    coarser, gave_up = notes(path, "blind spot")
    assert "each turn of a loop as one op" in coarser
    assert "gave up on a while loop" in gave_up


def test_a_failing_shadow_leaves_the_real_call_recorded(record, monkeypatch):
    monkeypatch.setattr(shadow.private, "evaluate", None)

    path = record(fit, inside=True)

    assert "Running update again op by op failed" in notes(path, "blind spot")[0]
    assert bisect_repro.compare(path, record(fit)).exit_code == 0


def test_check_looks_inside_by_itself():
    source = (FIXTURES / "jax" / "traced_clock.py").read_text()
    source = "import sys\n" + source.replace("time.perf_counter() - started", "len(sys.argv)")
    command = [sys.executable, str(script(source))]
    done = run("check", "--json", "--against", shlex.join([*command, "again"]), "--", *command)

    finding = json.loads(done.stdout)["findings"][0]
    assert done.returncode == 1
    assert (finding["op"], finding["module"], finding["step"]) == ("lax.mul", "gate", 0)
    assert finding["stack"][0]["source"].endswith("# fault")
