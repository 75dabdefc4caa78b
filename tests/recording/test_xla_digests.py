"""The digests and sketches that JAX, TensorFlow and Keras make on a device, here on a CPU with `digest="device"`."""

import json
import operator
import os
import subprocess
import sys

import jax
import jax_support
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from benchmarks.device_cost_xla import cost_of_a_step
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import ROOT, only_finding

import bisect_repro
from bisect_repro.adapters.jax import device as in_jax
from bisect_repro.adapters.tensorflow import device as in_tensorflow
from bisect_repro.adapters.tensorflow import private as tensorflow_private
from bisect_repro.recording.compiled import xla_math
from bisect_repro.recording.compiled.xla_queue import Job
from bisect_repro.trace.events import Entry, Kind, Role
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.sketch import BLOCK, sketch

VALUES = np.random.default_rng(0).normal(size=(6, 100)).astype("float32") * 9
NARROW = ("bool", "int8", "float16", ml_dtypes.bfloat16, "float32", "complex64")
DEVICES = {
    "jax": (in_jax.JaxDevice, lambda values: in_jax.parts_of(jax.device_put(values))[0], NARROW),
    "tensorflow": (
        in_tensorflow.TensorFlowDevice,
        lambda values: in_tensorflow.whole(tf.constant(values)),
        (*NARROW, "float64"),
    ),
}


def run(framework, job, arrays):
    kind, part_of, _ = DEVICES[framework]
    device = kind(operator.call)
    results = device.to_host(device.launch(job, [part_of(array) for array in arrays]))
    assert not getattr(device, "_failed", None)
    return results


def digests_in(path):
    with Reader(path) as capture:
        assert capture.finished, capture.ending
        return {slot.digest for site in capture.sites for slot in site.slots if slot.shape}


def story(path):
    """Each event with the events that it read from, which must not depend on where digests are made."""
    with Reader(path) as capture:
        events = [event for step in capture.steps for event in capture.events(step)]
    return [(event.site.op, event.site.derived, [each.source for each in event.operands]) for event in events]


def test_no_flip_of_two_bits_and_no_swap_leaves_a_sum_as_it_was():
    """Even one sum of the four, which should miss one change in 2**17. With whole words it would miss every other."""
    random, words = np.random.default_rng(0), VALUES.view("uint32").ravel()
    before, missed = xla_math.sums_on_host(words), 0
    for bit in [31, 15, 0, 23] * 250:
        places = random.choice(len(words), 2, replace=False)
        flipped, swapped = words.copy(), words.copy()
        flipped[places] ^= np.uint32(1 << bit)
        swapped[places] = words[places[::-1]]
        missed += sum((xla_math.sums_on_host(changed) == before).sum() for changed in (flipped, swapped))
    assert missed <= 1
    assert (xla_math.sums_on_host(-VALUES) != before).all()


def test_keys_of_a_sign_bit_behave_as_random_ones():
    """Two sign flips cancel in one sum as often as the bound says, and in no two places do they cancel in all."""

    class Unsummed(xla_math._InNumPy):
        sums = staticmethod(np.stack)

    count = 2**18
    signs, places = np.full(count, 2**31, "uint32"), np.arange(count, dtype="uint32")
    changes = xla_math.keyed_sums(Unsummed(), signs, places, True)
    for of_one_sum in changes:
        repeats = np.unique(of_one_sum, return_counts=True)[1]
        assert (repeats * (repeats - 1)).sum() / count**2 == pytest.approx(2**-17, rel=0.02)
    either_way = np.concatenate([changes, -changes], axis=1).T.copy()
    assert len(np.unique(either_way.view("V16"))) == 2 * count


@pytest.mark.parametrize("framework", DEVICES)
def test_a_device_gives_the_hosts_sums_and_sketches(framework):
    arrays = [VALUES.astype(dtype) for dtype in DEVICES[framework][2]]
    arrays.append(np.array([0.0, -0.0, np.nan, 1e-45, np.inf], "float32"))
    (sums,) = run(framework, Job.DIGEST, arrays)
    assert np.array_equal(sums, [xla_math.sums_on_host(array) for array in arrays])

    mask = np.where(VALUES.repeat(9, 0) > 0, np.finfo("float32").min, np.float32(0))
    arrays = [*arrays[3:-1], mask, np.resize(VALUES, 33 * BLOCK + 5)]
    results = run(framework, Job.SKETCH, arrays)
    for array, usual, huge in zip(arrays, results[::2], results[1::2], strict=True):
        expected = sketch(array)
        assert abs(xla_math.sketch_of(usual, huge) - expected).max() < 1e-6 * abs(expected).max()


def test_jax_with_64_bits():
    with jax.enable_x64(True):
        (sums,) = run("jax", Job.DIGEST, [VALUES.astype("float64") / 7])
    assert np.array_equal(sums[0], xla_math.sums_on_host(VALUES.astype("float64") / 7))


def test_jax_keeps_its_bits_and_its_story_with_donated_buffers(record):
    ends = []

    def train(order=slice(None)):
        ends.append(jax_support.bits(jax_support.fit(batch=lambda step: jax.device_put(jax_support.rows(step)[order]))))

    train()
    host, a, b = record(train), record(train, digest="device"), record(train, digest="device")
    assert ends[1:] == ends[:1] * 3
    assert (digests_in(host), digests_in(a)) == ({""}, {"", xla_math.DIGEST_NAME})
    assert story(a) == story(host)
    assert bisect_repro.compare(a, b).verdict == "identical"
    assert not bisect_repro.compare(a, host).findings
    only_finding(bisect_repro.compare(a, record(train, slice(None, None, -1), digest="device")), "data", 0)


def test_how_an_array_is_sharded_does_not_change_its_digest():
    mesh, values = Mesh(jax.devices()[:2], "x"), VALUES.astype(ml_dtypes.bfloat16)
    double = jax.jit(lambda x: x + x, donate_argnums=0)
    for number, split in enumerate([(), ("x",), (None, "x")]):
        with bisect_repro.capture(f"{number}.h5", digest="device") as recording, jax.set_mesh(mesh):
            array = jax.device_put(values, NamedSharding(mesh, PartitionSpec(*split)))
            recording.record("array", array)
            double(array)
            assert array.is_deleted()
        with Reader(f"{number}.h5") as capture:
            (recorded,) = next(iter(capture.events(0, Kind.RECORD))).operands
            assert recorded.digest == xla_math.digest_of([xla_math.sums_on_host(values)])
            assert np.array_equal(capture.value(recorded), values)


def test_jax_leaves_the_scripts_checks_and_logs_alone(record, caplog):
    array = jax.device_put(np.full((3, 107), np.nan, "float32"))
    with (
        bisect_repro.capture("a.h5", digest="device", budget=0) as recording,
        jax.debug_nans(True),
        jax.log_compiles(True),
        jax.no_tracing(True),
        jax.transfer_guard("disallow_explicit"),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        recording.record("array", array)
    assert digests_in("a.h5") == {xla_math.DIGEST_NAME}
    assert not caplog.records


@pytest.mark.parametrize("back", [jax.device_put, np.asarray])
def test_a_result_is_known_again_after_a_trip_through_numpy(record, back):
    negate = jax.jit(lambda x: -x)
    path = record(lambda: negate(back(np.array(negate(np.resize(VALUES, 2**14))))), digest="device")
    entries = [event for event in jax_support.events(path, Kind.ENTRY) if event.site.op == Entry.NEW]
    assert [len(event.of_role(Role.INPUT)) for event in entries] == [0, 1]


def train_in_tensorflow(ends, scale=1.0):
    tf.random.set_seed(0)
    weights = tf.Variable(VALUES.T)

    def update(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.matmul(x, weights))
        weights.assign_sub(tape.gradient(loss, weights))

    update(tf.constant(VALUES))
    compiled = tf.function(update, autograph=False)
    for step in range(2):
        compiled(tf.constant(VALUES * np.float32(scale if step else 1)))
    ends.append((weights.numpy().tobytes(), tf.random.uniform([]).numpy()))
    tf.random.set_seed(None)


def test_tensorflow_keeps_its_bits_and_its_story(record, monkeypatch):
    ends = []
    train_in_tensorflow(ends)
    host = record(train_in_tensorflow, ends)
    a, b = (record(train_in_tensorflow, ends, digest="device") for _ in range(2))
    assert ends[1:] == ends[:1] * 3
    assert (digests_in(host), xla_math.DIGEST_NAME in digests_in(a)) == ({""}, True)
    assert story(a) == story(host)
    assert bisect_repro.compare(a, b).verdict == "identical"
    assert not bisect_repro.compare(a, host).findings
    only_finding(bisect_repro.compare(a, record(train_in_tensorflow, [], -1.0, digest="device")), "data", 2)

    def fail(*_):
        raise tf.errors.InternalError(None, None, "libdevice not found")

    monkeypatch.setattr(tensorflow_private, "run_function", fail)
    assert bisect_repro.compare(a, record(train_in_tensorflow, [], digest="device")).verdict == "identical"


@pytest.mark.parametrize(("framework", "waits"), [("jax", 1), ("tensorflow", 3)])
def test_a_step_takes_few_launches_and_waits(framework, waits):
    cost = cost_of_a_step(framework, "device", layers=1, width=8)
    assert cost["launches"] <= 5
    assert cost["waits"] <= waits


def test_keras_on_jax():
    command = [sys.executable, ROOT / "tests" / "programs" / "keras_on_a_device.py"]
    done = subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "jax"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(set(json.loads(done.stdout))) == 1, "recording changed the weights"
    assert xla_math.DIGEST_NAME in digests_in("a.h5")
    assert story("a.h5") == story("host.h5")
    assert bisect_repro.compare("a.h5", "b.h5").verdict == "identical"
    only_finding(bisect_repro.compare("a.h5", "reversed.h5"), "data", 0)
    assert jax_support.events("gpu.h5", Kind.CALL)[-1].setting("autotuned") == "matrix products"
    assert jax_support.events("a.h5", Kind.CALL)[-1].setting("autotuned") is None
