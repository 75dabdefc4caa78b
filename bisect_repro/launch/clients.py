"""The writers of streams that ship with this package, and what a launched command is told."""

import os
from pathlib import Path
from typing import NamedTuple

from bisect_repro.plan import SEED_REQUEST, Plan

_FOLDER = Path(__file__).resolve().parent.parent / "clients"


class Client(NamedTuple):
    path: Path
    how_to_use: str


CLIENTS = {
    "julia": Client(
        _FOLDER / "julia" / "BisectRepro",
        """julia -e 'using Pkg; Pkg.develop(path=readchomp(`bisect-repro client julia`))'""",
    ),
    "java": Client(
        _FOLDER / "java" / "bisectrepro" / "BisectRepro.java",
        'mkdir -p src/main/java/bisectrepro && cp "$(bisect-repro client java)" src/main/java/bisectrepro/',
    ),
}


def stream_variables(plan: Plan, folder: Path) -> dict[str, str]:
    modules = [snippet.module for snippet in plan.snippets]
    return {
        "BISECT_REPRO_STREAMS": str(folder),
        "BISECT_REPRO_STOP_AFTER": "" if plan.stop_after is None else str(plan.stop_after),
        "BISECT_REPRO_SEED": "\n".join(
            name.removeprefix(SEED_REQUEST) for name in modules if name.startswith(SEED_REQUEST)
        ),
        "JULIA_LOAD_PATH": julia_load_path(),
    }


def julia_load_path() -> str:
    """Ours comes last, so that a copy in the user's own environment wins. An empty entry stands for the default."""
    return os.environ.get("JULIA_LOAD_PATH", "") + os.pathsep + str(CLIENTS["julia"].path)
