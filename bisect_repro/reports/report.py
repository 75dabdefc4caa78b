"""The result of a comparison, from which every format is made."""

import json
import os
from pathlib import Path
from typing import Any

from bisect_repro.diagnosis.findings import Finding, Verdict
from bisect_repro.diagnosis.outcome import Outcome
from bisect_repro.errors import UsageError
from bisect_repro.outputs import check_output
from bisect_repro.reports import terminal
from bisect_repro.version import VERSION

SCHEMA = 1
_EXIT_CODES = {Verdict.IDENTICAL: 0, Verdict.EQUIVALENT: 0, Verdict.DIVERGED: 1, Verdict.INCOMPLETE: 2}


def to_json(fields: object) -> str:
    return json.dumps(fields, indent=2, allow_nan=False) + "\n"


_FORMATS = {".json": to_json, ".txt": terminal.render}


class Report:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    @property
    def verdict(self) -> Verdict:
        """ "identical", "equivalent", "diverged" or "incomplete"."""
        return self._outcome.verdict

    @property
    def findings(self) -> list[Finding]:
        """The earliest first."""
        return self._outcome.findings

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.verdict]

    def to_dict(self) -> dict[str, Any]:
        fields = vars(self._outcome) | {
            "verdict": str(self.verdict),
            "findings": [each.to_dict() for each in self.findings],
        }
        return {"schema": SCHEMA, "tool": f"bisect-repro {VERSION}", **fields}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report in the format that the file's ending names."""
        path = Path(path)
        check_report_path(path)
        path.write_text(_FORMATS[path.suffix.lower()](self.to_dict()), encoding="utf-8")

    def __str__(self) -> str:
        return terminal.render(self.to_dict())

    def __repr__(self) -> str:
        return f"<Report: {self.verdict}{''.join(f', {finding.cause}' for finding in self.findings)}>"


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"Cannot tell the format of {path}. End its name with one of {', '.join(_FORMATS)}.")
    check_output(path)
