"""The caches of compilers and model hubs. A run may add to them, or each run would take minutes longer."""

import getpass
import os
import tempfile
from collections.abc import Mapping

from bisect_repro.protection.store import is_within

_COMPILERS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")
_MORE_COMPILERS = ("JAX_COMPILATION_CACHE_DIR", "NUMBA_CACHE_DIR", "PYTHONPYCACHEPREFIX")
_DOWNLOADS = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE", "TORCH_HOME", "PIP_CACHE_DIR", "UV_CACHE_DIR")
_OF_THE_JVM = (".javacpp/cache", ".m2/repository", ".m2/wrapper", ".gradle/caches", ".gradle/wrapper")
_IN_HOME = (".triton", ".nv", ".julia/compiled", ".julia/logs", *_OF_THE_JVM)
_IN_USERS_CACHE = (
    "bisect-repro",
    "huggingface/hub",
    "huggingface/xet",
    "torch",
    "torch_extensions",
    "matplotlib",
    "pip",
    "uv",
)
# The caches below the folder that each variable names.
VARIABLES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*_COMPILERS, *_MORE_COMPILERS, *_DOWNLOADS), (".",)),
    "HF_HOME": ("hub", "xet"),
    "TRITON_HOME": (".triton",),
    "XDG_CACHE_HOME": _IN_USERS_CACHE,
    "HOME": (*_IN_HOME, *(f".cache/{name}" for name in _IN_USERS_CACHE)),
}


class Caches:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._folders: set[str] = set()
        self._add(os.path.join(tempfile.gettempdir(), f"torchinductor_{_user_name()}"))
        self._add(f"/tmp/hsperfdata_{_user_name()}")  # each JVM reads the counters of the others, wherever TMPDIR is
        for name in VARIABLES.keys() & environment.keys():
            self.follow(name, environment[name])
        for depot in filter(None, environment.get("JULIA_DEPOT_PATH", "").split(os.pathsep)):
            for name in ("compiled", "logs"):
                self._add(os.path.join(os.path.expanduser(depot), name))

    def follow(self, variable: str, folder: str) -> None:
        """Take note of the caches that a variable has moved."""
        if folder:
            for name in VARIABLES[variable]:
                self._add(os.path.join(os.path.expanduser(folder), name))

    def _add(self, folder: str) -> None:
        folder = os.path.realpath(folder)
        # With TORCH_HOME=. or the like, the script's own results would pass from one run to the next.
        if not is_within(os.getcwd(), folder):
            self._folders.add(folder)

    def hold(self, path: str) -> bool:
        if "/share/julia/compiled/" in path:  # every Julia process sets the times of those that it loads
            return True
        return "__pycache__" in path.split("/") or any(is_within(path, folder) for folder in self._folders)

    def lie_below(self, path: str) -> bool:
        """Whether a folder must exist before some cache can."""
        return any(is_within(folder, path) for folder in self._folders)


def _user_name() -> str:
    """As Inductor spells it."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid_{os.getuid()}"
