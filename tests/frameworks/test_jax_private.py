"""What the adapter assumes of JAX's internals, and what happens when that no longer holds."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax_support import bits, events, fit, notes, rows

import bisect_repro
from bisect_repro.adapters.jax import places, private
from bisect_repro.adapters.jax.programs import Program
from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.trace.events import Kind

pytestmark = pytest.mark.quick


def test_a_signature_tells_programs_apart_and_lists_leaves_in_the_programs_order():
    function = jax.jit(lambda size, tree, *, a, b: (tree["x"] + a) * b * size, static_argnums=0)
    x, a, b = jnp.asarray(rows(0)), rows(1), 2.0

    signature, leaves = private.signature(function, (3, {"x": x}), {"b": b, "a": a})

    assert list(map(id, leaves)) == [id(x), id(a), id(b)]
    traced = private.trace(function, (3, {"x": x}), {"b": b, "a": a})
    assert private.paths_of(traced.jaxpr)[0] == ["tree['x']", "a", "b"]
    assert signature == private.signature(function, (3, {"x": x}), {"b": 5.0, "a": a})[0]
    assert signature != private.signature(function, (4, {"x": x}), {"b": b, "a": a})[0]
    assert signature != private.signature(function, (3, {"x": x}), {"b": b, "a": a[:1]})[0]
    with jax.default_matmul_precision("highest"):
        assert signature != private.signature(function, (3, {"x": x}), {"b": b, "a": a})[0]
    assert list(private.static_arguments(function, (3, {"x": x}), {})) == [("size", 3)]


def test_only_a_call_outside_every_transformation_executes():
    traced = []
    jax.make_jaxpr(lambda x: traced.extend([private.executes(), private.is_tracer(x)]))(1.0)

    assert traced == [False, True]
    assert private.executes()
    with jax.disable_jit():
        assert not private.executes()


def test_the_frames_of_a_body_end_where_it_was_entered():
    def body(x):
        return jax.lax.sin(x)

    def outer(x):
        return jax.checkpoint(body)(x)

    (call,) = jax.make_jaxpr(outer)(1.0).eqns
    frames = private.frames_of(call.params["jaxpr"].eqns[0])

    own = [(code.co_name, private.line_of(code, at)) for code, at in frames if code.co_filename == __file__]
    assert own == [("body", body.__code__.co_firstlineno + 1)]


def test_a_jitted_function_under_grad_is_recorded(record):
    @jax.jit
    def inner(x):
        return jnp.tanh(x).sum()

    calls = events(record(jax.grad(inner), jnp.asarray(rows(0))), Kind.CALL)

    assert [(call.site.op, call.site.phase) for call in calls] == [("inner", "forward"), ("inner", "backward")]


def test_methods_that_call_each_other_are_one_layer():
    place = places.Place(scopes=("Net.encode", "Net", "cell.body", "cell", "gate", "ab,bc->ac"))

    assert (place.model, place.layers) == ("Net", ("", "cell", "cell.gate"))


def test_a_scatter_beneath_one_of_jaxs_own_functions_is_known_to_race_on_a_gpu():
    def races(function):
        traced = private.trace(jax.jit(function), (rows(0),), {})
        return Program("step", traced, places.Place(), Stacks(), {}).races_on_gpus

    def looked_up(table):
        return jnp.take(table, jnp.arange(2), axis=0).sum()

    assert (races(looked_up), races(jax.grad(looked_up))) == (False, True)


def test_a_folder_that_is_only_named_after_a_library_is_not_that_library():
    assert places.library_of("/home/me/envs/keras/lib/site-packages/jax/_src/api.py") == ""
    assert places.library_of(linen.__file__) == "flax"


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(jax, "__version_info__", (0, 4, 30)),
        lambda patch: patch.setattr(private, "SEEDING", (private.prng, "renamed")),
    ],
)
def test_an_unsupported_version_gives_one_warning_and_can_still_be_recorded_by_hand(change, monkeypatch, capsys):
    plain = bits(fit())
    change(monkeypatch)

    with bisect_repro.capture("a.h5") as run:
        params = fit()
        run.record("bias", params["params"]["head"]["bias"])

    assert bits(params) == plain
    assert capsys.readouterr().err.count(f"jax {jax.__version__} is not supported") == 1
    assert any("is not supported" in text for text in notes("a.h5", "blind spot"))
    assert (len(events("a.h5", Kind.RECORD)), events("a.h5", Kind.CALL)) == (1, [])


def test_an_unsupported_version_that_is_left_idle_is_not_mentioned(record, monkeypatch, capsys):
    monkeypatch.setattr(jax, "__version_info__", (0, 4, 30))
    monkeypatch.setattr(private.xla_bridge, "backends_are_initialized", lambda: False)

    assert notes(record(functools.partial(rows, 0)), "blind spot") == []
    assert capsys.readouterr().err == ""


def test_internals_that_change_unnoticed_stop_the_recording_and_not_the_training(record, monkeypatch, capsys):
    monkeypatch.setattr(private, "jax_jit", object())  # ours alone, since JAX itself needs the real one
    results = []

    record(lambda: results.append(bits(fit())))

    assert results == [bits(fit())]
    assert "recording stopped" in capsys.readouterr().err
