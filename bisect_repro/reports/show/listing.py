"""What `show` found in a capture, as text for a terminal."""

from collections.abc import Sequence

from bisect_repro.reports import phrases
from bisect_repro.reports.phrases import Json, printable
from bisect_repro.reports.terminal import BOLD, DIM, Page, add_fixes, add_frames

_MAX_LAYERS = 12


def render(shown: Json, width: int = 100, colour: bool = False) -> str:
    page = Page(width, colour)
    if "capture" in shown:
        _capture(page, shown["capture"])
    elif "events" in shown:
        _step(page, shown, width)
    else:
        _statistics(page, shown["tensors"])
    return page.text()


def _capture(page: Page, capture: Json) -> None:
    reason = f" ({capture['reason']})" if capture["reason"] else ""
    page.add(f"{capture['path']}: {phrases.extent(capture)}{reason}", style=BOLD)
    page.gap()
    for name, fact in _facts(capture).items():
        page.add(fact, f"{name + ':':<10}")
    page.section("Environment", [f"{name}: {phrases.value(item)}" for name, item in capture["environment"].items()])
    page.section("Not observed", capture["unobserved"])
    page.section("Warning", capture["warnings"])
    if not_finite := capture["not_finite"]:
        page.gap()
        page.add(not_finite["text"], "Values: ", style=BOLD)
    for risk in capture["risks"]:
        _risk(page, risk)
    closing = ["Only a second run shows whether the runs agree."]
    if not capture["risks"]:
        closing.insert(0, "No unseeded generator or racing op was seen.")
    if capture["level"] != "ops":
        closing.append("Racing ops show only at the ops level.")
    page.gap()
    page.add(" ".join(closing), style=DIM)


def _facts(capture: Json) -> dict[str, str]:
    steps = phrases.step_list(capture["recorded_steps"]) if capture["recorded_steps"] else "no step"
    layers = [f"{layer['name']} ({layer['type']})" for layer in capture["layers"]]
    if len(layers) > _MAX_LAYERS:
        layers[_MAX_LAYERS:] = [f"and {len(layers) - _MAX_LAYERS:,} more"]
    return {
        "Command": phrases.shell(capture["command"]),
        "Folder": capture["folder"],
        "Recorded": f"{steps}, in {capture['bytes'] / 1e6:,.1f} MB",
        "Events": ", ".join(f"{count:,} {kind}" for kind, count in capture["kinds"].items()),
        "Layers": ", ".join(layers),
    }


def _risk(page: Page, risk: Json) -> None:
    page.gap()
    page.add(f"{risk['cause']}: {risk['summary']}", "Risk:   ", style=BOLD)
    add_frames(page, risk["stack"][:1], "")
    add_frames(page, risk["origin"][:1], "It was made at ")
    page.gap()
    add_fixes(page, risk["fix"])


def _step(page: Page, step: Json, width: int) -> None:
    events, tensors = step["events"], step["tensors"]
    counts = phrases.plural(len(tensors), "named tensor"), phrases.plural(len(events), "event")
    page.add(f"Step {step['step']}: {counts[0]}, {counts[1]}", style=BOLD)
    rows = [(tensor["name"], _type(tensor), tensor["kept"]) for tensor in tensors]
    _table(page, ("Tensor", "Type", "Kept"), rows, width)
    lines = [
        (
            str(event["index"]),
            event["phase"],
            event["op"],
            event["module"] or "",
            "".join(f"{frame['file']}:{frame['line']}" for frame in event["stack"]),
            event["outputs"],
        )
        for event in events
    ]
    _table(page, ("Event", "Phase", "Op", "Layer", "Line", "Outputs"), lines, width)


def _table(page: Page, header: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> None:
    """Add a table, in columns if they fit, and else as wrapped lines."""
    if not rows:
        return
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    if sum(widths[:-1]) + len(header[-1]) + 10 > width:
        widths = [0] * len(widths)
    page.gap()
    for number, row in enumerate(cells):
        start = "".join(
            cell.ljust(size) if size else f"{cell}  " * bool(cell) for cell, size in zip(row[:-1], widths, strict=False)
        )
        page.add(start + row[-1], "", " " * (sum(widths[:-1]) or 4), "" if number else DIM)


def _type(tensor: Json) -> str:
    return f"{tensor['dtype']}[{', '.join(map(str, tensor['shape']))}]"


def _statistics(page: Page, tensors: list[Json]) -> None:
    for tensor in tensors:
        page.gap()
        page.add(f"{tensor['name']} at step {tensor['step']}", style=BOLD)
        page.add(f"{_type(tensor)} on {tensor['device']}, digest {tensor['digest']}", "  ")
        numbers = tensor["statistics"].items()
        page.add(", ".join(f"{name} {number:.6g}" for name, number in numbers if isinstance(number, float)), "  ")
        page.add(", ".join(f"{number:,} {name}" for name, number in numbers if isinstance(number, int)), "  ")
        if tensor["kept"] != "values":
            page.add(f"Its values were not kept, only a {tensor['kept']}.", "  ", style=DIM)
