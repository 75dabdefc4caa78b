"""Keras on JAX and on PyTorch. A process has one back end, so each gets a process that makes several captures."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT, only_finding, sources

import bisect_repro

COMPILE_ONCE = {"JAX_COMPILATION_CACHE_DIR": "compiled", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


@pytest.mark.parametrize("back_end", ["jax", "torch"])
def test_back_end(back_end):
    command = [sys.executable, ROOT / "tests" / "programs" / "keras_back_end.py"]
    env = os.environ | COMPILE_ONCE | {"KERAS_BACKEND": back_end}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "bisect-repro:" not in done.stderr
    facts = json.loads(done.stdout)

    assert facts["back end"] == back_end
    assert len(set(facts["digests"])) == 1, "recording changed the weights"
    assert len(set(facts["train functions"])) == 1, "a hook outlived its capture"
    assert (facts["ending"]["status"], facts["ending"]["step"]) == ("complete", 3)
    assert bisect_repro.compare("a.h5", "b.h5").verdict == "identical"

    finding = bisect_repro.compare("a.h5", "seed.h5").findings[0]
    assert (finding.cause, finding.origin[0].source) == ("rng", "keras.utils.set_random_seed(seed)")
    assert "training=True" in sources(only_finding(bisect_repro.compare("a.h5", "draw.h5"), "rng", 2))
    assert "train_on_batch" in sources(only_finding(bisect_repro.compare("a.h5", "data.h5"), "data", 2))
    finding = only_finding(bisect_repro.compare("inside.h5", "layer.h5"), "config", 0)
    assert (finding.module, finding.stack[0].source) == ("hidden", "return super().call(features) * self.gain")
    with bisect_repro.load("inside.h5") as trace:
        assert {"hidden", "dropout", "dense"} <= set(trace.layers(1))
        assert trace.activation(1, "hidden").shape == trace.activation_gradient(1, "hidden").shape == (16, 8)
