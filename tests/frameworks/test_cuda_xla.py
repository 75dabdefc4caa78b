"""JAX and TensorFlow on a real GPU. Skipped without one.

Each run is a process of its own, since each framework takes most of a GPU's memory and tunes its kernels only once.
"""

import functools
import shutil
import subprocess
import sys

import pytest
from support import capture, compare_json, script

import bisect_repro
from bisect_repro.recording.compiled.xla_math import DIGEST_NAME
from bisect_repro.trace.facts import Fact, Tuned
from bisect_repro.trace.reader import Reader

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a CUDA device")
ATTEMPTS = 4
PROBES = {
    "jax": "import jax; jax.devices('cuda')",
    "tensorflow": "import tensorflow as tf; assert tf.config.list_physical_devices('GPU')",
}
SCRIPTS = {
    "jax": """
        import hashlib, jax, numpy as np, optax
        random = np.random.default_rng(0)
        x = jax.device_put(random.normal(size=(32, 64, 32, 32)).astype("float32"))
        kernel = jax.device_put(random.normal(size=(64, 64, 3, 3)).astype("float32"))

        def update(kernel, x):
            loss_of = lambda kernel: (jax.lax.conv(x, kernel, (1, 1), "SAME") ** 2).mean()
            loss, gradient = jax.value_and_grad(loss_of)(kernel)
            return optax.apply_updates(kernel, -0.1 * gradient), loss

        update = jax.jit(update, donate_argnums=0)
        for _ in range(3):
            kernel, loss = update(kernel, x)
        print(hashlib.sha256(np.asarray(kernel)).hexdigest())
    """,
    "tensorflow": """
        import hashlib, numpy as np, tensorflow as tf
        random = np.random.default_rng(0)
        x = tf.identity(random.normal(size=(32, 32, 32, 64)).astype("float32"))
        kernel = tf.Variable(random.normal(size=(3, 3, 64, 64)).astype("float32"))

        @tf.function
        def update(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.nn.conv2d(x, kernel, 1, "SAME") ** 2)
            kernel.assign_sub(0.1 * tape.gradient(loss, kernel))
            return loss

        for _ in range(3):
            update(x)
        print(hashlib.sha256(kernel.numpy()).hexdigest())
    """,
}
DETERMINISTIC = {"XLA_FLAGS": "--xla_gpu_deterministic_ops=true", "TF_DETERMINISTIC_OPS": "1"}


@functools.cache
def has_gpu(framework):
    return subprocess.run([sys.executable, "-c", PROBES[framework]], capture_output=True).returncode == 0


@pytest.fixture(params=SCRIPTS)
def framework(request):
    if not has_gpu(request.param):
        pytest.skip(f"{request.param} finds no CUDA device")
    script(SCRIPTS[request.param])
    return request.param


def train(output, *options):
    return capture(output, sys.executable, "train.py", options=options)


def settings_of(path, fact):
    with Reader(path) as run:
        return {value for site in run.sites for name, value in site.settings if name == fact}


def test_digests_are_made_on_the_gpu_and_change_nothing(framework, monkeypatch):
    for name, value in DETERMINISTIC.items():
        monkeypatch.setenv(name, value)
    plain = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, check=True)
    assert train("a.h5").stdout == train("b.h5").stdout == plain.stdout
    with Reader("a.h5") as run:
        assert ("cuda:0", DIGEST_NAME) in {(slot.device, slot.digest) for site in run.sites for slot in site.slots}
    assert bisect_repro.compare("a.h5", "b.h5").verdict == "identical"
    assert settings_of("a.h5", Fact.AUTOTUNED) == {Tuned.NOTHING}
    train("host.h5", "--digest", "host")
    assert not bisect_repro.compare("a.h5", "host.h5").findings


def test_the_gpu_and_its_autotuning_are_recorded(framework):
    train("a.h5")
    names = {"jax": ["JAX device"], "tensorflow": ["TensorFlow's GPU", "TensorFlow's CUDA", "TensorFlow's cuDNN"]}
    with Reader("a.h5") as run:
        assert all(run.environment.get(name) for name in names[framework])
    assert settings_of("a.h5", Fact.AUTOTUNED) == {Tuned.CONVOLUTIONS}


def test_autotuning_is_named_when_runs_differ(framework):
    train("a.h5")
    for attempt in range(ATTEMPTS):
        train(f"{attempt}.h5")
        _, report = compare_json("a.h5", f"{attempt}.h5")
        if report["findings"]:
            first = report["findings"][0]
            assert "cudnn-algorithm" in (first["cause"], *first["alternatives"])
            return
    pytest.skip(f"this GPU gave the same bits in {ATTEMPTS + 1} runs")
