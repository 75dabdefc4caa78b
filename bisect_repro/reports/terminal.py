"""The report as text for a terminal."""

import os
import shutil
import textwrap
from typing import TextIO

from bisect_repro.reports import phrases
from bisect_repro.reports.phrases import Json

_BOLD, _DIM, _RED, _GREEN, _YELLOW = "1", "2", "1;31", "1;32", "1;33"
_VERDICT_COLOURS = {"diverged": _RED, "incomplete": _YELLOW}
_MAX_FRAMES = 3
_MAX_HARMLESS = 4


def printable(text: str) -> str:
    """Names and source lines come from the user's files, and must not be able to drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def style_for(stream: TextIO) -> tuple[int, bool]:
    """The width and whether to use colour."""
    colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return min(shutil.get_terminal_size((100, 24)).columns, 110), colour


class Page:
    def __init__(self, width: int, colour: bool) -> None:
        self._width = max(width, 30)
        self._colour = colour
        self._lines: list[str] = []

    def add(self, text: str, first: str = "", rest: str | None = None, style: str = "") -> None:
        indent = " " * len(first) if rest is None else rest
        for line in textwrap.wrap(
            printable(text), self._width, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False
        ):
            self._lines.append(f"\x1b[{style}m{line}\x1b[0m" if style and self._colour else line)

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
    if report["findings"] and (command := phrases.proof_command(report)):
        page.add(command, "Prove:  ")
    if report["tolerance"]:
        _section(page, "Tolerance", phrases.tolerance_lines(report["tolerance"]))
    _harmless(page, report["harmless"])
    context = [entry for entry in phrases.shown_context(report) if not entry["relevant"]]
    _section(
        page,
        "Also different, but not blamed",
        [f"{e['name']}: {phrases.value(e['a'])} | {phrases.value(e['b'])}" for e in context],
    )
    page.gap()
    page.add(
        f"Run A is {report['runs'][0]['path']} and run B is {report['runs'][1]['path']}. {phrases.amount(report)}",
        style=_DIM,
    )
    for note in report["unobserved"]:
        page.add(note, style=_DIM)
    return page.text()


def _finding(page: Page, finding: Json) -> None:
    page.add(phrases.cause(finding), "Cause: ", style=_BOLD)
    _frames(page, finding["stack"], "")
    _frames(page, finding["origin"], "It arose at ")
    page.gap()
    for line in finding["evidence"]:
        page.add(line, "  ")
    page.gap()
    for number, fix in enumerate(finding["fix"]):
        page.add(fix, "        " if number else "Fix:    ", style=_BOLD)


def _frames(page: Page, frames: list[Json], label: str) -> None:
    if frames:
        page.gap()
    shown = frames if len(frames) <= _MAX_FRAMES else [*frames[: _MAX_FRAMES - 1], frames[-1]]
    for depth, frame in enumerate(shown):
        page.add(("called from " if depth else label) + phrases.place(frame), "  ", style=_DIM if depth else "")
        gutter = f"  {frame['line']:>4} | "
        page.add(frame["source"], gutter, " " * (len(gutter) - 2) + "| ", _DIM if depth else _BOLD)


def _harmless(page: Page, entries: list[Json]) -> None:
    lines = [f"{phrases.place(entry['stack'][0]) + ': ' if entry['stack'] else ''}{entry['text']}" for entry in entries]
    more = [f"And {len(lines) - _MAX_HARMLESS} more; --json lists them."] if len(lines) > _MAX_HARMLESS else []
    _section(page, "Harmless", lines[:_MAX_HARMLESS] + more)


def _section(page: Page, title: str, lines: list[str]) -> None:
    if lines:
        page.gap()
        page.add(title, style=_BOLD)
    for line in lines:
        page.add(line, "  ", "    ")
