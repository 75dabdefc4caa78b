"""One zip file for a bug ticket: the reports, any reproducer, and both captures trimmed."""

import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from bisect_repro.analysis.outcome import Outcome
from bisect_repro.errors import CaptureFileError
from bisect_repro.outputs import drafting
from bisect_repro.reports import phrases
from bisect_repro.reports.bundle.trimming import NAMES, Trimmed, trim_captures
from bisect_repro.reports.privacy import Scrubber
from bisect_repro.version import VERSION

MAX_BYTES = 25_000_000  # GitHub's limit for an attachment
_ROOM_FOR_THE_REST = 100_000


def write_bundle(
    path: Path,
    outcome: Outcome,
    captures: Sequence[Path],
    reports: Mapping[str, str],
    scrubber: Scrubber,
    include_values: bool,
) -> list[str]:
    """Write the zip file. Returns sentences that say what went in."""
    for capture in captures:
        if not capture.is_file():
            raise CaptureFileError(f"A bundle is cut from the captures, and {capture} no longer exists.")
    with (
        drafting(path) as draft,
        tempfile.TemporaryDirectory(prefix="bisect-repro-") as folder,
        zipfile.ZipFile(draft, "w") as archive,
    ):
        for name, text in reports.items():
            _add(archive, name, text.encode())
        said, command = [f"Reports: {', '.join(reports)}."], []
        if any(finding.output for finding in outcome.findings) or outcome.output_doubts:
            said.append("The captures were left out, since the result rests on what the runs printed or wrote.")
        elif outcome.is_by_name and (
            outcome.compared["ranks"] > 1
            or len(set(captures)) == 1
            or not outcome.tolerance
            or outcome.tolerance.get("only")
        ):
            said.append("The captures were left out, since the result rests on all of their ranks or calls.")
        elif len(captures) == 2:
            trimmed = trim_captures(captures, outcome, Path(folder), scrubber, include_values)
            for file in trimmed.files:
                _add(archive, file.name, file.read_bytes())
            said += _about_captures(trimmed, include_values)
            command = ["bisect-repro", "compare", *NAMES.values(), *trimmed.options]
        said += _add_reproducers(archive, outcome, scrubber, include_values)
        said.append(phrases.privacy(include_values))
        _add(archive, "README.txt", _readme(said, command).encode())
    if path.stat().st_size > MAX_BYTES:
        said.append(f"It is larger than {MAX_BYTES // 10**6} MB, so a ticket may refuse it.")
    return said


def _add(archive: zipfile.ZipFile, name: str, data: bytes) -> None:
    entry = zipfile.ZipInfo(name)  # carries no time or owner
    entry.external_attr = 0o644 << 16
    archive.writestr(entry, data, zipfile.ZIP_DEFLATED)


def _about_captures(trimmed: Trimmed, include_values: bool) -> list[str]:
    steps = f"{phrases.step_list(trimmed.whole_steps)} and " if trimmed.whole_steps else ""
    said = [f"Captures: {', '.join(NAMES.values())}, trimmed to {steps}the events that the result rests on."]
    if trimmed.shortfall:
        advice = "" if include_values else " With --include-values it may say more."
        said.append(f"Comparing the trimmed captures {trimmed.shortfall}.{advice}")
    return said


def _add_reproducers(archive: zipfile.ZipFile, outcome: Outcome, scrubber: Scrubber, include_values: bool) -> list[str]:
    said = []
    reproducers = outcome.check["reproducers"] if outcome.check else []
    for number, reproducer in enumerate(reproducers, 1):
        script = Path(reproducer["script"])
        inputs = Path(reproducer["inputs"]) if reproducer.get("inputs") else None
        if not script.is_file():
            said.append(f"The reproducer {scrubber.text(script.name)} no longer exists, and was left out.")
            continue
        # A script finds its inputs beside itself, so each pair keeps its names in a folder of its own.
        name = f"reproducer-{number}/{scrubber.text(script.name)}"
        _add(archive, name, scrubber.text(script.read_text(encoding="utf-8", errors="replace")).encode())
        if inputs is None:
            said.append(f"Reproducer: {name}.")
        elif reason := _why_not(inputs, archive, include_values):
            said.append(f"Reproducer: {name}, without its inputs: {reason}.")
        else:
            _add(archive, f"reproducer-{number}/{scrubber.text(inputs.name)}", inputs.read_bytes())
            said.append(f"Reproducer: {name}, with its inputs, which may hold training data.")
    return said


def _why_not(inputs: Path, archive: zipfile.ZipFile, include_values: bool) -> str:
    if not include_values:
        return "--include-values adds them"
    if not inputs.is_file():
        return "they no longer exist"
    used = sum(entry.compress_size for entry in archive.infolist())
    too_large = used + inputs.stat().st_size > MAX_BYTES - _ROOM_FOR_THE_REST
    return f"they do not fit in {MAX_BYTES // 10**6} MB" if too_large else ""


def _readme(said: list[str], command: list[str]) -> str:
    lines = [phrases.made_by(f"bisect-repro {VERSION}"), "Open report.html first.", "", *said]
    if command:
        lines += [
            "",
            "To get the result again, with no framework installed:",
            "",
            "    " + phrases.printable(phrases.shell(command)),
        ]
    return "\n".join(lines) + "\n"
