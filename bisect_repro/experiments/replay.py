"""Replays a suspect op on its saved inputs, in a process of its own, and says what that shows."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import Confidence, Finding
from bisect_repro.diagnosis.remedy import Remedy
from bisect_repro.diagnosis.wording import count
from bisect_repro.experiments.trials import Trial, Trials
from bisect_repro.launch.background import end_of_log, run_logged
from bisect_repro.plan import OpToSave
from bisect_repro.trace.events import Kind, Role, Tag

_KERNEL_CAUSES = (
    Cause.ATOMIC_REDUCTION,
    Cause.CUDNN_ALGORITHM,
    Cause.KERNEL_CHOICE,
    Cause.THREADS,
    Cause.PLATFORM,
    Cause.UNEXPLAINED,
)
_SHOWN_BY = {
    "threads": "other threads",
    "mkldnn.enabled": "other back end",
    "cudnn.enabled": "other back end",
    "layout": "contiguous inputs",
}

Results = dict[str, dict[str, Any]]


class Replayed(NamedTuple):
    finding: Finding
    reproducer: dict[str, str] | None = None


def replay(trials: Trials, trial: Trial, finding: Finding, remedies: list[Remedy]) -> Replayed:
    if finding.cause not in _KERNEL_CAUSES:
        return Replayed(finding)
    began = time.monotonic()
    with trial.readers(finding.rank) as (a, b):
        event, other = a.event(finding.events[0]), b.event(finding.events[1])
        same_inputs = [read.slot.shape for read in event.of_role(Role.INPUT)] == [
            read.slot.shape for read in other.of_role(Role.INPUT)
        ]
        if event.site.kind is not Kind.OP or event.site.op != finding.op or not same_inputs:
            return Replayed(finding)
        if Tag.SHADOW in event.site.tags or not a.advice.saves_ops:
            return Replayed(finding)
        before = sum(
            earlier.site.op == finding.op and earlier.index < event.index for earlier in a.events(event.step, Kind.OP)
        )
    threads = other.setting("threads") if other.setting("threads") != event.setting("threads") else 1
    wanted = OpToSave(event.step, finding.op, before, "", finding.rank)
    printed, files = save_and_replay(trials, trial, trials.commands[0], remedies, wanted, "--threads", str(threads))
    results = printed if isinstance(printed, str) else printed["as recorded"].get("failed") or printed
    if isinstance(results, str):
        trials.note(f"replay {finding.op}", f"it could not be replayed: {results}", began)
        return Replayed(finding)
    trials.note(f"replay {finding.op} on its saved inputs", _summarise(results, threads), began)
    return Replayed(read_results(finding, results, threads), files)


def save_and_replay(
    trials: Trials, trial: Trial, command: Sequence[str], remedies: list[Remedy], wanted: OpToSave, *options: str
) -> tuple[dict[str, Any] | str, dict[str, str]]:
    """What the reproducer printed, or why there is nothing; and the reproducer's files."""
    bench = trials.bench
    folder = bench.folder / f"reproducer{bench.runs + 1}"
    files = {"script": str(folder / "reproduce.py"), "inputs": str(folder / "inputs.bin")}
    wanted = wanted._replace(folder=str(folder.absolute()))
    scope = trial.scope.up_to(wanted.step + 1)
    made = bench.run(command, scope, remedies, f"save the inputs of {wanted.op}", save_op=wanted)
    with made.read(wanted.rank, trial.process) as run:
        saved = {"problem": "it did not run again"} | run.merged("saved op")
    if "python" not in saved:
        return str(saved["problem"]), files
    log = folder.with_suffix(".log")
    bench.say(f"replay: {files['script']}")
    run_logged([saved["python"], files["script"], "--json", *options], os.environ, log, lambda: bench.seconds_left <= 0)
    last_line = end_of_log(log, 1)
    try:
        return json.loads(last_line), files
    except ValueError:
        return last_line or "its script printed nothing", files


def _summarise(results: Results, threads: object) -> str:
    def one(name: str, result: dict[str, Any]) -> str:
        label = f"on {count(int(str(threads)), 'thread')}" if name == "other threads" else name
        return f"{label}: " + (f"{result['results']} distinct in {result['runs']}" if "runs" in result else "failed")

    return "; ".join(one(name, result) for name, result in results.items())


def read_results(finding: Finding, results: Results, threads: object) -> Finding:
    base = results["as recorded"]
    steady = [name for name, result in results.items() if result.get("results") == 1]
    lines, proven, cause = [], False, finding.cause
    if base["results"] > 1:
        lines.append(
            f"Replayed on the same inputs, it gave {base['results']} different results in {base['runs']} runs."
        )
        calming = {
            "other threads": f"on {count(int(str(threads)), 'thread')}",
            "deterministic mode": "in deterministic mode",
            "other back end": "on the other back end",
        }
        if calm := [text for name, text in calming.items() if name in steady]:
            lines.append(f"It repeats exactly {', and '.join(calm)}.")
        # An op that varies on one thread too, such as one that reads its own unfilled work space, is no race.
        if cause is Cause.UNEXPLAINED and "other threads" in steady and threads == 1:
            cause = Cause.ATOMIC_REDUCTION
            finding = replace(finding, summary="threads race inside one kernel", evidence=finding.evidence[:1])
        proven = cause in (Cause.ATOMIC_REDUCTION, Cause.CUDNN_ALGORITHM) and bool(calm)
    else:
        change = results.get(_SHOWN_BY.get(finding.subject, ""), {})
        proven = change.get("results") == 1 and change["digest"] != base["digest"]
        lines.append(
            f"Replayed on the same inputs, it gave one result in {base['runs']} runs"
            + (
                f", and another when only {finding.subject} changed."
                if proven
                else ". A quiet replay does not rule out a race."
            )
        )
    if base["error"] is not None:
        lines.append(f"Against float64, its relative error is {base['error']:.1e}.")
    finding = replace(finding, cause=cause, evidence=finding.evidence + lines)
    return replace(finding, confidence=Confidence.PROVEN, alternatives=[]) if proven else finding
