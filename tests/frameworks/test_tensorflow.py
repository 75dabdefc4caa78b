"""TensorFlow with no Keras: eager ops, tapes, tf.function, generators and tf.data."""

import itertools
import json
import threading

import numpy as np
import pytest
import tensorflow as tf
from support import FIXTURES, evidence, fit, only_finding, run, sources
from tensorflow_support import X, Y, bits, blind_spots, captured, steps_of, unseeded_afterwards, verdict  # noqa: F401

import bisect_repro
from bisect_repro.adapters.tensorflow import private, settings
from bisect_repro.trace.reader import Reader


def descend(noise=lambda step: 0.0, batches=None, compiled=False, gain=1.0):
    tf.random.set_seed(0)
    weights = tf.Variable(tf.random.normal((8, 1)))

    def update(x, y):
        with tf.GradientTape() as tape:
            scaled = tf.nn.dropout(x, 0.1) * gain
            loss = tf.reduce_mean((scaled @ weights - y) ** 2)
        weights.assign_sub(0.1 * tape.gradient(loss, weights))
        return loss

    update = tf.function(update) if compiled else update
    for step, (x, y) in enumerate(batches() if batches else [(tf.constant(X), tf.constant(Y))] * 3):
        update(x + noise(step), y)
    return [weights]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("level", ["ops", "layers", "steps"])
def test_a_loop_is_left_alone_and_its_updates_are_the_steps(level, compiled):
    def train():
        return descend(compiled=compiled)

    results = [captured(name, train, level=level, inside=True) for name in ("a.h5", "b.h5")]

    assert results == [bits(train())] * 2
    assert (steps_of("a.h5"), verdict("a.h5", "b.h5")) == (3, "identical")


def test_gradients_go_by_the_name_in_the_script(record):
    with bisect_repro.load(record(descend)) as eager:
        gradient = eager.parameter_gradient(0, "weights")
    assert gradient.shape == (8, 1) and gradient.any()


def test_a_window_of_steps(record):
    with bisect_repro.load(record(lambda: descend(compiled=True), steps="1:2")) as trace:
        assert trace.steps == [1]


def test_an_extra_draw_from_the_global_generator(contrast):
    def train(faulty):
        def noise(step):
            if faulty and step == 1:
                tf.random.uniform([1])
            return 0.0

        descend(noise)

    assert "tf.random.uniform([1])" in sources(only_finding(contrast(train), "rng", 1))


def test_a_generator_with_no_seed(contrast):
    def train(_):
        generator = tf.random.Generator.from_non_deterministic_state()
        descend(tf.function(lambda _: generator.normal([8])))

    finding = only_finding(contrast(train), "rng", 0)
    assert "from_non_deterministic_state" in sources(finding)
    assert finding.fix == ["tf.random.Generator.from_seed(0)"]


def test_a_function_that_draws_with_no_seed(contrast):
    def train(_):
        weights = tf.Variable(tf.ones(4))
        tf.function(lambda: weights.assign_add(tf.random.normal([4])))()

    finding = only_finding(contrast(train), "rng")
    assert "tf.random.normal" in sources(finding)
    assert finding.fix == ["tf.random.set_seed(0)"]


@pytest.mark.parametrize("compiled", [False, True])
def test_an_ops_own_seed_is_told_from_the_global_one(contrast, compiled):
    def train(faulty):
        def noise():
            return tf.random.normal([8], seed=70 + faulty)

        draw = tf.function(noise) if compiled else noise
        descend(lambda _: draw())

    finding = only_finding(contrast(train), "rng", 0)
    assert "70 in run A and 71 in run B" in evidence(finding)
    assert "seed=70 + faulty" in sources(finding)


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def test_a_shuffle_with_another_seed(contrast):
    def train(faulty):
        descend(batches=lambda: dataset().shuffle(32, seed=5 + faulty).batch(16))

    finding = only_finding(contrast(train), "rng", 0)
    assert "5 in run A and 6 in run B" in evidence(finding)
    assert "shuffle" in finding.origin[0].source


def test_a_seeded_pipeline_agrees(contrast):
    def batches():
        noisy = dataset().shuffle(32).map(lambda x, y: (x + tf.random.normal([8]), y))
        return noisy.batch(16).repeat(2).prefetch(2)

    assert contrast(lambda _: descend(batches=batches)).verdict == "identical"


def test_random_ops_in_a_parallel_map(contrast):
    """Which thread comes first cannot be arranged, so the rows are put in another order by hand."""

    def train(faulty):
        rows = tf.data.Dataset.from_tensor_slices((X[::-1] if faulty else X, Y))
        descend(batches=lambda: rows.map(lambda x, y: (x + tf.random.normal([8]), y), num_parallel_calls=2).batch(32))

    finding = only_finding(contrast(train), "rng", 0)
    assert "num_parallel_calls=2" in finding.origin[0].source
    assert finding.fix[0] == "tf.config.experimental.enable_op_determinism()"


def test_a_generator_that_a_dataset_moves_is_read_anew(record):
    def train():
        generator = tf.random.Generator.from_seed(0)
        draw = tf.function(lambda: generator.normal([1]))
        batches = iter(tf.data.Dataset.range(1).map(lambda _: generator.normal([1])))
        draw()
        next(batches)
        draw()

    with Reader(record(train)) as capture:
        events = list(capture.events(0, "call"))
    left, found = events[0].of_role("out")[-1], events[-1].of_role("in")[-1]
    assert (left.slot.name, found.slot.name) == ("generator", "generator")
    assert left.digest != found.digest


def test_a_constant_in_a_function_is_placed_by_looking_inside(contrast):
    def train(faulty):
        descend(compiled=True, gain=3.0 if faulty else 2.0)

    assert "--inside" in only_finding(contrast(train), "config", 0).fix[0]
    finding = only_finding(contrast(train, inside=True), "config", 0)
    assert (finding.op, finding.stack[0].source) == ("Mul", "scaled = tf.nn.dropout(x, 0.1) * gain")


def test_looking_inside_follows_control_flow_and_repeats_no_effect(contrast):
    calls = []

    def train(faulty):
        total = tf.Variable(tf.ones(4))
        gain = 3.0 if faulty else 2.0

        @tf.function
        def grow():
            tf.py_function(lambda: calls.append(1), [], [])
            for turn in tf.range(3):
                if turn == 1:
                    total.assign(total * gain)

        grow()
        assert total.numpy().tolist() == [gain] * 4

    finding = contrast(train, inside=True).findings[0]
    assert (finding.op, finding.stack[0].source) == ("Mul", "total.assign(total * gain)")
    assert len(calls) == 2


def test_a_difference_in_the_shadow_alone_decides_nothing(contrast, monkeypatch):
    real, gains = private.run_op, itertools.count(2)

    def unsteady(op, inputs, attributes, outputs):
        results = real(op, inputs, attributes, outputs)
        return [results[0] * float(next(gains))] if op == "MatMul" else results

    monkeypatch.setattr(private, "run_op", unsteady)
    assert contrast(lambda _: descend(compiled=True), inside=True).verdict == "equivalent"
    assert next(gains) > 2


def test_each_way_of_looking_at_a_function_says_what_it_misses(record):
    def elsewhere():
        thread = threading.Thread(target=tf.function(lambda: tf.ones(2) * 2))
        thread.start()
        thread.join()

    assert "--inside shows its ops" in blind_spots(record(lambda: descend(compiled=True)))
    assert "can round differently" in blind_spots(record(lambda: descend(compiled=True), inside=True))
    assert "Threads that ran no model" in blind_spots(record(elsewhere))


def test_recording_by_hand_and_naming_a_module():
    module = tf.Module()
    module.blocks = [tf.Variable([1.0, 2.0])]
    with bisect_repro.capture("a.h5", model=module) as capture:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(module.blocks[0] ** 2)
        tape.gradient(loss, module.blocks)
        capture.record("both", {"loss": loss, "weights": module.blocks[0], "half": tf.ones(2, tf.bfloat16)})
        capture.record("empty", tf.zeros((0, 3)))

    with bisect_repro.load("a.h5") as trace:
        assert trace.recorded(0, "empty").shape == (0, 3)
        assert trace.parameter_gradient(0, "blocks.0").tolist() == [2, 4]
        assert (trace.recorded(0, "both.loss"), trace.recorded(0, "both.weights").tolist()) == (5, [1, 2])


def test_strings_and_ragged_tensors(contrast):
    def split(faulty):
        words = tf.strings.split(tf.constant(["a b", "d" if faulty else "c"]))
        np.asarray(tf.strings.length(words).flat_values)

    only_finding(contrast(split), "data")


def test_a_program_that_does_not_use_it_gets_nothing_from_its_adapters(record):
    with Reader(record(fit)) as capture:
        notes = json.dumps([note for note in capture.all_notes() if note[0] in ("advice", "blind spot")]).lower()
        assert not {"tensorflow", "keras"} & capture.environment.keys()
    assert "tf." not in notes and "keras" not in notes


def test_a_racing_op_and_its_remedy(record):
    if settings.threads() < 2:
        pytest.skip("needs two cores")
    source = np.random.default_rng(0)
    change = tf.IndexedSlices(source.standard_normal((200_000, 64), "float32"), source.integers(2000, size=200_000))

    def scatter():
        table = tf.Variable(tf.zeros((2000, 64)))
        for _ in range(3):
            table.scatter_add(change)

    paths = record(scatter), record(scatter)
    only_finding(bisect_repro.compare(*paths), "atomic-reduction")
    with Reader(paths[0]) as capture:
        remedy = capture.advice.recipes("atomic-reduction")[0].paste
    try:
        exec(remedy)
        assert verdict(record(scatter), record(scatter)) == "identical"
    finally:
        private.config.disable_op_determinism()


def test_check_looks_inside_a_function_by_itself():
    """It is stopped before it tries remedies, since each run takes seconds to import TensorFlow."""
    done = run("check", "--json", "--keep-writes", "--max-reruns", 4, "--", FIXTURES / "tensorflow" / "scatter_race.py")

    (finding,) = json.loads(done.stdout)["findings"]
    assert (finding["cause"], finding["op"]) == ("atomic-reduction", "ResourceScatterAdd")
    assert finding["stack"][0]["source"].endswith("# fault")
    assert "enable_op_determinism()" in " ".join(finding["fix"])
