"""Find where two training runs first differ, why, and what to change.

The next word keeps pytest from warning that this package was imported before it loaded our plugin: PYTEST_DONT_REWRITE
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bisect_repro.errors import BisectReproError
from bisect_repro.version import VERSION as __version__

if TYPE_CHECKING:
    from bisect_repro.api import compare, load
    from bisect_repro.assertion import assert_reproducible
    from bisect_repro.diagnosis.findings import Finding
    from bisect_repro.reports.report import Report
    from bisect_repro.startup.library import Run, capture
    from bisect_repro.trace.tensors import Trace
    from bisect_repro.verification import verify

__all__ = [
    "BisectReproError",
    "Finding",
    "Report",
    "Run",
    "Trace",
    "__version__",
    "assert_reproducible",
    "capture",
    "compare",
    "load",
    "verify",
]

# Imported on first use: this package loads in every process of a captured command, before the script does.
_HOMES = {
    "Finding": "diagnosis.findings",
    "Report": "reports.report",
    "Run": "startup.library",
    "Trace": "trace.tensors",
    "assert_reproducible": "assertion",
    "capture": "startup.library",
    "compare": "api",
    "load": "api",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
