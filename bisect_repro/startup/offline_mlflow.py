"""Keeps MLflow from uploading the runs of a check. Unlike other trackers, it has no offline mode to ask for."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from bisect_repro.recording.hooking.patches import Patches

# Private to MLflow. It makes every store of runs or of models, however the script names the server.
MODULE = "mlflow.tracking.registry"
_OF_MODELS = "mlflow.model_registry_store"
_FIND_A_MODEL = (
    "get_latest_versions",
    "get_model_version",
    "get_model_version_by_alias",
    "get_model_version_download_uri",
)


def use_local_stores(module: ModuleType) -> None:
    """Put a folder in the place of any server or database. The folder is in the run's view, and goes with it."""
    original = module.StoreRegistry.get_store_builder

    @functools.wraps(original)
    def get_store_builder(registry: Any, store_uri: str) -> Callable[..., Any]:
        build: Callable[..., Any] = original(registry, store_uri)
        if _is_on_this_disk(store_uri):
            return build
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        folder = Path(tempfile.gettempdir(), "mlflow-offline").as_uri()

        def build_local(store_uri: str, tracking_uri: str | None = None, **_: object) -> Any:
            local = original(registry, folder)(store_uri=folder)
            if registry.group_name == _OF_MODELS:
                _read_through(local, lambda: build(store_uri=store_uri, tracking_uri=tracking_uri))
            return local

        return build_local

    Patches().replace(module.StoreRegistry, "get_store_builder", get_store_builder)


def _is_on_this_disk(uri: str) -> bool:
    scheme, colon, _ = uri.partition(":")
    if colon:
        return scheme in ("file", "sqlite") or "/" in scheme
    return uri not in ("databricks", "databricks-uc", "uc")


def _read_through(local: Any, connect: Callable[[], Any]) -> None:
    """Look on the server for a model that the run has not registered itself, so that the script can load it."""

    def get(name: str, get_local: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return get_local(*args, **kwargs)
        except Exception:
            return getattr(connect(), name)(*args, **kwargs)

    for name in _FIND_A_MODEL:
        setattr(local, name, functools.partial(get, name, getattr(local, name)))
