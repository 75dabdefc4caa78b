"""The package as a user gets it: in a new environment, away from the checkout, with no extras."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from support import FIXTURES, ROOT


def call(*command, status=0):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def use_it(program):
    script = shutil.copy(FIXTURES / "numpy/two_faults.py", ".")
    report = json.loads(call(program, "check", "--json", "--report", "report.html", script, status=1))
    assert [finding["confidence"] for finding in report["findings"]] == ["proven", "proven"]
    assert "<style>" in Path("report.html").read_text(encoding="utf-8")
    a, b = (FIXTURES / f"captures/format1-{side}.h5" for side in "ab")
    assert "an extra draw in run B" in call(program, "compare", a, b, status=1)
    assert "Dropout" in call(program, "show", a)
    assert_all_files_came(program)


def assert_all_files_came(program):
    julia, java = (Path(call(program, "client", language).strip()) for language in ("julia", "java"))
    package = julia.parents[2]
    assert package.is_relative_to(Path.cwd() / "new") and java.is_file()
    assert files_in(package) == files_in(Path("source/bisect_repro"))


def files_in(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}


def test_from_a_wheel_and_from_a_git_url():
    # A copy, so that edits not yet committed are tested too and the build leaves nothing in the checkout.
    shutil.copytree(ROOT / "bisect_repro", "source/bisect_repro", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "A copy"]):
        call(*git, *words)
    call(sys.executable, "-m", "venv", "--without-pip", "new")
    pip = [sys.executable, "-m", "pip", "--python", "new/bin/python"]
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", "wheels", "./source")

    call(*pip, "install", *Path("wheels").glob("*.whl"))
    assert not {"torch", "jax", "tensorflow"} & {
        each["name"] for each in json.loads(call(*pip, "list", "--format=json"))
    }
    use_it(Path("new/bin/bisect-repro").absolute())

    call(*pip, "install", "--force-reinstall", "--no-deps", f"git+{Path('source').absolute().as_uri()}")
    assert_all_files_came(Path("new/bin/bisect-repro").absolute())
