"""Keras on TensorFlow."""

import runpy
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers
from support import FIXTURES, evidence, only_finding, sources
from tensorflow_support import X, Y, bits, blind_spots, captured, steps_of, unseeded_afterwards, verdict  # noqa: F401

import bisect_repro
from bisect_repro.adapters.keras import private
from bisect_repro.adapters.tensorflow import private as tensorflow_private
from bisect_repro.trace.reader import Reader


def small(optimizer="sgd", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8,)), layers.Dropout(0.2), layers.Dense(1)])
    model.compile(optimizer, "mse", **options)
    return model


def branched(earlier_layers=0):
    """Taps in a graph change the order of this model's sums, and would leave a sequential one alone."""
    keras.backend.clear_session(free_memory=False)
    for _ in range(earlier_layers):
        layers.Dense(1)
    keras.utils.set_random_seed(0)
    inputs = features = keras.Input((8,))
    for _ in range(2):
        features = layers.Add()([features, *(layers.Dense(8, kind)(features) for kind in ("relu", "tanh", "gelu"))])
    model = keras.Model(inputs, layers.Dense(1, name="head")(layers.Dropout(0.2)(features)))
    model.compile("sgd", "mse")
    return model


def fit(model, **options):
    model.fit(X, Y, batch_size=16, verbose=0, **options)
    return model.weights


def test_a_branched_model_keeps_its_bits_and_shows_its_layers():
    def train():
        return fit(branched(), epochs=2)

    plain = bits(train())
    assert [captured("a.h5", train), captured("b.h5", train), captured("c.h5", train, inside=True)] == [plain] * 3
    assert (steps_of("a.h5"), verdict("a.h5", "b.h5"), verdict("a.h5", "c.h5")) == (4, "identical", "equivalent")
    with bisect_repro.load("c.h5") as trace:
        assert {"dense", "dense_5", "add_1", "dropout", "head", ""} <= set(trace.layers(3))
        by_hand = trace.activation(3, "dropout").T @ trace.activation_gradient(3, "head")
        np.testing.assert_allclose(trace.parameter_gradient(3, "head.kernel"), by_hand, rtol=1e-4, atol=1e-5)
    with Reader("c.h5") as capture:
        forward = [event.site for event in capture.events(3, "op") if event.site.phase == "forward"]
    assert [site.op for site in forward if site.module == "head"] == ["MatMul", "BiasAdd"]


def test_layer_names_that_change_the_order_of_sums(contrast):
    finding = only_finding(contrast(lambda faulty: fit(branched(6 * faulty))), "kernel-choice")
    assert "clear_session()" in finding.fix[0]


def test_an_eager_branched_model_keeps_its_bits_and_shows_its_layers():
    def train():
        model = branched()
        for _ in range(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(X, training=True) ** 2)
            model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return model.weights

    assert captured("a.h5", train) == bits(train())
    assert steps_of("a.h5") == 2
    with bisect_repro.load("a.h5") as trace:
        np.testing.assert_allclose(trace.activation_gradient(1, "head"), trace.activation(1, "head") / 16, rtol=1e-6)


def test_callbacks_validation_and_saving():
    def train():
        callbacks = [
            keras.callbacks.ModelCheckpoint("model.keras"),
            keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        ]
        fit(small(metrics=["mae"]), epochs=2, validation_split=0.5, callbacks=callbacks)
        return keras.models.load_model("model.keras").weights

    assert [captured("a.h5", train), captured("b.h5", train)] == [bits(train())] * 2
    assert (steps_of("a.h5"), verdict("a.h5", "b.h5")) == (2, "identical")


def test_a_step_shows_the_batch_the_weights_the_optimizer_and_the_generators(record):
    with Reader(record(lambda: fit(small(optimizers.SGD(momentum=0.9))))) as capture:
        (call,) = capture.events(1, "call")
    names = {operand.slot.name for operand in call.operands}
    assert {"input.0", "dense.kernel", "optimizer.dense.kernel.momentum", "dropout.seed_generator"} <= names


def scaled():
    return optimizers.LossScaleOptimizer(optimizers.SGD())


def split():
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(), {".*bias": optimizers.SGD(0.1)}))


@pytest.mark.parametrize("optimizer", [scaled, split])
@pytest.mark.parametrize("eager", [False, True])
def test_an_optimizer_that_wraps_others_makes_one_step(record, optimizer, eager):
    assert steps_of(record(lambda: fit(small(optimizer(), run_eagerly=eager)))) == 2


def test_several_steps_in_one_call(record):
    path = record(lambda: fit(small(steps_per_execution=2), epochs=2))
    assert steps_of(path) == 4
    assert "takes batches from an iterator" in blind_spots(path)


def test_with_no_optimizer_each_prediction_is_a_step(record):
    def predict():
        keras.Sequential([keras.Input((8,)), layers.Dense(1)]).predict(X, batch_size=16, verbose=0)

    assert steps_of(record(predict)) == 2


def test_a_mirrored_model_has_its_own_names(record):
    def train():
        with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
            model = small()
        fit(model)

    with Reader(record(train)) as capture:
        calls = [call for call in capture.events(1, "call") if call.site.op == "train_step"]
    assert "dense.kernel" in {operand.slot.name for operand in calls[0].operands}


def test_a_model_that_is_older_than_the_capture(record):
    model = small(run_eagerly=True)
    with bisect_repro.load(record(lambda: fit(model, epochs=2), model=model, steps="1:3")) as trace:
        assert trace.steps == [1, 2]
        assert trace.layers(1) == ["dropout", "dense", ""]


def run_fixture(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(FIXTURES / "tensorflow" / f"{name}.py"))


def test_a_partial_seed_and_its_remedy(record, monkeypatch):
    paths = [record(run_fixture, monkeypatch, "partial_seed") for _ in range(2)]
    finding = only_finding(bisect_repro.compare(*paths), "rng", 0)
    assert finding.stack[0].source.endswith("# fault")
    assert finding.fix[0].endswith("keras.utils.set_random_seed(0)")

    def remedied():
        with Reader(paths[0]) as capture:
            exec(capture.advice.seeds[finding.subject].paste)
        run_fixture(monkeypatch, "partial_seed")

    assert verdict(record(remedied), record(remedied)) == "identical"


@pytest.mark.parametrize("level", ["ops", "steps"])
def test_a_prediction_that_moves_recurrent_state(contrast, monkeypatch, level):
    report = contrast(lambda faulty: run_fixture(monkeypatch, "stateful_predict", *["--preview"] * faulty), level=level)

    finding = only_finding(report, "state-reuse", 2)
    assert finding.origin[0].source.endswith("# fault")
    assert "lstm.states.0" in finding.summary


def test_another_learning_rate(contrast):
    report = contrast(lambda faulty: fit(small(optimizers.SGD(0.02 if faulty else 0.01))))
    assert "learning_rate is 0.01 in run A and 0.02 in run B" in evidence(only_finding(report, "config", 0))


def test_an_optimizer_that_is_replaced(contrast):
    def train(faulty):
        model = small(optimizers.SGD(momentum=0.9))
        model.train_on_batch(X, Y)
        if faulty:
            model.compile(optimizers.SGD(momentum=0.9), "mse")
        model.train_on_batch(X, Y)

    assert "optimizer #2" in evidence(only_finding(contrast(train), "config", 1))


def test_an_extra_call_that_draws(contrast):
    def train(faulty):
        model = small()
        model.train_on_batch(X, Y)
        if faulty:
            model(X, training=True)
        model.train_on_batch(X, Y)

    assert "model(X, training=True)" in sources(only_finding(contrast(train), "rng", 1))


def test_another_precision(contrast):
    def train(faulty):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((8,)), layers.Dense(1, dtype="mixed_bfloat16" if faulty else None)])
        model.compile("sgd", "mse")
        model.train_on_batch(X, Y)

    only_finding(contrast(train), "precision", 0)


def hooks():
    owners = [layers.Layer, private.Optimizer, private.Variable, private.RandomInitializer, keras.random.SeedGenerator]
    owners += [optimizers.LossScaleOptimizer, tf.GradientTape, tf.random.Generator, tensorflow_private.Variable]
    owners += [getattr(tensorflow_private, name)[0] for name in ("FUNCTION_CALL", "NEW_ITERATOR", "GLOBAL_SEED")]
    owners += [tensorflow_private.OP_SEEDS[0], tensorflow_private.RECORD_GRADIENT[0]]
    functions = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    return functions, list(tensorflow_private.context.context().op_callbacks)


def test_hooks_are_removed_even_after_an_error():
    before = hooks()
    with pytest.raises(ValueError, match="incompatible"), bisect_repro.capture("a.h5"):
        assert hooks() != before
        small()(X[:, :3])
    assert hooks() == before


@pytest.mark.parametrize(
    ("module", "name", "moved"),
    [
        (tensorflow_private, "FUNCTION_CALL", (tf.GradientTape, "no_such_method")),
        (private, "INITIALIZE", (layers.Layer, "add_weight")),  # it takes other arguments
    ],
    ids=["tensorflow", "keras"],
)
def test_a_release_that_does_not_fit_is_warned_of(monkeypatch, capsys, request, module, name, moved):
    def train():
        return fit(small(run_eagerly=True))

    plain, before = bits(train()), hooks()
    with monkeypatch.context() as patch:
        patch.setattr(module, name, moved)
        assert captured("a.h5", train) == plain

    framework = sys.modules[request.node.callspec.id]
    warning = f"{framework.__name__} {framework.__version__} is not supported"
    assert warning in capsys.readouterr().err
    assert warning in blind_spots("a.h5")
    assert hooks() == before
