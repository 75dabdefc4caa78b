"""Which paths are protected."""

import os
from collections.abc import Iterable

_NOT_FILES = ("/proc", "/sys")
# Compilers and model hubs fill these, and a run that found them empty again would take minutes longer.
_CACHE_FOLDERS = {"__pycache__", ".triton", ".nv", ".julia"}
_CACHE_PREFIX = "torchinductor_"
_IN_USERS_CACHE = ("huggingface/hub", "huggingface/xet", "torch", "matplotlib", "pip", "uv")


class Scope:
    def __init__(self, own_folders: Iterable[str]) -> None:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folders = [*own_folders, *_NOT_FILES, *(os.path.join(cache, name) for name in _IN_USERS_CACHE)]
        if hub_home := os.environ.get("HF_HOME"):
            folders += [os.path.join(hub_home, "hub"), os.path.join(hub_home, "xet")]
        self._left_out = tuple(os.path.realpath(folder) + os.sep for folder in folders)

    def covers(self, path: str) -> bool:
        """`path` is absolute, and has no link among its folders."""
        if (path + os.sep).startswith(self._left_out):
            return False
        return not any(name in _CACHE_FOLDERS or name.startswith(_CACHE_PREFIX) for name in path.split(os.sep))
