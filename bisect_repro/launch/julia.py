"""Has Julia load our hooks before the script, with its -L option.

No variable can give Julia an option. A start-up file would need a depot of ours in front of the user's, into which
Julia would then install packages. So the option comes from a small `julia` at the front of PATH.
"""

import hashlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from bisect_repro.launch.clients import CLIENTS
from bisect_repro.outputs import cache_folder, say

_LOAD = CLIENTS["julia"].path / "hooks" / "load.jl"
# juliaup's +CHANNEL has to come first. With --machine-file, other machines would be asked for our file too.
_WRAPPER = """#!/bin/sh
case " $*" in *" --machine-file"*) exec {julia} "$@";; esac
case $1 in +*) channel=$1; shift; exec {julia} "$channel" -L {load} "$@";; esac
exec {julia} -L {load} "$@"
"""


def julia_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Nothing, if there is no Julia on PATH."""
    path = environment.get("PATH", os.defpath)
    julia = shutil.which("julia", path=path)
    if julia is None:
        return {}
    text = _WRAPPER.format(julia=shlex.quote(os.path.abspath(julia)), load=shlex.quote(str(_LOAD)))
    folder = cache_folder() / f"julia-{hashlib.sha256(os.fsencode(text)).hexdigest()[:16]}"
    try:
        _write_once(folder / "julia", text)
    except OSError as error:
        say(f"Julia programs are not recorded unless they call the client: cannot write to {folder}. {error.strerror}.")
        return {}
    return {"PATH": f"{folder}{os.pathsep}{path}"}


def _write_once(program: Path, text: str) -> None:
    """It appears whole or not at all, also where two commands write it at once."""
    if program.is_file():
        return
    program.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=program.parent, delete=False) as file:
        file.write(os.fsencode(text))
    os.chmod(file.name, 0o755)
    os.replace(file.name, program)


def loading_hooks(command: Sequence[str]) -> list[str]:
    """The command, with the option added if it begins with the path of a Julia, which PATH plays no part in."""
    folder, name = os.path.split(command[0])
    if not (folder and name == "julia") or any(word.startswith("--machine-file") for word in command):
        return list(command)
    start = 2 if command[1:] and command[1].startswith("+") else 1
    return [*command[:start], "-L", str(_LOAD), *command[start:]]
