"""Gets our hooks into a Java or Julia process, and tells them what to do."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from bisect_repro.launch.java import java_variables
from bisect_repro.launch.julia import julia_variables
from bisect_repro.plan import Line, Plan

FEEDS_VARIABLE = "BISECT_REPRO_FEEDS"
_LONGEST_SCRIPT = 2**16  # bytes
# By the name of the program that needs them: the variables to add to an environment.
_WAYS_IN: dict[str, Callable[[Mapping[str, str]], dict[str, str]]] = {"java": java_variables, "julia": julia_variables}


def feed_variables(plan: Plan, folder: Path) -> dict[str, str]:
    """bisect_repro/feeds/messages.py says what each means."""
    return {
        FEEDS_VARIABLE: str(folder),
        "BISECT_REPRO_LEVEL": plan.options.level,
        "BISECT_REPRO_STEPS": " ".join(f"{start}:{stop or ''}" for start, stop in plan.options.steps),
        "BISECT_REPRO_SEED_AT": _listed(plan.seed_at),
        "BISECT_REPRO_UNDO_AT": _listed(call.line for call in plan.undone_calls),
    }


def _listed(lines: Iterable[Line]) -> str:
    return "\n".join(f"{file}:{line}" for file, line in lines)


def with_hooks(command: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """The environment, with the way into each language that the command may start.

    Other commands are spared, since a way in takes time to build, and Java announces it in each process.
    """
    variables = dict(environment)
    if FEEDS_VARIABLE in environment:
        words = programs_in(command)
        for program, way_in in _WAYS_IN.items():
            if program in words:
                variables |= way_in(environment)
    return variables


def programs_in(command: Sequence[str]) -> set[str]:
    """The words of a command and of the shell scripts that it runs, such as Maven's, and of those that they name."""
    in_command = set(_split(" ".join(command)))
    in_its_scripts = _words_of_scripts(in_command) - in_command
    words = in_command | in_its_scripts | _words_of_scripts(in_its_scripts)
    return {os.path.basename(word) for word in words}


def _words_of_scripts(names: set[str]) -> set[str]:
    return {word for name in names for word in _split(_shell_script(name))}


def _split(text: str) -> list[str]:
    return re.findall(r"[\w./+-]+", text)


def _shell_script(name: str) -> str:
    """Its text without comments, or nothing if the name is that of no shell script."""
    path = name if os.path.isfile(name) else shutil.which(name)
    if path is None or not os.access(path, os.R_OK):
        return ""
    with open(path, errors="replace") as file:
        text = file.read(_LONGEST_SCRIPT)
    is_one = name.endswith(".sh") or re.match(r"#!.*\b(ba|da|k|z)?sh\b", text)
    return re.sub(r"(?m)^\s*#.*", "", text) if is_one else ""
