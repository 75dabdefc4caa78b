"""Makes the table in docs/contributing/patches.md from what a recording really replaces.

`python tests/patch_list.py` writes it again.
"""

import importlib
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from bisect_repro.recording.hooking.patches import full_name, patched_attributes
from bisect_repro.recording.results.savers import SAVERS

PAGE = Path(__file__).resolve().parent.parent / "docs" / "contributing" / "patches.md"
HEADER = "| Owner | Replaced |\n|---|---|\n"
LIBRARIES = [
    *("multiprocessing.pool", "concurrent.futures.thread", "numpy.random"),
    *("torch", "torch._dynamo", "torch._inductor.compile_fx", "torch.export"),
    *("jax", "flax.linen", "flax.nnx", "optax", "tensorflow", "keras"),
    *("torch.onnx", "onnxruntime"),
    *("sklearn.decomposition", "sklearn.metrics", "sklearn.model_selection", "xgboost", "lightgbm"),
    *(saver.module for saver in SAVERS),
]
# Each release of a library has other members in these families, so each is one row.
SUBCLASSES = {
    "flax.nnx.module.Module": "`__call__`",
    "keras.src.optimizers.base_optimizer.BaseOptimizer": "`apply`",
    "sklearn.utils._metadata_requests._MetadataRequester": "`__init__`, `fit`, `predict`, `split` and their kin",
    "sklearn.utils._set_output._SetOutputMixin": "`__init__`, `fit`, `transform` and their kin",
    "torch.optim.lr_scheduler.LRScheduler": "`load_state_dict`",
}
DRAWS = "What draws, seeds or sets the state"
EVALUATES = "Public functions that take a `random_state`, an estimator or true labels"
MEMBERS = {
    **dict.fromkeys(["random", "random.Random", "numpy.random", "numpy.random.mtrand.RandomState"], DRAWS),
    "numpy.random._generator.Generator": DRAWS,
}


def row_of(owner, name):
    ancestors = [full_name(kind) for kind in owner.__mro__[1:]] if isinstance(owner, type) else []
    for base, methods in SUBCLASSES.items():
        if base in ancestors:
            return f"`{base}`, each subclass", methods
    if full_name(owner).startswith("sklearn.") and full_name(owner).endswith("Mixin") and name != "__init_subclass__":
        return "`sklearn`, its mixins", "`predict`, `score` and their kin"
    if full_name(owner).startswith("sklearn.") and not isinstance(owner, type) and name != "fn":
        return "`sklearn`, its packages", EVALUATES
    return f"`{full_name(owner)}`", MEMBERS.get(full_name(owner), f"`{name}`")


def write_table(file):
    """Runs under a recording."""
    for library in LIBRARIES:
        importlib.import_module(library)
    sys.modules["torch"].ones(1)  # a command that records nothing fails
    rows = defaultdict(set)
    for owner, name in patched_attributes():
        if full_name(owner).startswith("triton."):  # only some builds of torch come with it
            continue
        row, replaced = row_of(owner, name)
        rows[row].add(replaced)
    lines = [f"| {row} | {', '.join(sorted(rows[row]))} |\n" for row in sorted(rows)]
    Path(file).write_text(HEADER + "".join(lines), encoding="utf-8")


def table():
    with tempfile.TemporaryDirectory() as folder:
        capture = [sys.executable, "-m", "bisect_repro", "capture", "-o", f"{folder}/a.h5", "--inside"]
        command = [*capture, __file__, f"{folder}/table.md"]
        subprocess.run(command, check=True, env=os.environ | {"KERAS_BACKEND": "tensorflow"})
        return Path(folder, "table.md").read_text(encoding="utf-8")


if __name__ == "__main__":
    if sys.argv[1:]:
        write_table(sys.argv[1])
    else:
        introduction = PAGE.read_text(encoding="utf-8").partition(HEADER)[0]
        PAGE.write_text(introduction + table(), encoding="utf-8")
