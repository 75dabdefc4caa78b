"""Reports go to stdout, and notes to stderr."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_repro.reports import terminal

if TYPE_CHECKING:
    from bisect_repro.reports.report import Report


def note(text: str) -> None:
    lines = "\n".join(terminal.printable(line) for line in text.split("\n"))
    print(f"bisect-repro: {lines}", file=sys.stderr, flush=True)


def deliver(report: "Report", as_json: bool, files: Sequence[Path]) -> None:
    from bisect_repro.reports.report import to_json

    fields = report.to_dict()
    sys.stdout.write(to_json(fields) if as_json else terminal.render(fields, *terminal.style_for(sys.stdout)))
    sys.stdout.flush()
    for file in files:
        report.save(file)
        note(f"wrote {file}")
