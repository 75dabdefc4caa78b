"""Imports run one way, and each outside library has one home."""

import ast
import subprocess
import sys

import pytest
from support import ROOT, fit

pytestmark = pytest.mark.quick

PACKAGE = ROOT / "bisect_repro"
LEAVES = {"errors", "options", "outputs", "plan", "progress", "version"}
READING = {"reports", "analysis", "diagnosis", "comparison", "trace"}
ALLOWED = {
    "trace": set(),
    "source": {"trace"},
    "recording": {"source", "trace"},
    "adapters": {"recording", "trace"},
    "startup": {"adapters", "protection", "recording", "source", "trace"},
    "protection": set(),
    "launch": {"protection"},
    "collecting": {"launch", "protection", "recording", "source", "trace"},
    "stream": {"recording", "trace"},
    "feeds": {"recording", "stream", "trace"},
    "comparison": {"trace"},
    "diagnosis": {"comparison", "trace"},
    "analysis": {"diagnosis", "comparison", "trace"},
    "reports": READING,
    "experiments": {"collecting", "feeds", "launch", "protection", "recording", "source", "stream", *READING},
    "baselines": {"source", *READING},
    "api": {"baselines", *READING},
    "verification": {"baselines", "startup", *READING},
    "pytest_plugin": {"baselines", "startup", "verification", *READING},
    "cli": {"api", "baselines", "experiments", "launch", "protection", "stream", *READING},
    "assertion": {"api", "startup", "reports"},
    "__init__": {"api", "assertion", "startup", "verification", *READING},
    "__main__": {"cli"},
    **dict.fromkeys(LEAVES, frozenset()),
}
HOMES = {
    "h5py": "trace",
    **dict.fromkeys(["torch", "jax", "flax", "optax", "tensorflow", "keras", "sklearn", "scipy"], "adapters"),
    **dict.fromkeys(["onnx", "onnxruntime"], "adapters"),
    "libcst": "experiments",
    "typer": "cli",
    "pytest": "pytest_plugin",
    "jinja2": "reports",
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize(
    "part", sorted(path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists())
)
def test_directions(part):
    files = [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]
    names = [name for file in files for name in imports(file)]
    assert {name[1] for name in names if name[0] == "bisect_repro"} <= ALLOWED[part] | LEAVES | {part}
    # The files that a script writes are read where they are collected.
    allowed = {"h5py"} if part == "collecting" else set()
    assert {name[0] for name in names if HOMES.get(name[0], part) != part} == allowed


def loaded_by(code):
    done = subprocess.run(
        [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], capture_output=True, text=True, check=True
    )
    return {name.partition(".")[0] for name in done.stdout.split()}


def test_comparing_imports_no_framework(record):
    a, b = record(fit), record(fit, 3)
    assert "torch" not in loaded_by(f"import bisect_repro; str(bisect_repro.compare({str(a)!r}, {str(b)!r}))")


def test_start_up_uses_the_standard_library_alone():
    added = loaded_by("import bisect_repro.startup.process") - loaded_by("")
    assert added - sys.stdlib_module_names == {"bisect_repro"}


def test_help_loads_no_numerical_library():
    assert not loaded_by("import bisect_repro.cli.main") & {"numpy", "h5py", "msgspec", "torch"}
