"""Notes the distribution and version of each installed package that the script has imported."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

from bisect_repro.recording.core.stacks import split_installed
from bisect_repro.recording.hooking.imports import file_of
from bisect_repro.trace.declaring import CaptureNote
from bisect_repro.trace.notes import Distribution, Distributions


class DistributionNotes:
    def __init__(self, note: Callable[[CaptureNote], None]) -> None:
        self._note = note
        self._seen = {"msgspec"}  # the recorder imports it, and it changes no result
        self._modules = 0

    def write(self) -> None:
        """Note what has been imported since the last call."""
        if len(sys.modules) == self._modules:
            return
        modules = sys.modules.copy()  # another thread may be importing
        self._modules = len(modules)
        packages = [name for name in modules if "." not in name and name not in self._seen]
        self._seen.update(packages)
        found = {package: _distribution_of(package, file_of(modules[package])) for package in sorted(packages)}
        if known := {package: distribution for package, distribution in found.items() if distribution}:
            self._note(Distributions(known))


def _distribution_of(package: str, file: str | None) -> Distribution | None:
    parts = split_installed(file or "")
    return _installed_in(parts[0]).get(package) if parts else None


@functools.cache
def _installed_in(folder: str) -> dict[str, Distribution]:
    """The distributions in a folder, by top-level package.

    `importlib.metadata` would parse every file list, which takes a third of a second.
    """
    installed: dict[str, Distribution] = {}
    try:
        entries = os.listdir(folder)
    except OSError:  # the folder lies inside an archive
        return {}
    for entry in entries:
        if entry.endswith(".dist-info"):
            name, _, version = entry.removesuffix(".dist-info").partition("-")
            packages = {name} if name in entries else _packages_in_record(Path(folder, entry, "RECORD"))
            installed |= dict.fromkeys(packages, Distribution(name.replace("_", "-"), version))
    return installed


def _packages_in_record(record: Path) -> set[str]:
    try:
        lines = record.read_text("utf-8", "replace").splitlines()
    except OSError:  # system packages leave it out
        return set()
    return {line.partition("/")[0].partition(".")[0] for line in lines}
