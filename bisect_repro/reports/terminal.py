"""The report as text for a terminal."""

import os
import shutil
import textwrap
from itertools import groupby
from operator import itemgetter
from typing import TextIO

from bisect_repro.reports import phrases
from bisect_repro.reports.phrases import Json, printable

BOLD, DIM, _RED, _GREEN, _YELLOW = "1", "2", "1;31", "1;32", "1;33"
_VERDICT_COLOURS = {"diverged": _RED, "incomplete": _YELLOW}
_MAX_FRAMES = 3
_MAX_HARMLESS = 4
_MAX_RANKED = 8
_LONGEST_BAR = 16


def style_for(stream: TextIO) -> tuple[int, bool]:
    """The width and whether to use colour."""
    colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return min(shutil.get_terminal_size((100, 24)).columns, 110), colour


class Page:
    def __init__(self, width: int, colour: bool) -> None:
        self._width = max(width, 20)
        self._colour = colour
        self._lines: list[str] = []

    def add(self, text: str, first: str = "", rest: str | None = None, style: str = "") -> None:
        indent = " " * len(first) if rest is None else rest
        # A long path stays whole, so that it can be clicked or copied.
        wrapper = textwrap.TextWrapper(self._width, first, indent, break_long_words=False, break_on_hyphens=False)
        for line in wrapper.wrap(printable(text)):
            self.verbatim(line, style)

    def verbatim(self, line: str, style: str = "") -> None:
        """Add a line unwrapped, for what is to be copied."""
        line = printable(line)
        self._lines.append(f"\x1b[{style}m{line}\x1b[0m" if style and self._colour else line)

    def section(self, title: str, lines: list[str]) -> None:
        if lines:
            self.gap()
            self.add(title, style=BOLD)
        for line in lines:
            self.add(line, "  ", "    ")

    def gap(self) -> None:
        if self._lines and self._lines[-1]:
            self._lines.append("")

    def text(self) -> str:
        return "\n".join(self._lines).rstrip() + "\n"


def render(report: Json, width: int = 100, colour: bool = False) -> str:
    page = Page(width, colour)
    page.add(phrases.headline(report), style=_VERDICT_COLOURS.get(report["verdict"], _GREEN))
    for number, finding in enumerate(report["findings"]):
        if number:
            page.gap()
            page.add(f"They also differ {phrases.where(finding)}", style=_RED)
        _finding(page, finding)
    if command := phrases.proof_command(report):
        page.verbatim(f"Prove:  {command}")
    if report["tolerance"]:
        page.section("Tolerance", phrases.tolerance_lines(report["tolerance"]))
        _ranking(page, report["tolerance"])
    page.section("Warning", report["warnings"])
    _harmless(page, report["harmless"])
    context = [entry for entry in phrases.shown_context(report) if not entry["relevant"]]
    page.section("Also different, but not blamed", list(map(_both_values, context)))
    if check := report["check"]:
        _experiments(page, check)
    page.gap()
    for note in (phrases.footer(report), *report["unobserved"]):
        page.add(note, style=DIM)
    if phrases.has_remedy(check):
        _remedy(page, check)
    return page.text()


def _ranking(page: Page, tolerance: Json) -> None:
    layers = tolerance.get("layers", [])[:_MAX_RANKED]
    if not layers:
        return
    page.gap()
    page.add(phrases.ranking_title(tolerance), style=BOLD)
    limits = list(map(phrases.against_rounding, layers))
    for layer, limit, share in zip(layers, limits, phrases.shares_of_the_largest(layers), strict=True):
        bar = ("#" * round(share * _LONGEST_BAR)).ljust(_LONGEST_BAR)
        columns = (
            phrases.added_error(layer).rjust(7),
            bar,
            limit.rjust(max(map(len, limits))),
            phrases.ranked_layer(layer),
        )
        page.verbatim("  " + "  ".join(filter(None, columns)), _RED if layer["too_large"] else "")


def _both_values(entry: Json) -> str:
    return f"{entry['name']}: {phrases.value(entry['a'])} in run A, {phrases.value(entry['b'])} in run B"


def _finding(page: Page, finding: Json) -> None:
    page.add(phrases.cause(finding), "Cause: ", style=BOLD)
    for frames, label, library in phrases.places(finding):
        add_frames(page, frames, label, library)
    page.gap()
    for line in finding["evidence"]:
        page.add(line, "  ")
    page.gap()
    add_fixes(page, finding["fix"])


def add_fixes(page: Page, fixes: list[str]) -> None:
    for number, fix in enumerate(fixes):
        label = "        " if number else "Fix:    "
        if phrases.is_code(fix):
            page.verbatim(label + fix, BOLD)
        else:
            page.add(fix, label, style=BOLD)


def add_frames(page: Page, frames: list[Json], label: str, library: Json | None = None) -> None:
    """The user's innermost frame, the library's frame beneath it, and then the callers."""
    if frames or library:
        page.gap()
    frames = phrases.distinct_frames(frames)
    shown = frames if len(frames) <= _MAX_FRAMES else [*frames[: _MAX_FRAMES - 1], frames[-1]]
    for frame in shown[:1]:
        _add_frame(page, frame, label, leading=True)
    if library:
        _add_frame(page, library, phrases.inside(library), leading=False)
    for frame in shown[1:]:
        _add_frame(page, frame, "called from ", leading=False)


def _add_frame(page: Page, frame: Json, label: str, *, leading: bool) -> None:
    page.add(label + phrases.place(frame), "  ", style="" if leading else DIM)
    gutter = f"  {frame['line']:>4} | "
    page.add(frame["source"], gutter, " " * (len(gutter) - 2) + "| ", BOLD if leading else DIM)


def _harmless(page: Page, entries: list[Json]) -> None:
    lines = [phrases.harmless(entry) for entry in entries]
    more = [f"And {len(lines) - _MAX_HARMLESS} more; --json lists them."] if len(lines) > _MAX_HARMLESS else []
    page.section("Harmless", lines[:_MAX_HARMLESS] + more)


def _experiments(page: Page, check: Json) -> None:
    lines = []
    for (what, result), alike in groupby(check["experiments"], itemgetter("what", "result")):
        seconds = [each["seconds"] for each in alike]
        times = f", {len(seconds)} times" if len(seconds) > 1 else ""
        lines.append(f"{what}{times}: {result} ({phrases.seconds(sum(seconds))})")
    page.section("Experiments", lines)
    page.section("Reproducers", phrases.reproducers(check))
    page.section("Notes", phrases.check_notes(check))


def _remedy(page: Page, check: Json) -> None:
    """Add what to change. It goes last, so that it is what the screen shows when the command ends."""
    page.gap()
    page.add(f"What to change. {phrases.remedy_status(check)}", style=_GREEN if check["verified"] else _YELLOW)
    if patch := check.get("patch"):
        _patch(page, patch)
        return
    for edit in check["edits"]:
        page.add(edit, "  - ")
    for title, lines in (
        ("Start it with:", [phrases.variables(check)] if check["environment"] else []),
        ("Paste at the top of the script:", phrases.paste_lines(check)),
    ):
        if lines:
            page.gap()
            page.add(title)
            page.gap()
        for line in lines:
            page.verbatim(line, BOLD)


def _patch(page: Page, patch: Json) -> None:
    page.gap()
    for line in phrases.diff_lines(patch):
        page.verbatim(line, {"+": _GREEN, "-": _RED}.get(line[:1], ""))
    page.section("It needs this as well:", patch["besides"])
    page.gap()
    page.verbatim(phrases.apply_command(patch), BOLD)
