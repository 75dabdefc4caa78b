"""Which library some work ran in, and which libraries differ between the runs."""

from typing import NamedTuple

from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.events import Frame
from bisect_repro.trace.reader import Reader


class InLibrary(NamedTuple):
    """A line of an installed library."""

    frame: Frame  # its file is named from the folder that the library is installed in
    distribution: str
    version: str  # empty if it is not known

    @property
    def package(self) -> str:
        return package_of(self.frame)


class OtherVersion(NamedTuple):
    distribution: str
    a: str
    b: str
    packages: frozenset[str]


def package_of(frame: Frame) -> str:
    return frame.file.partition("/")[0].removesuffix(".py")


def in_library(run: Reader, frame: Frame | None) -> InLibrary | None:
    if frame is None:
        return None
    package = package_of(frame)
    return InLibrary(frame, *run.noted.distributions.get(package, (package, "")))


def other_versions(runs: Runs) -> list[OtherVersion]:
    """The distributions that both runs imported, each in another version."""
    a, b = runs.a.noted.distributions, runs.b.noted.distributions
    packages: dict[tuple[str, str, str], set[str]] = {}
    for package in sorted(a.keys() & b.keys()):
        if a[package].version != b[package].version:
            packages.setdefault((a[package].name, a[package].version, b[package].version), set()).add(package)
    return [OtherVersion(*versions, frozenset(names)) for versions, names in packages.items()]
