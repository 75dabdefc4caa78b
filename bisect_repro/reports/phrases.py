"""Sentences that every format shares. They work on the report's JSON form."""

import shlex
from typing import Any

Json = dict[str, Any]

_PHASES = {
    "setup": "during set-up",
    "data": "while data is prepared",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's update",
}


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def where(finding: Json) -> str:
    layer = f" of {finding['module']}" if finding["module"] and finding["phase"] in ("forward", "backward") else ""
    return f"at step {finding['step']}, {_PHASES[finding['phase']]}{layer}"


def headline(report: Json) -> str:
    if report["verdict"] == "diverged":
        return f"Runs diverge {where(report['findings'][0])}"
    if report["verdict"] == "incomplete":
        return "No difference so far, but one run ends early"
    if report["verdict"] == "identical":
        return "Runs are identical in everything that was recorded"
    if report["tolerance"] and report["tolerance"]["first_bit_difference"]:
        return "Runs agree within tolerance"
    return "Runs are equivalent: nothing that differs reaches the model"


def cause(finding: Json) -> str:
    others = ", ".join(finding["alternatives"])
    doubt = finding["confidence"] + (f"; or {others}" if others else "")
    return f"{finding['cause']} ({doubt}): {finding['summary']}"


def place(frame: Json) -> str:
    function = f" in {frame['function']}" if frame["function"] not in ("", "<module>") else ""
    return f"{frame['file']}:{frame['line']}{function}"


def amount(report: Json) -> str:
    compared = report["compared"]
    what = plural(compared["ops"], "op") if compared["ops"] else plural(compared["layers"], "output")
    return f"Compared {what} in {plural(compared['steps'], 'step')}."


def proof_command(report: Json) -> str | None:
    """The `check` that would test a finding, where both runs came from one command."""
    a, b = (run["command"] for run in report["runs"])
    if not a or a != b or report["tolerance"] or not report["runs"][0].get("from_start"):
        return None
    program = a[0].rpartition("/")[2]
    return shlex.join(["bisect-repro", "check", "--", program, *a[1:]])


def tolerance_lines(tolerance: Json) -> list[str]:
    def at(entry: Json) -> str:
        error = (
            ""
            if entry["error"] is None
            else f", error {entry['error']:.1e}" + (" (estimated)" if entry["estimated"] else "")
        )
        return f"step {entry['step']}, {entry['tensor']}{error}"

    first, lines = tolerance["first_bit_difference"], []
    if first:
        lines.append(f"First bit difference: {first['op']} {where(first)}; {cause(first)}")
    if beyond := tolerance["first_too_large"]:
        reading = "a jump" if tolerance["pattern"] == "jump" else "amplified rounding"
        lines.append(f"First beyond the limit: {at(beyond)}; {reading}")
    if odd := tolerance["first_not_finite"]:
        lines.append(
            f"First NaN or infinity in one run: step {odd['step']}, {odd['tensor']}, in run {odd['not_finite']}"
        )
    if largest := tolerance["largest"]:
        lines.append(f"Largest error: {at(largest)}")
    if growth := tolerance["growth_per_step"]:
        lines.append(f"Growth: {growth:.3g} times per step")
    rtol = tolerance["smallest_passing_rtol"]
    lines.append("No tolerance would pass." if rtol is None else f"Smallest tolerance that passes: --rtol {rtol:g}")
    return lines


def shown_context(report: Json) -> list[Json]:
    """Every two runs hash strings differently, so that is news only where a finding rests on it."""
    return [entry for entry in report["context"] if entry["relevant"] or entry["name"] != "string hash"]


def value(item: object) -> str:
    return "unset" if item is None else str(item)
