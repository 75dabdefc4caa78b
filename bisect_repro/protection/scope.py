"""Which paths are protected."""

import os
from collections.abc import Iterable

_NOT_FILES = ("/proc", "/sys")
# Compilers and model hubs fill these, and a run that found them empty again would take minutes longer.
_IN_HOME = (".triton", ".nv", ".julia/compiled", ".julia/logs")
_IN_USERS_CACHE = ("huggingface/hub", "huggingface/xet", "torch", "matplotlib", "pip", "uv")


class Scope:
    def __init__(self, own_folders: Iterable[str]) -> None:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folders = [*own_folders, *_NOT_FILES, *(os.path.join(cache, name) for name in _IN_USERS_CACHE)]
        folders += [os.path.expanduser(f"~/{name}") for name in _IN_HOME]
        if hub_home := os.environ.get("HF_HOME"):
            folders += [os.path.join(hub_home, "hub"), os.path.join(hub_home, "xet")]
        temporary = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")
        inductor = os.path.join(temporary, "torchinductor_")  # the user's name follows
        self._left_out = (inductor, *(os.path.realpath(folder) + os.sep for folder in folders))

    def covers(self, path: str) -> bool:
        """Whether a file is protected. `path` is absolute, and has no link among its folders."""
        if (path + os.sep).startswith(self._left_out):
            return False
        return "__pycache__" not in path.split(os.sep)
