"""The report as Markdown, for GitHub or Discourse."""

import re
from collections.abc import Iterable, Iterator, Sequence

from bisect_repro.reports import phrases
from bisect_repro.reports.phrases import Json

MAX_CHARACTERS = 59_000
_MAX_FRAMES = 4
_OMITTED = "*Some parts were left out to keep this short. The HTML report has them.*"
# A mention, a reference, an emoji or an address stays text only inside a code span.
_SPECIAL = re.compile(
    r"(?P<active>(?:[\w.+-]*@\w|#\d|\w+://|www\.|(?<!\w):[a-z_]+:)[\w./:@?=%+-]*(?<![.:?]))"
    r"|(?P<shape>(?<=\d)\[[\d, ]*\](?![(\[]))"
    r"|(?P<name>(?<!\S)`[\w.-]+`(?= ))"
    r"|[\\`*\[\]<>&|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]"
)
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")
# Not backslashes: before a bracket one opens a formula in Discourse, and before a pipe it confuses tables.
_ENTITIES = {"`": "&#96;", "<": "&lt;", ">": "&gt;", "&": "&amp;", "|": "&#124;", "[": "&#91;", "]": "&#93;"}


def render(report: Json) -> str:
    """The report as Markdown, the most important blocks first. One that does not fit is left out whole."""
    report = phrases.bounded(report, longest=600, most=40)
    closing = f"<sub>{phrases.privacy(phrases.has_values(report))}</sub>"
    kept, left, omitted = [], MAX_CHARACTERS - len(closing) - len(_OMITTED), False
    for block in filter(None, _blocks(report)):
        if len(block) + 2 <= left:
            kept.append(block)
            left -= len(block) + 2
        else:
            omitted = True
    return "\n\n".join([*kept, *[_OMITTED] * omitted, closing]) + "\n"


def text(item: object) -> str:
    return _LIST_NUMBER.sub(r"\1\\\2", _SPECIAL.sub(_escaped, str(item).strip()))


def _escaped(match: re.Match[str]) -> str:
    if match["active"]:
        return f"`{match[0]}`"
    return match["shape"] or match["name"] or _ENTITIES.get(match[0], "\\" + match[0])


def _code(lines: Sequence[str], language: str) -> str:
    body = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}{language}\n{body}\n{fence}" if lines else ""


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {text(line)}" for line in lines)


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def _folded(title: str, *parts: str) -> str:
    body = "\n\n".join(filter(None, parts))
    return f"<details>\n<summary>{title}</summary>\n\n{body}\n\n</details>" if body else ""


def _blocks(report: Json) -> Iterator[str]:
    check, details, findings = report["check"], report.get("details"), report["findings"]
    yield f"### {text(phrases.headline(report))}"
    yield text(phrases.made_by(report["tool"]))
    if findings:
        yield from _finding(findings[0])
    for finding in findings[1:]:
        yield "\n\n".join(filter(None, [f"#### They also differ {text(phrases.where(finding))}", *_finding(finding)]))
    if command := phrases.proof_command(report):
        yield f"**Prove it:**\n\n{_code([command], 'sh')}"
    if phrases.has_remedy(check):
        yield from _remedy(check)
    if report["tolerance"]:
        yield f"**Tolerance:**\n\n{_bullets(phrases.tolerance_lines(report['tolerance']))}"
        yield _ranking(report["tolerance"])
    yield from (f"**Warning:** {text(warning)}" for warning in report["warnings"])
    yield text(phrases.footer(report))
    if check:
        yield _bullets(phrases.check_notes(check))
        rows = [(each["what"], each["result"], phrases.seconds(each["seconds"])) for each in check["experiments"]]
        reproducers = _bullets(f"Reproducer: {line}" for line in phrases.reproducers(check))
        yield _folded("Experiments", _table(["Experiment", "Result", "Time"], rows), reproducers)
    if details:
        yield from _details(details)
    yield _environment(report)
    yield _folded("Harmless differences", _bullets(map(phrases.harmless, report["harmless"])))
    yield _folded("Not observed", _bullets(report["unobserved"]))


def _ranking(tolerance: Json) -> str:
    rows = [
        (phrases.ranked_layer(layer), phrases.added_error(layer), phrases.against_rounding(layer))
        for layer in tolerance.get("layers", [])
    ]
    return _folded(phrases.ranking_title(tolerance), _table(["Layer", "Relative error", "Limit"], rows))


def _finding(finding: Json) -> Iterator[str]:
    yield f"**Cause:** {text(phrases.cause(finding))}"
    for frames, label, library in phrases.places(finding):
        yield _frames(frames, label, library)
    yield _bullets(finding["evidence"])
    sentences = [fix for fix in finding["fix"] if not phrases.is_code(fix)]
    if finding["fix"]:
        yield f"**Fix:** {' '.join(map(text, sentences))}".strip()
        yield _code([fix for fix in finding["fix"] if phrases.is_code(fix)], "python")


def _frames(frames: list[Json], label: str, library: Json | None = None) -> str:
    shown = phrases.distinct_frames(frames)[:_MAX_FRAMES]
    labelled = [("called from " if depth else label, frame) for depth, frame in enumerate(shown)]
    if library:
        labelled.insert(1, (phrases.inside(library), library))
    lines = [line for how, frame in labelled for line in (f"# {how}{phrases.place(frame)}", frame["source"])]
    return _code(lines, "python")


def _remedy(check: Json) -> Iterator[str]:
    yield f"#### What to change\n\n{phrases.remedy_status(check)}"
    if patch := check.get("patch"):
        yield _code(phrases.diff_lines(patch), "diff")
        yield _bullets(patch["besides"])
        yield _code([phrases.printable(phrases.apply_command(patch))], "sh")
        return
    yield _bullets(check["edits"])
    if check["environment"]:
        yield f"Start it with:\n\n{_code([phrases.variables(check)], 'sh')}"
    if check["paste"]:
        yield f"Paste at the top of the script:\n\n{_code(check['paste'], 'python')}"


def _details(details: Json) -> Iterator[str]:
    yield _folded("Error and losses by step", _by_step(details))
    ops = [
        (_event(row["a"]), _event(row["b"]), ("► " if row["finding"] else "") + (row["differs"] or "same"))
        for row in details["ops"]
    ]
    yield _folded("Ops around the first difference", _table(["Run A", "Run B", "Comparison"], ops))
    links = [(link["role"], "" if link["step"] is None else link["step"], _event(link)) for link in details["chain"]]
    yield _folded("Chain back to the origin", _table(["Role", "Step", "Event"], links))
    if (footprint := details["footprint"]) and footprint["values"]:
        rows = [(each["index"], each["a"], each["b"]) for each in footprint["values"]]
        yield _folded(
            "Values that differ most", text(f"In {footprint['tensor']}:"), _table(["Index", "Run A", "Run B"], rows)
        )


def _by_step(details: Json) -> str:
    errors, losses = details["map"], [dict(details["losses"][side]) for side in "ab"]
    rows = []
    for column, step in enumerate(errors["steps"]):
        cells = [(row, cell) for row in errors["rows"] if (cell := row["cells"][column])]
        row, worst = max(cells, key=lambda each: phrases.severity(each[1]))
        where = "" if worst["state"] == "equal" else f"{row['group']}: {row['name']}"
        rows.append((step, phrases.error(worst), where, *(phrases.loss(each, step) for each in losses)))
    return _table(["Step", "Largest relative error", "In", "Loss A", "Loss B"], rows)


def _event(event: Json | None) -> str:
    if event is None:
        return ""
    where = [phrases.place(frame) for frame in event["stack"]]
    return ", ".join(filter(None, [event["op"], event["outputs"], *where]))


def _environment(report: Json) -> str:
    differing = [
        (entry["name"], phrases.value(entry["a"]), phrases.value(entry["b"]), "yes" if entry["relevant"] else "no")
        for entry in phrases.shown_context(report)
    ]
    shared = (report.get("details") or {}).get("shared_environment", {})
    commands = [line for side, run in zip("AB", report["runs"], strict=False) for line in _command(side, run)]
    return _folded(
        "Commands and environment",
        _code(commands, "sh"),
        _table(["Differs", "Run A", "Run B", "Relevant"], differing),
        _table(["Same in both", "Value"], [(name, phrases.value(item)) for name, item in shared.items()]),
    )


def _command(side: str, run: Json) -> list[str]:
    return [f"# Run {side}: {phrases.extent(run)}", phrases.shell(run["command"])]
