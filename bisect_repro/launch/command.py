"""Turns what the user typed into a command that can be started."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence

from bisect_repro.errors import RunError, UsageError
from bisect_repro.launch.julia import loading_hooks
from bisect_repro.launch.spool import search_path


def resolve(words: Sequence[str]) -> list[str]:
    if not words:
        raise UsageError("No command was given. Put it after `--`, as in: -- python train.py")
    program = words[0]
    if program.endswith(".py"):
        if os.path.isfile(program):
            return [sys.executable, *words]
        if not shutil.which(program):
            raise RunError(f"The script {program} does not exist.")
    if not shutil.which(program):
        if os.path.isfile(program) and os.sep not in program:
            raise RunError(f"{program} is not on PATH. To run the file in this folder, write ./{program}.")
        if os.path.isfile(program):
            raise RunError(f"{program} is not executable. Name its interpreter too, as in: bash {program}")
        hint = " Pass the command as separate words, without quotes." if " " in program else ""
        raise RunError(f"The command {program!r} was not found. Check its spelling and your PATH.{hint}")
    return list(words)


def keeping_hook(words: Sequence[str]) -> list[str]:
    """The command, with our start-up folder added to a PYTHONPATH that it sets through `env`.

    `env PYTHONPATH=src python train.py` would drop the folder through which the recorder gets in. Likewise, the path
    of a Julia would bypass the one that we put on PATH.
    """
    words = loading_hooks(words)
    return _with_settings_changed(words, lambda name, value: search_path(value) if name == "PYTHONPATH" else value)


def overriding(words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """The command, with these values for any of the variables that it sets through `env`."""
    return _with_settings_changed(words, variables.get)


def _with_settings_changed(words: Sequence[str], change: Callable[[str, str], str]) -> list[str]:
    command = list(words)
    for position, word in enumerate(words[1:] if os.path.basename(words[0]) == "env" else (), 1):
        name, equals, value = word.partition("=")
        if not (equals or word.startswith("-") or words[position - 1] in ("-u", "-C")):
            break
        if equals:
            command[position] = f"{name}={change(name, value)}"
    return command
