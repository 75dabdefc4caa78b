"""Autotuning as a cause under JAX and TensorFlow, on captures written by hand and on a CPU that is called a GPU."""

import os
from pathlib import Path

import jax
import jax_support  # noqa: F401  (it sets the number of devices before JAX starts)
import numpy as np
import pytest
import tensorflow as tf
import torch
from support import evidence

import bisect_repro
from bisect_repro.adapters.jax import advice as jax_advice
from bisect_repro.adapters.jax import arrays
from bisect_repro.adapters.tensorflow import advice as tensorflow_advice
from bisect_repro.adapters.tensorflow import gpus, private, settings, tensors
from bisect_repro.recording.compiled import xla_flags
from bisect_repro.trace.advice import Advice, Topic
from bisect_repro.trace.events import NO_EVENT, Holds, Kind, Look, Phase, Role, Site, Slot, Tag
from bisect_repro.trace.facts import Fact, Tuned
from bisect_repro.trace.layout import Clock, Form
from bisect_repro.trace.notes import End, Environment
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.writer import Writer

IN_TENSORFLOW = {"advice": tensorflow_advice.ADVICE, "tuner": "TensorFlow"}
IMAGE, KERNEL, MATRIX = (np.ones(shape, "float32") for shape in [(1, 3, 3, 1), (2, 2, 1, 1), (2, 2)])


def write(
    path,
    errors,
    tuned=Tuned.CONVOLUTIONS,
    tuner="XLA",
    advice=jax_advice.ADVICE,
    device="cuda:0",
    tags=(),
    gpu="A100",
    given=1,
):
    """One call in each step, whose result is off by that step's error."""
    writer = Writer(Path(path))
    environment = {"JAX device": gpu, tensorflow_advice.GPU: gpu}
    for note in (advice, Environment(environment), End("complete")):
        writer.note(note)
    slots = tuple(
        Slot(role, "w", "float32", (4,), (), device, holds=Holds.PARAMETER) for role in (Role.INPUT, Role.OUTPUT)
    )
    in_force = (Fact.PROGRAM, "same"), (Fact.AUTOTUNER, tuner), (Fact.AUTOTUNED, tuned)
    site = Site(Kind.CALL, "step", Phase.FORWARD, slots, settings=in_force, tags=frozenset(tags), derived=True)
    weights = Slot(Role.OUTPUT, "w", "float32", (4,), (), device, holds=Holds.PARAMETER)
    writer.add(writer.define(Site(Kind.STATE, Look.MODEL, Phase.SETUP, (weights,))), [7], [NO_EVENT], NO_EVENT)
    update = Site(Kind.STATE, Look.UPDATE, Phase.OPTIMIZER, (weights,))
    for step, error in enumerate(errors):
        writer.begin_step(step, Clock.UPDATES)
        event = writer.add(writer.define(site), [given, 2 + bool(error)], [NO_EVENT] * 2, NO_EVENT)
        look = writer.add(writer.define(update), [2 + bool(error)], [event], NO_EVENT)
        writer.keep(event, 1, Form.FULL, np.full(4, 1 + error, "float32"))
        writer.keep(look, 0, Form.FULL, np.full(4, 1 + error, "float32"))
    writer.commit()
    writer.close()


def finding_of(both, errors=(1e-6,), **only_b):
    write("a.h5", [0] * len(errors), **both)
    write("b.h5", errors, **both | only_b)
    return bisect_repro.compare("a.h5", "b.h5").findings[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("work", "cause", "fix"),
    [
        ({}, "cudnn-algorithm", "--xla_gpu_autotune_level=0"),
        ({"tuned": Tuned.MATRIX_PRODUCTS}, "kernel-choice", "--xla_gpu_autotune_level=0"),
        (IN_TENSORFLOW, "cudnn-algorithm", "TF_CUDNN_USE_AUTOTUNE"),
        (IN_TENSORFLOW | {"tuner": "XLA"}, "cudnn-algorithm", "--xla_gpu_autotune_level=0"),
    ],
)
def test_autotuning_is_possible_and_never_more(work, cause, fix):
    finding = finding_of(work)
    assert (finding.cause, finding.confidence) == (cause, "possible")
    assert "does not show which ones it kept" in evidence(finding)
    assert fix in " ".join(finding.fix)
    assert [remedy.name for remedy in finding.remedies] == ["no autotuning"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("work", "errors", "only_b"),
    [
        ({"tuned": Tuned.NOTHING}, [1e-6], {}),
        ({"device": "cpu"}, [1e-6], {}),
        ({}, [1e-6], {"device": "cpu"}),
        ({}, [1e-6], {"given": 9}),
        ({}, [0.5], {}),
        ({}, [0, 1e-6], {}),
    ],
)
def test_autotuning_is_not_blamed(work, errors, only_b):
    assert finding_of(work, errors, **only_b).cause not in ("cudnn-algorithm", "kernel-choice")


@pytest.mark.quick
def test_a_race_stands_beside_it_and_is_tried_second():
    finding = finding_of({"tags": {Tag.RACING}})
    assert (finding.cause, list(finding.alternatives)) == ("cudnn-algorithm", ["atomic-reduction"])
    assert [remedy.name for remedy in finding.remedies] == ["no autotuning", "deterministic ops"]


@pytest.mark.quick
def test_another_gpu_comes_first():
    finding = finding_of(IN_TENSORFLOW, gpu="V100")
    assert (finding.cause, list(finding.alternatives)) == ("platform", ["cudnn-algorithm"])
    assert "V100" in evidence(finding)


@pytest.mark.parametrize(
    ("flags", "autotunes"),
    [
        ("", True),
        ("--xla_gpu_autotune_level=0", False),
        ("--xla_gpu_autotune_level=0 --xla_gpu_autotune_level=4", True),
        ("--xla_gpu_deterministic_ops", False),
        ("--xla_gpu_deterministic_ops=false", True),
        ("--xla_gpu_exclude_nondeterministic_ops=true", False),
        ("--xla_gpu_load_autotune_results_from=tuned.txt", False),
    ],
)
def test_flags(monkeypatch, flags, autotunes):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert xla_flags.autotunes() is autotunes


@pytest.fixture
def called_a_gpu(monkeypatch):
    """Both adapters take the CPU for a GPU. The remedies can set their variables, which are put back."""
    monkeypatch.setattr(os, "environ", {**os.environ, "XLA_FLAGS": "", "TF_CUDNN_USE_AUTOTUNE": "1"})
    monkeypatch.setattr(arrays, "_forms", {})
    monkeypatch.setattr(arrays, "device_name", lambda _: "cuda:0")
    monkeypatch.setattr(settings, "device_name", lambda _: "cuda:0")
    monkeypatch.setattr(tensors, "_form", tensors._form.__wrapped__)
    monkeypatch.setattr(tensors, "_form_on_device", tensors._form_on_device.__wrapped__)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["GPU:0"])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: {"device_name": "A100"})
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: {"cuda_version": "12.5", "cudnn_version": "9"})


def tuning_in(path):
    with Reader(path) as capture:
        in_force = [dict(site.settings) for site in capture.sites]
    return {(each[Fact.AUTOTUNER], each[Fact.AUTOTUNED]) for each in in_force if Fact.AUTOTUNED in each}


def convolve():
    return tf.nn.conv2d(IMAGE, KERNEL, 1, "VALID")


def in_function(work, **options):
    """Only a function with an argument shows its device."""
    return tf.function(lambda x: work() + x, autograph=False, **options)


def compiled_within():
    inner = in_function(lambda: tf.matmul(MATRIX, MATRIX), jit_compile=True)
    tf.function(lambda x: inner(x), autograph=False)(tf.constant(1.0))


TUNED = [
    (lambda: jax.numpy.matmul(MATRIX, MATRIX), jax_advice, "XLA", Tuned.MATRIX_PRODUCTS),
    (lambda: jax.jit(lambda x: jax.numpy.convolve(x, x))(MATRIX[0]), jax_advice, "XLA", Tuned.CONVOLUTIONS),
    (convolve, tensorflow_advice, "TensorFlow", Tuned.CONVOLUTIONS),
    (lambda: in_function(convolve)(tf.constant(1.0)), tensorflow_advice, "TensorFlow", Tuned.CONVOLUTIONS),
    (compiled_within, tensorflow_advice, "XLA", Tuned.MATRIX_PRODUCTS),
]


@pytest.mark.parametrize(("work", "advice", "tuner", "tuned"), TUNED)
def test_what_is_tuned_is_recorded_and_the_remedy_shows(record, request, work, advice, tuner, tuned):
    assert tuning_in(record(work)) == set()
    request.getfixturevalue("called_a_gpu")
    assert tuning_in(record(work, digest="host")) == {(tuner, tuned)}
    (recipe,) = Advice([advice.ADVICE]).recipes(Topic.AUTOTUNING.about(tuner))
    exec(recipe.paste)
    assert tuning_in(record(work, digest="host")) == {(tuner, recipe.sets[1])}


def test_tensorflow_times_no_plain_product_and_nothing_with_op_determinism(record, called_a_gpu, monkeypatch):
    assert tuning_in(record(lambda: tf.matmul(MATRIX, MATRIX), digest="host")) == set()
    monkeypatch.setattr(private, "determinism_is_on", lambda: True)
    assert tuning_in(record(convolve, digest="host")) == {("TensorFlow", Tuned.NOTHING)}


def test_tensorflow_notes_its_gpu(record, called_a_gpu):
    a = record(convolve, digest="host")
    with Reader(a) as capture:
        facts = [capture.environment[f"TensorFlow's {name}"] for name in ("GPU", "CUDA", "cuDNN")]
    # A CUDA build of torch has loaded CUDA 13, which this TensorFlow would not use, and cuDNN 9, which it would.
    assert facts == ["A100", "12.5", str(torch.backends.cudnn.version() or 9)]


def test_tensorflow_asks_nothing_about_a_gpu_that_is_not_used(record, monkeypatch):
    monkeypatch.setattr(gpus, "describe", lambda: pytest.fail("it asked"))
    record(convolve)
