"""Where results go: the report to stdout and to files, and notes to stderr."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bisect_repro.errors import UsageError
from bisect_repro.outputs import say
from bisect_repro.reports import phrases, terminal
from bisect_repro.trace.secrets.scrubber import SecretScrubber

if TYPE_CHECKING:
    from bisect_repro.reports.report import Report

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]
ReportFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--report", metavar="FILE", help="Also write the report to a .html, .md, .json or .txt file. Can be repeated."
    ),
]
BundleFile = Annotated[
    Path | None,
    typer.Option("--bundle", metavar="FILE.zip", help="Also write the reports and trimmed captures, for a bug ticket."),
]
IncludeValues = Annotated[
    bool,
    typer.Option("--include-values", help="Put tensor values, which may be training data, in reports and the bundle."),
]


@dataclass(frozen=True)
class Outputs:
    """Made before the work starts, so that a bad path costs no time."""

    as_json: bool = False
    files: list[Path] | None = None
    bundle: Path | None = None
    include_values: bool = False

    def __post_init__(self) -> None:
        from bisect_repro.reports.report import check_bundle_path, check_report_path

        for file in self.files or ():
            check_report_path(file)
        if self.bundle:
            check_bundle_path(self.bundle)
        if self.include_values and not (self.files or self.bundle):
            raise UsageError("--include-values puts values in a file, so it needs --report or --bundle.")


def note(text: str) -> None:
    text = SecretScrubber().text(text)  # not masked, since the user must be able to open the files that it names
    say("\n".join(phrases.printable(line) for line in text.split("\n")))


def deliver(report: "Report", outputs: Outputs) -> None:
    from bisect_repro.reports.report import to_json

    fields, values = report.to_dict(), outputs.include_values
    sys.stdout.write(to_json(fields) if outputs.as_json else terminal.render(fields, *terminal.style_for(sys.stdout)))
    sys.stdout.flush()
    has_values = values and phrases.has_values(report.to_dict(details=True, include_values=True))
    for file in outputs.files or ():
        report.save(file, include_values=values)
        shows_them = has_values and file.suffix.lower() != ".txt"
        note(f"wrote {file}" + (", with the values that differ most in one tensor" if shows_them else ""))
    if outputs.bundle:
        contents = report.save_bundle(outputs.bundle, include_values=values)
        note("\n  ".join([f"wrote {outputs.bundle} ({outputs.bundle.stat().st_size / 1e3:,.0f} kB)", *contents]))
