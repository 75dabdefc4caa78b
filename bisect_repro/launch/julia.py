"""Has Julia load our hooks before the script, with its -L option.

No variable can give Julia an option. A start-up file would need a depot of ours in front of the user's, into which
Julia would then install packages. So the option comes from a wrapper named `julia`, at the front of PATH.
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
# With workers, Julia 1.12 fails on any -L, and other machines would not have the file.
# The +CHANNEL of juliaup has to stay the first argument.
_WRAPPER = """#!/bin/sh
for word; do
  case $word in
    -p*|--proc*|--machine*)
      echo "bisect-repro: Julia is not recorded with $word. Start the workers with addprocs in the script." >&2
      exec {julia} "$@";;
    --) break;;
    -*) ;;
    *.jl) case $previous in -L|--load) ;; *) break;; esac;;  # the rest is for the script
  esac
  previous=$word
done
case $1 in +*) channel=$1; shift; exec {julia} "$channel" -L {load} "$@";; esac
exec {julia} -L {load} "$@"
"""


def julia_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Nothing, if there is no Julia on PATH."""
    path = environment.get("PATH", os.defpath)
    julia = shutil.which("julia", path=path)
    wrapper = _wrapper_of(julia) if julia else None
    return {"PATH": f"{wrapper.parent}{os.pathsep}{path}"} if wrapper else {}


def loading_hooks(command: Sequence[str]) -> list[str]:
    """The command, through a wrapper if it begins with the path of a Julia, which PATH plays no part in."""
    folder, name = os.path.split(command[0])
    wrapper = _wrapper_of(command[0]) if folder and name == "julia" else None
    return [str(wrapper or command[0]), *command[1:]]


def _wrapper_of(julia: str) -> Path | None:
    text = _WRAPPER.format(julia=shlex.quote(os.path.abspath(julia)), load=shlex.quote(str(_LOAD)))
    wrapper = cache_folder() / f"julia-{hashlib.sha256(os.fsencode(text)).hexdigest()[:16]}" / "julia"
    try:
        if not wrapper.is_file():
            _write_program(wrapper, text)
    except OSError as error:
        say(f"Julia programs are not recorded unless they call the client: cannot write {wrapper}. {error.strerror}.")
        return None
    return wrapper


def _write_program(path: Path, text: str) -> None:
    """It appears whole or not at all, also where two commands write it at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(os.fsencode(text))
    os.chmod(file.name, 0o755)
    os.replace(file.name, path)
