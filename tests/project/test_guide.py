"""Each recipe of docs/guide.md runs, and prints what the guide shows."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

SECTIONS = re.split(r"^## ", (ROOT / "docs/guide.md").read_text(encoding="utf-8"), flags=re.MULTILINE)
RECIPES = {section.partition("\n")[0]: section for section in SECTIONS if "```" in section}
AS_A_CELL = "import sys, IPython; print(IPython.InteractiveShell.instance().run_cell(sys.stdin.read()).result)"


def output_of(command, **options):
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | path, **options)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("title", RECIPES)
def test_recipe(title):
    if title == "Two machines" and platform.machine() != "x86_64":
        pytest.skip("the variable changes nothing on this CPU")
    for folder in ("fixtures", "tests"):
        Path(folder).symlink_to(ROOT / folder)
    *blocks, (_, shown) = re.findall(r"^```(\w+)\n(.*?)^```", RECIPES[title], re.DOTALL | re.MULTILINE)

    for language, code in blocks:
        if language == "sh":
            output = [output_of(line, shell=True) for line in code.splitlines()][-1]
        elif code.startswith("# train.py"):
            Path("train.py").write_text(code)
        else:
            output = output_of([sys.executable, "-c", AS_A_CELL], input=code)

    for excerpt in shown.split("[…]"):
        assert " ".join(excerpt.split()) in " ".join(output.split()), output
