"""The result of a comparison, from which every format is made."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

from bisect_repro.analysis.advice import with_fitting_advice
from bisect_repro.analysis.outcome import Outcome
from bisect_repro.diagnosis.findings import Finding, Verdict
from bisect_repro.errors import CaptureFileError, UsageError
from bisect_repro.outputs import check_output, drafting
from bisect_repro.reports import markdown, terminal
from bisect_repro.reports.bundle.archive import write_bundle
from bisect_repro.reports.html import page as html
from bisect_repro.reports.phrases import Json
from bisect_repro.reports.privacy import Scrubber
from bisect_repro.version import VERSION

SCHEMA = 1
_EXIT_CODES = {Verdict.IDENTICAL: 0, Verdict.EQUIVALENT: 0, Verdict.DIVERGED: 1, Verdict.INCOMPLETE: 2}


def to_json(fields: object) -> str:
    return json.dumps(_strict(fields), indent=2, allow_nan=False) + "\n"


def _strict(value: Any) -> Any:
    """A copy in which NaN and infinity, which JSON lacks, are the strings that `float` reads back."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


_FORMATS: dict[str, Callable[[Json], str]] = {
    ".html": html.render,
    ".md": markdown.render,
    ".json": to_json,
    ".txt": terminal.render,
}


class Report:
    def __init__(self, outcome: Outcome, captures: list[Path] | None = None) -> None:
        """`captures` are the files that were compared, if the outcome calls the runs by other names."""
        outcome = with_fitting_advice(outcome)
        # A case holds on to the contents of its captures, and a report may be kept for long.
        self._outcome = replace(outcome, findings=[replace(finding, case=None) for finding in outcome.findings])
        self._captures = captures or [Path(run["path"]).absolute() for run in outcome.runs]
        self._versions = self._versions_now()

    @property
    def verdict(self) -> Verdict:
        """One of "identical", "equivalent", "diverged" and "incomplete"."""
        return self._outcome.verdict

    @property
    def findings(self) -> list[Finding]:
        """The earliest first, except that a larger fault goes before rounding in the same step."""
        return self._outcome.findings

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.verdict]

    def to_dict(self, *, details: bool = False, include_values: bool = False) -> dict[str, Any]:
        """The report as JSON, without home directories, user and host names, or secrets.

        Args:
            details: Add what the HTML report draws.
            include_values: Keep, among the details, the values that differ most in the first tensor.
        """
        fields: Json = vars(self._outcome) | {
            "verdict": str(self.verdict),
            "findings": [each.to_dict() for each in self.findings],
        }
        for name in (
            "output_results",
            "output_doubts",
            "output_aside",
            "is_by_name",
        ):  # other fields put these into words
            del fields[name]
        drawn = fields.pop("details")
        if details:
            if drawn and drawn["footprint"] and not include_values:
                drawn = drawn | {"footprint": drawn["footprint"] | {"values": []}}
            fields["details"] = drawn
        return {"schema": SCHEMA, "tool": f"bisect-repro {VERSION}", **self._scrubber.json(fields)}

    def save(self, path: str | os.PathLike[str], *, include_values: bool = False) -> None:
        """Write the report in the format that the file's ending names: .html, .md, .json or .txt."""
        path = Path(path)
        check_report_path(path)
        with drafting(path) as draft:
            draft.write_text(self._render(path.suffix.lower(), include_values), encoding="utf-8")

    def save_bundle(self, path: str | os.PathLike[str], *, include_values: bool = False) -> list[str]:
        """Write a .zip of the reports, any reproducer, and both captures trimmed. Returns what went in, as sentences.

        Args:
            path: The file to write. The captures must still exist.
            include_values: Add tensor values and a reproducer's inputs, which may hold training data.
        """
        path = Path(path)
        check_bundle_path(path)
        for capture, then, now in zip(self._captures, self._versions, self._versions_now(), strict=True):
            if now not in (then, None):
                raise CaptureFileError(f"{capture} has changed since it was compared. Compare it again.")
        reports = {f"report{ending}": self._render(ending, include_values) for ending in _FORMATS}
        return write_bundle(path, self._outcome, self._captures, reports, self._scrubber, include_values)

    def _versions_now(self) -> list[int | None]:
        """When each capture was last changed. None for a file that is gone, or may still be growing."""
        return [
            path.stat().st_mtime_ns if run["status"] != "cut short" and path.is_file() else None
            for path, run in zip(self._captures, self._outcome.runs, strict=True)
        ]

    def _render(self, ending: str, include_values: bool = False) -> str:
        return _FORMATS[ending](self.to_dict(details=True, include_values=include_values))

    @cached_property
    def _scrubber(self) -> Scrubber:
        outcome = self._outcome
        commands = [run["command"] for run in outcome.runs]
        files = [frame.file for finding in outcome.findings for frame in (*finding.stack, *finding.origin)]
        folders = list((outcome.details or {}).get("folders", []))
        if outcome.check:
            commands.append(outcome.check["command"])
            folders.append(outcome.check["folder"])
        return Scrubber(commands, [*files, *folders, *map(str, self._captures)])

    def __str__(self) -> str:
        return terminal.render(self.to_dict())

    def __repr__(self) -> str:
        return f"<Report: {self.verdict}{''.join(f', {finding.cause}' for finding in self.findings)}>"

    def _repr_html_(self) -> str:
        """The HTML report in a frame, so that its styles and the notebook's leave each other alone."""
        style = "width:100%;height:44em;border:0;resize:vertical"
        page = escape(self._render(".html"))
        return f'<iframe sandbox title="bisect-repro report" style="{style}" srcdoc="{page}"></iframe>'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"Cannot tell the format of {path}. End its name with one of {', '.join(_FORMATS)}.")
    check_output(path)


def check_bundle_path(path: Path) -> None:
    if path.suffix.lower() != ".zip":
        raise UsageError(f"A bundle is a zip file, so the name {path} must end with .zip.")
    check_output(path)
