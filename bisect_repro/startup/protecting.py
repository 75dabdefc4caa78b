"""What a Python process does for its own protection under `check`, since the keeper cannot see it from outside."""

import functools
import os
from typing import Any

from bisect_repro.protection.caches import VARIABLES
from bisect_repro.recording.hooking.imports import ImportWatcher
from bisect_repro.recording.hooking.patches import Patches
from bisect_repro.startup import offline_mlflow


def help_the_keeper(store: str, imports: ImportWatcher) -> None:
    """Tell the keeper where this process has its caches, now and whenever it moves one, and keep MLflow offline."""
    for name in VARIABLES.keys() & os.environ.keys():
        _tell_of_cache(store, name, os.environ[name])
    original = os.putenv

    @functools.wraps(original)
    def putenv(name: Any, value: Any, /) -> None:
        original(name, value)
        if os.fsdecode(name) in VARIABLES:
            _tell_of_cache(store, os.fsdecode(name), os.fsdecode(value))

    Patches().replace(os, "putenv", putenv)  # `os.environ` calls it
    imports.when_imported(offline_mlflow.MODULE, offline_mlflow.use_local_stores)


def _tell_of_cache(store: str, variable: str, folder: str) -> None:
    if folder:
        os.access(f"{store}/keeper/{variable}={os.path.abspath(os.path.expanduser(folder))}", os.F_OK)
