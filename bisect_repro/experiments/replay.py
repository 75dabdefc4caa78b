"""Replays a suspect op on its saved inputs, in a process of its own, and says what that shows."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from bisect_repro.analysis.fields import Reproducer
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import case_of, revised
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.remedy import Remedy
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.diagnosis.wording import count
from bisect_repro.experiments.trials import Trial, Trials
from bisect_repro.launch.background import end_of_log, run_logged
from bisect_repro.plan import OpToSave
from bisect_repro.trace.events import Event, Kind, Role, Tag
from bisect_repro.trace.secrets.scrubber import SecretScrubber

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
    reproducer: Reproducer | None = None


class RacesWhenReplayed:
    def tell(self, symptom: Symptom) -> Story:
        return Story("threads race inside one kernel", opening(symptom)[:1])


def replay(trials: Trials, trial: Trial, finding: Finding, remedies: list[Remedy]) -> Replayed:
    """Add to a finding what a replay of its op shows. One that is not about a single kernel comes back as it is."""
    if finding.cause not in _KERNEL_CAUSES:
        return Replayed(finding)
    began = time.monotonic()
    with trial.readers(finding.rank) as (a, b):
        event, other = a.event(finding.events[0]), b.event(finding.events[1])
        if not (a.advice.saves_ops and event.site.op == finding.op and _can_be_replayed(event, other)):
            return Replayed(finding)
        same_ops = (op for op in a.events(event.step, Kind.OP) if op.site.op == finding.op)
        before = sum(op.index < event.index for op in same_ops)
    threads = other.setting("threads")
    if threads == event.setting("threads"):
        threads = 1
    wanted = OpToSave(event.step, finding.op, before, "", finding.rank)
    printed, files = save_and_replay(trials, trial, trials.commands[0], remedies, wanted, "--threads", str(threads))
    if not isinstance(printed, str) and printed["as recorded"].get("failed"):
        printed = str(printed["as recorded"]["failed"])
    if isinstance(printed, str):
        trials.note(f"replay {finding.op}", f"it could not be replayed: {printed}", began)
        return Replayed(finding)
    trials.note(f"replay {finding.op} on its saved inputs", _summarise(printed, threads), began)
    return Replayed(read_results(finding, printed, threads), files)


def _can_be_replayed(a: Event, b: Event) -> bool:
    """Whether this is an op of the real run, with inputs of the same shapes in both runs."""
    if a.site.kind is not Kind.OP or Tag.SHADOW in a.site.tags:
        return False
    return _input_shapes(a) == _input_shapes(b)


def _input_shapes(event: Event) -> list[tuple[int, ...]]:
    return [read.slot.shape for read in event.of_role(Role.INPUT)]


def save_and_replay(
    trials: Trials, trial: Trial, command: Sequence[str], remedies: list[Remedy], wanted: OpToSave, *options: str
) -> tuple[dict[str, Any] | str, Reproducer]:
    """What the reproducer printed, or why there is nothing; and the reproducer's files."""
    bench = trials.bench
    folder = bench.folder / f"reproducer{bench.runs + 1}"
    files = Reproducer(script=str(folder / "reproduce.py"), inputs=str(folder / "inputs.bin"))
    wanted = wanted._replace(folder=str(folder.absolute()))
    extent = trial.extent.up_to(wanted.step + 1)
    made = bench.run(command, extent, remedies, f"save the inputs of {wanted.op}", save_op=wanted)
    with made.read(wanted.rank, trial.process) as run:
        saved = {"problem": "it did not run again"} | run.merged("saved op")
    if "python" not in saved:
        return str(saved["problem"]), files
    log = folder.with_suffix(".log")
    bench.say(f"replay: {files['script']}")
    run_logged([saved["python"], files["script"], "--json", *options], os.environ, log, lambda: bench.seconds_left <= 0)
    # The result need not be the last line: a library may print as Python exits.
    for line in reversed(log.read_text(encoding="utf-8", errors="replace").splitlines()):
        if line.startswith("{"):
            with suppress(ValueError):
                return json.loads(line), files
    return SecretScrubber().error_text(end_of_log(log, 1)) or "its script printed nothing", files


def _summarise(results: Results, threads: object) -> str:
    def one(name: str, result: dict[str, Any]) -> str:
        label = f"on {count(int(str(threads)), 'thread')}" if name == "other threads" else name
        return f"{label}: " + (f"{result['results']} distinct in {result['runs']}" if "runs" in result else "failed")

    return "; ".join(one(name, result) for name, result in results.items())


def read_results(finding: Finding, results: Results, threads: object) -> Finding:
    """Add to a finding what the replays gave. `threads` is the other thread count that they tried."""
    as_recorded = results["as recorded"]
    if as_recorded["results"] > 1:
        finding = _with_varying_replays(finding, results, threads)
    else:
        finding = _with_steady_replays(finding, results)
    if as_recorded["error"] is None:
        return finding
    return finding.saying(f"Against float64, its relative error is {as_recorded['error']:.1e}.")


def _with_varying_replays(finding: Finding, results: Results, threads: object) -> Finding:
    """The op varies on equal inputs. A change that makes it repeat proves a race, or a choice by timing."""
    as_recorded = results["as recorded"]
    steady = [name for name, result in results.items() if result.get("results") == 1]
    # An op that varies on one thread too, such as one that reads its own unfilled work space, is no race.
    if finding.cause is Cause.UNEXPLAINED and "other threads" in steady and threads == 1:
        race = Hypothesis(Cause.ATOMIC_REDUCTION, Support.TESTED, RacesWhenReplayed())
        finding = revised(finding, case_of(finding).with_proof_of(race))
    gave = f"{as_recorded['results']} different results in {as_recorded['runs']} runs"
    finding = finding.saying(f"Replayed on the same inputs, it gave {gave}.")
    calming = {
        "other threads": f"on {count(int(str(threads)), 'thread')}",
        "deterministic mode": "in deterministic mode",
        "other back end": "on the other back end",
    }
    calm = [text for name, text in calming.items() if name in steady]
    if not calm:
        return finding
    finding = finding.saying(f"It repeats exactly {', and '.join(calm)}.")
    return _proven(finding) if finding.cause in (Cause.ATOMIC_REDUCTION, Cause.CUDNN_ALGORITHM) else finding


def _with_steady_replays(finding: Finding, results: Results) -> Finding:
    """The op repeats. The finding is proven if changing only what it blames gives another steady result."""
    as_recorded = results["as recorded"]
    changed = results.get(_SHOWN_BY.get(finding.subject, ""), {})
    gave = f"Replayed on the same inputs, it gave one result in {as_recorded['runs']} runs"
    if changed.get("results") == 1 and changed["digest"] != as_recorded["digest"]:
        return _proven(finding.saying(f"{gave}, and another when only {finding.subject} changed."))
    return finding.saying(f"{gave}. A quiet replay does not rule out a race.")


def _proven(finding: Finding) -> Finding:
    case = case_of(finding)
    return revised(finding, case.with_proof_of(case.best))
