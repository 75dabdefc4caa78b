"""Sentences that every format shares. They work on the report's JSON form."""

import math
import shlex
from itertools import zip_longest
from statistics import fmean
from typing import Any

Json = dict[str, Any]

_CAUSES_OF_CHANCE = ("rng", "hash-order", "atomic-reduction", "uninitialized", "cudnn-algorithm", "autotuning")
_PHASES = {
    "setup": "during set-up",
    "data": "while data is prepared",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's update",
    "fit": "in the fit",
    "use": "in the output",
}
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
# These fields are drawn or copied whole, so their lists may be longer than the others.
_DRAWN = ("details", "command", "experiments", "diff")
_MOST_DRAWN = 200
_LONGEST_WORD = 300  # of a command that is only mentioned. A Java class path can fill a page
_OUTPUT_NOUNS = {"printed_lines": "line", "files": "file"}


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def where(finding: Json, ranks: int = 1) -> str:
    path = finding["module"] if finding["phase"] in ("forward", "backward", "fit", "use") else None
    layer = ""
    if path:
        is_estimator = finding["phase"] in ("fit", "use")
        layer = f" of {path}" if is_estimator and not path[0].isdigit() else f" of layer {path}"
    rank = f" on rank {finding['rank']}" if finding["rank"] or ranks > 1 else ""
    if output := finding.get("output"):
        step = f"at step {finding['step']}{rank}, " if finding["step"] else ""
        return f"{step}in {output['file'] or 'what they print'}"
    moment = "in a result" if finding["in_result"] else _PHASES[finding["phase"]]
    return f"at step {finding['step']}{rank}, {moment}{layer}"


def headline(report: Json) -> str:
    if report["check"] and not report["findings"]:
        return str(report["check"]["summary"])
    if report["findings"]:
        return f"Runs diverge {where(report['findings'][0], report['compared'].get('ranks', 1))}"
    if report["verdict"] == "incomplete":
        reasons = [entry["headline"] for entry in report["missing"]] or ["part of one run is missing"]
        return f"No difference so far, but {reasons[0]}"
    if report["verdict"] == "identical":
        return "Runs are identical in everything that was recorded"
    if report["tolerance"] and (report["tolerance"]["first_bit_difference"] or report["tolerance"]["largest"]):
        return "Runs agree within tolerance"
    return "Runs are equivalent: nothing that differs reaches a result"


def cause(finding: Json) -> str:
    others = ", ".join(finding["alternatives"])
    doubt = finding["confidence"] + (f"; could also be {others}" if others else "")
    return f"{finding['cause']} ({doubt}): {finding['summary']}"


def places(finding: Json) -> list[tuple[list[Json], str, Json | None]]:
    """A finding's two stacks in the order to show them, each with its label and library. An edited line leads."""
    stack, origin = finding["stack"], finding["origin"]
    if origin and finding.get("edit", {}).get("file"):
        return [(origin, "", None), (stack, "It shows at ", finding["library"])]
    return [(stack, "", finding["library"]), (origin, "It arose at ", finding["origin_library"])]


def place(frame: Json) -> str:
    function = f" in {frame['function']}" if frame["function"] not in ("", "<module>") else ""
    return f"{frame['file']}:{frame['line']}{function}"


def short_place(frame: Json) -> str:
    """The file's name without its folder, and the line, for a narrow column."""
    return f"{frame['file'].rpartition('/')[2]}:{frame['line']}"


def distinct_frames(frames: list[Json]) -> list[Json]:
    """A stack without the frames of comprehensions, which repeat the line of the function around them."""
    return [
        frame
        for frame, caller in zip_longest(frames, frames[1:])
        if not (caller and frame["function"] in _COMPREHENSIONS and _line_of(frame) == _line_of(caller))
    ]


def _line_of(frame: Json) -> tuple[str, int]:
    return frame["file"], frame["line"]


def inside(library: Json) -> str:
    """The label of a library's frame."""
    return f"inside {library['distribution']} {library['version']}".strip() + ", at "


def amount(report: Json) -> str:
    compared = report["compared"]
    what = plural(compared["ops"], "op") if compared["ops"] else plural(compared["layers"], "output")
    ranks = f" on {compared['ranks']:,} ranks" if compared.get("ranks", 1) > 1 else ""
    sort = "threads" if compared.get("has_threads") else "processes"
    processes = f" of {compared['processes']:,} {sort}" if compared.get("processes", 1) > 1 else ""
    parts = [f"{what} in {plural(compared['steps'], 'step')}{processes}{ranks}"]
    output = [plural(compared[key], noun) for key, noun in _OUTPUT_NOUNS.items() if compared.get(key)]
    if output and not (compared["ops"] or compared["layers"] or compared["steps"] > 1):
        parts = []
    return f"Compared {', and '.join(filter(None, [*parts, ' and '.join(output)]))}."


def footer(report: Json) -> str:
    """Which runs these were, and how much of them was compared."""
    if check := report["check"]:
        longest = check.get("longest_run", check["steps"])
        length = f", for up to {plural(longest, 'step')}," if longest else ""
        ran = f"{plural(check['runs'], 'time')}{length} in {seconds(check['seconds'])}"
        words = [word if len(word) <= _LONGEST_WORD else f"{word[:40]}..." for word in check["command"]]
        return f"Ran {shell(words)} {ran}." + (f" {amount(report)}" if report["compared"] else "")
    return f"Run A is {report['runs'][0]['path']} and run B is {report['runs'][1]['path']}. {amount(report)}"


def seconds(duration: float) -> str:
    return f"{duration:,.{1 if duration < 100 else 0}f} s"


def shell(words: list[str]) -> str:
    """Join words into a command. A leading ~ stays outside the quotes, where a shell expands it."""
    return " ".join("~/" + shlex.quote(word[2:]) if word.startswith("~/") else shlex.quote(word) for word in words)


def proof_command(report: Json) -> str | None:
    """The `check` that would test a finding, where both runs came from one command or one resumes the other."""
    if report["check"] or not report["findings"]:
        return None
    if report["runs"][0].get("baseline") and report["findings"][0]["cause"] not in _CAUSES_OF_CHANCE:
        return None  # the program has changed, and two runs of today's may well agree
    a, b = (run["command"] for run in report["runs"])
    if not a or report["tolerance"] or not report["runs"][0].get("from_start"):
        return None
    offset = report["compared"].get("step_offset", 0)
    if offset and b and a != b:
        whole, resumed = ([each[0].rpartition("/")[2], *each[1:]] for each in ((a, b) if offset > 0 else (b, a)))
        return shell(["bisect-repro", "check", "--resume", shell(resumed), "--", *whole])
    if a != b:
        return None
    program = a[0].rpartition("/")[2]
    return shell(["bisect-repro", "check", "--", program, *a[1:]])


def is_code(fix: str) -> bool:
    """Whether a fix is a line of Python, as opposed to a sentence."""
    if fix.endswith(("...", ":")):  # either a block of code, or a sentence that leads up to code
        return not fix[0].isupper()
    return not fix.endswith(".")


def has_remedy(check: Json | None) -> bool:
    return bool(check and (check["paste"] or check["environment"] or check["edits"]))


def remedy_status(check: Json) -> str:
    if check.get("patch"):
        return "With this patch, the runs agreed."
    if check["verified"]:
        return "With all of this applied, the runs agreed."
    return "The runs were not seen to agree with all of this applied."


def apply_command(patch: Json) -> str:
    move = f"cd {shlex.quote(patch['folder'])} && " if patch["folder"] else ""
    return f"{move}git apply {shlex.quote(patch['file'])}"


def diff_lines(patch: Json) -> list[str]:
    diff = patch["diff"]
    lines = diff if isinstance(diff, list) else diff.removesuffix("\n").split("\n")  # `bounded` has split it
    return [printable(line.removesuffix("\r").expandtabs(4)) for line in lines]


def variables(check: Json) -> str:
    return " ".join(f"{name}={shlex.quote(str(item))}" for name, item in check["environment"].items())


def paste_lines(check: Json) -> list[str]:
    return [line for entry in check["paste"] for line in entry.split("\n")]


def check_notes(check: Json) -> list[str]:
    return [*([f"Stopped early: {check['stopped']}"] if check["stopped"] else []), *check["notes"]]


def reproducers(check: Json) -> list[str]:
    return [
        each["script"] + (f", with its inputs in {each['inputs']}" if each.get("inputs") else "")
        for each in check["reproducers"]
    ]


def harmless(entry: Json) -> str:
    return f"{place(entry['stack'][0]) + ': ' if entry['stack'] else ''}{entry['text']}"


def step_list(steps: list[int]) -> str:
    ranges: list[list[int]] = []
    for step in steps:
        if ranges and ranges[-1][-1] == step - 1:
            ranges[-1][1:] = [step]
        else:
            ranges.append([step])
    return f"step{'s' if len(steps) > 1 else ''} {', '.join(' to '.join(map(str, ends)) for ends in ranges)}"


def extent(run: Json) -> str:
    steps = f" in {plural(run['steps'], 'step')}" if run["steps"] else ""
    return f"{plural(run['events'], 'event')}{steps}, {run['level']} level, {run['status']}"


def severity(cell: Json) -> tuple[int, float]:
    """Orders the cells of the error map."""
    return ("equal", "unmeasured", "measured", "not finite").index(cell["state"]), cell["error"] or 0.0


def error(cell: Json) -> str:
    words = {"equal": "0", "unmeasured": "not measured", "not finite": "NaN or infinity"}
    return words.get(cell["state"]) or f"{cell['error'] or 0:.1e}"


def loss(by_step: dict[int, float | None], step: int) -> str:
    if step not in by_step:
        return ""
    return "not finite" if by_step[step] is None else f"{by_step[step]:.9g}"


def has_values(report: Json) -> bool:
    footprint = (report.get("details") or {}).get("footprint")
    return bool(footprint and footprint["values"])


def made_by(tool: str) -> str:
    """What made a report, for a reader who has never heard of it."""
    return f"Made by {tool}, a tool that records two runs of a program and finds where their numbers first differ."


def privacy(include_values: bool) -> str:
    values = (
        "Tensor values are included on request, and may hold training data."
        if include_values
        else "No tensor values are included, apart from the losses and any printed or written value that differs."
    )
    return f"{values} Home directories, user and host names and secret-looking text were removed."


def tolerance_lines(tolerance: Json) -> list[str]:
    lines = []
    if first := tolerance["first_bit_difference"]:
        lines.append(f"First bit difference: {first['op']} {where(first)}; {cause(first)}")
    if beyond := tolerance["first_too_large"]:
        reading = "it jumps there" if tolerance["pattern"] == "jump" else "it grew from a small difference"
        lines.append(f"First beyond the limit: {_measured(beyond)}; {reading}")
    if odd := tolerance["first_not_finite"]:
        lines.append(
            f"First NaN or infinity in one run: step {odd['step']}, {odd['tensor']}, in run {odd['not_finite']}"
        )
    if largest := tolerance["largest"]:
        lines.append(f"Largest error: {_measured(largest)}")
    growth = tolerance["growth_per_step"]
    if growth and growth > 1:
        digits = 3 if growth >= 1.01 else 1 - math.floor(math.log10(growth - 1))  # or it would read "1 times"
        lines.append(f"Growth: {growth:.{digits}g} times per step")
    lines += _token_lines(tolerance.get("tokens", []), tolerance["limit"])
    rtol = tolerance["smallest_passing_rtol"]
    if tolerance.get("limits_are_measured"):
        lines.append("Each tensor's limit comes from how far rounding alone was seen to move it.")
    elif not any(layer["too_large"] for layer in tolerance.get("layers", [])):
        lines.append("No tolerance would pass." if rtol is None else f"Smallest tolerance that passes: --rtol {rtol:g}")
    return lines


def ranking_title(tolerance: Json) -> str:
    return f"Error that each layer adds{' (estimated)' if tolerance.get('layers_are_estimates') else ''}"


def ranked_layer(layer: Json) -> str:
    return (layer["layer"] or "(the model)") + (", backward" if layer["phase"] == "backward" else "")


def added_error(layer: Json) -> str:
    return "other" if layer["error"] is None else f"{layer['error']:.1e}"


def against_rounding(layer: Json) -> str:
    if layer["limit"] is None:
        return ""
    return f"{'over' if layer['too_large'] else 'within'} {layer['limit']:.1e}"


def shares_of_the_largest(layers: list[Json]) -> list[float]:
    largest = max((layer["error"] or 0.0 for layer in layers), default=0.0)
    return [1.0 if layer["error"] is None else layer["error"] / (largest or 1.0) for layer in layers]


def _token_lines(tokens: list[Json], limit: float | None) -> list[str]:
    lines = []
    if known := [token for token in tokens if token["gap"] is not None]:
        widest, mean = max(known, key=lambda token: abs(token["gap"])), fmean(abs(token["gap"]) for token in known)
        gaps = f"{mean:.1e} on average, and {abs(widest['gap']):.1e} at most, after {_token(widest)}"
        lines.append(f"Gap in log-probability over {plural(len(known), 'token')}: {gaps}")
    beyond = (token for token in tokens if limit is not None and (token["error"] is None or token["error"] > limit))
    if first := min(beyond, key=lambda token: token["position"], default=None):
        lines.append(f"First scores beyond the limit: at {_token(first)}")
    return lines


def _token(token: Json) -> str:
    return f"position {token['position']} of sequence {token['sequence']}"


def _measured(entry: Json) -> str:
    text = f"step {entry['step']}, {entry['tensor']}"
    if entry["error"] is None:
        return text
    text += f", error {entry['error']:.1e}"
    return f"{text} (estimated)" if entry["estimated"] else text


def shown_context(report: Json) -> list[Json]:
    """The differing facts to show. Any two runs hash strings differently, so that shows only if it is blamed."""
    return [entry for entry in report["context"] if entry["relevant"] or entry["name"] != "string hash"]


def value(item: object) -> str:
    return "unset" if item is None else str(item)


def printable(text: str) -> str:
    """Escape control characters, so that text from a capture cannot drive a terminal or hide other text."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def bounded(item: Any, longest: int, most: int) -> Any:
    """A copy with printable strings and lists of limited length, so that no capture can make a report huge.

    A string keeps at most `longest` characters, and a list `most` items.
    """
    if isinstance(item, dict):
        return _bounded_fields(item, longest, most)
    if isinstance(item, list):
        kept = [bounded(each, longest, most) for each in item[:most]]
        if len(item) > most and isinstance(item[0], str):
            kept.append(f"({len(item) - most:,} more)")
        return kept
    if isinstance(item, str):
        text = printable(item)
        return text if len(text) <= longest else text[: longest - 1] + "…"
    return item


def _bounded_fields(fields: Json, longest: int, most: int) -> Json:
    if isinstance(fields.get("diff"), str):
        fields = fields | {"diff": diff_lines(fields)}
    kept: Json = {}
    for name, item in list(fields.items())[:_MOST_DRAWN]:
        if name == "paste":  # code to copy must stay whole
            kept[name] = [printable(line) for line in paste_lines(fields)[:_MOST_DRAWN]]
        elif name == "tokens":  # they are only numbers, and go into one line and one curve
            kept[name] = item
        elif name in _DRAWN:
            kept[name] = bounded(item, longest, max(most, _MOST_DRAWN))
        else:
            kept[printable(name)] = bounded(item, longest, most)
    return kept
