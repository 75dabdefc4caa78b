"""The time of each command and interface over that of a plain run, for each framework, at two sizes.

    python tests/benchmarks/interfaces.py [--sizes 1 10] [--skip INTERFACE] [FRAMEWORK ...]

Each figure is one whole process, start-up included. A size multiplies the number of layers, or of an estimator's rows.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = str(Path(sys.executable).with_name("bisect-repro"))
PRELUDE = """
import sys
import numpy as np
size, seed = int(sys.argv[1]), None if "unseeded" in sys.argv else 0
nudge = 1.001 if "nudged" in sys.argv else 1.0
data = np.random.default_rng(0)
"""
SCRIPTS = {
    "pytorch": """
import torch
from torch import nn
torch.manual_seed(0) if seed == 0 else torch.seed()
blocks = [nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 48), nn.GELU(), nn.Dropout(0.1)) for _ in range(4 * size)]
model = nn.Sequential(nn.Embedding(99, 48), *blocks, nn.Linear(48, 99))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3 * nudge)
for step in range(40):
    tokens = torch.from_numpy(data.integers(99, size=(16, 8 * (1 + step % 3))))
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print(loss.item())
""",
    "jax": """
import flax.linen as nn, jax, optax
model = nn.Sequential([layer for _ in range(4 * size) for layer in (nn.Dense(48), nn.tanh)])
params = model.init(jax.random.key(np.random.default_rng(seed).integers(2**31)), np.ones((1, 48), "f"))
optimizer = optax.adam(1e-3 * nudge)
moments = optimizer.init(params)
@jax.jit
def update(params, moments, inputs):
    loss, gradients = jax.value_and_grad(lambda params: ((model.apply(params, inputs) - inputs) ** 2).mean())(params)
    changes, moments = optimizer.update(gradients, moments)
    return optax.apply_updates(params, changes), moments, loss
for step in range(40):
    params, moments, loss = update(params, moments, data.standard_normal((64, 48), "f"))
print(loss)
""",
    "keras": """
import keras
if seed == 0:
    keras.utils.set_random_seed(0)
model = keras.Sequential([keras.layers.Dense(48, "tanh") for _ in range(4 * size)])
model.compile(keras.optimizers.Adam(1e-3 * nudge), "mse")
inputs = data.standard_normal((40 * 64, 48), "f")
print(model.fit(inputs, inputs, 64, verbose=0).history["loss"])
""",
    "scikit-learn": """
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
inputs = data.standard_normal((500 * size, 12))
model = make_pipeline(StandardScaler(), ExtraTreesRegressor(20, random_state=seed))
print(cross_val_score(model, inputs, inputs[:, 0] * inputs[:, 1] * nudge, cv=3))
""",
}
IN_A_BLOCK = "import runpy, bisect_repro\nwith bisect_repro.capture('block.h5'):\n    runpy.run_path('train.py')"
TEST = """
import runpy, sys
def test_training(repro_baseline):
    sys.argv[1:] = ["{size}"]
    with repro_baseline():
        runpy.run_path("train.py")
"""


def commands(size):
    """Each interface, in an order in which it finds the files that it needs. A name in brackets is not shown."""
    train = [sys.executable, "train.py", str(size)]
    pytest = [sys.executable, "-m", "pytest", "-q", "test_train.py"]
    return {
        "(warm caches)": train,
        "plain": train,
        "capture": [PROGRAM, "capture", "-o", "a.h5", "--", *train],
        "--lines": [PROGRAM, "capture", "--lines", "-o", "lines.h5", "--", *train],
        "with block": [sys.executable, "-c", IN_A_BLOCK, str(size)],
        "(nudged)": [PROGRAM, "capture", "-o", "b.h5", "--", *train, "nudged"],
        "compare": [PROGRAM, "compare", "a.h5", "b.h5"],
        "--tolerant": [PROGRAM, "compare", "a.h5", "b.h5", "--tolerant"],
        "reports": [PROGRAM, "compare", "a.h5", "b.h5", "--report", "r.html", "--report", "r.md", "--bundle", "r.zip"],
        "check --patch": [PROGRAM, "check", "--patch", "fix.diff", "--", *train, "unseeded"],
        "check --tolerant": [PROGRAM, "check", "--tolerant", "--against", " ".join([*train, "nudged"]), "--", *train],
        "verify --update": [PROGRAM, "verify", "--update", "baseline.h5", "--", *train],
        "verify": [PROGRAM, "verify", "baseline.h5", "--", *train],
        "(plugin's baseline)": [*pytest, "--repro-update"],
        "plugin": pytest,
    }


def seconds_of(command, folder):
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode > 1:  # 1 is a difference
        print(f"\n{' '.join(command)} ended with {done.returncode}: {done.stderr[-300:]}", file=sys.stderr)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("frameworks", nargs="*", default=list(SCRIPTS))
    parser.add_argument("--sizes", type=int, nargs="*", default=[1, 10])
    parser.add_argument("--skip", action="append", default=[], help="leave this interface out; can be repeated")
    options = parser.parse_args()
    for framework in options.frameworks:
        for size in options.sizes:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "train.py").write_text(PRELUDE + SCRIPTS[framework])
                Path(folder, "test_train.py").write_text(TEST.format(size=size))
                wanted = {name: command for name, command in commands(size).items() if name not in options.skip}
                times = {name: seconds_of(command, folder) for name, command in wanted.items()}
            plain = times.pop("plain")
            cells = "  ".join(f"{name} {took / plain:.2f}" for name, took in times.items() if name[0] != "(")
            print(f"{framework}, size {size}: plain {plain:.1f} s  {cells}", flush=True)


if __name__ == "__main__":
    main()
