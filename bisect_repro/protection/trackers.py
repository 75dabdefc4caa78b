"""Keeps experiment trackers from uploading the runs of a check."""

from collections.abc import Mapping

_OFFLINE = {
    "WANDB_MODE": "offline",
    "NEPTUNE_MODE": "offline",
    "SWANLAB_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}


def offline_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables to set, except for those of trackers that are already turned off."""
    return {name: value for name, value in _OFFLINE.items() if environment.get(name) != "disabled"}
