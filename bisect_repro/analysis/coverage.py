"""What was compared, what was set aside as harmless, and what could not be seen."""

from typing import Any

from bisect_repro.analysis.fields import Compared, DifferingFact, Harmless, RunSummary
from bisect_repro.comparison.digest_kinds import digested_on_device
from bisect_repro.comparison.garbage import reads_unfilled_memory
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.evidence.libraries import other_versions
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.findings import Finding, frames_to_json
from bisect_repro.trace.events import Event, Kind, Role, Stack, Tag
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.reader import Reader

_MAX_LISTED = 20


def describe_run(run: Reader) -> RunSummary:
    return {
        "path": str(run.path),
        "command": run.command,
        "from_start": run.from_start,
        "level": run.level,
        "steps": run.last_step,
        "rank": run.rank,
        "ranks": run.ranks,
        "trimmed": run.trimmed,
        "events": run.count,
        "status": run.status,
    }


def amount_compared(runs: Runs, steps: list[int], ops: int, layers: int) -> Compared:
    # What follows the last update is no step of its own.
    steps = [step for step in steps if runs.a.wants_step(step) and runs.b.wants_step(step - runs.offset)]
    tail = bool(steps) and steps[-1] > 0 and steps[-1] >= min(runs.a.last_step, runs.b.last_step + runs.offset)
    return {
        "level": runs.level,
        "steps": len(steps) - tail,
        "ops": ops,
        "layers": layers,
        "step_offset": runs.offset,
        "ranks": 1,
    }


def harmless(runs: Runs, scan: Scan, findings: list[Finding]) -> list[Harmless]:
    """The differences that never reach a result, one for each line.

    Once the runs diverge, only what came before the cause and is not part of it is known to be harmless.
    """
    blamed = {frame[:2] for finding in findings for frame in (*finding.stack[:1], *finding.origin)}
    limit = findings[0].step if findings else None
    entries = [
        _entry(recurring.first.a, _what_differs(recurring.first))
        for recurring in scan.aside.values()
        if _begins_here(recurring.first)
    ]
    if runs.a.scope == runs.b.scope:
        entries += _extra_work(runs, scan)
    kept: dict[object, Harmless] = {}
    for entry in entries:
        place = tuple((frame["file"], frame["line"]) for frame in entry["stack"][:1])
        if limit is None or (entry["step"] < limit and blamed.isdisjoint(place)):
            kept.setdefault(place, entry)
    return list(kept.values())[:_MAX_LISTED]


def _extra_work(runs: Runs, scan: Scan) -> list[Harmless]:
    """An entry for each line at which only one run did some work, to no effect."""
    mattered = _lines_behind_forks(scan)
    effect = "the runs still agree just after it" if scan.roots else "it changes nothing"
    lines_by_side = {(extra.side, extra.first.site.stack[-1:]) for extra in scan.extra.values()}
    entries = []
    for extra in scan.extra.values():
        place = extra.first.site.stack[-1:]
        if place in mattered or _is_outside_shared_steps(runs, extra.side, extra.first):
            continue
        if (OTHER[extra.side], place) in lines_by_side:
            text = f"The runs do other work here, or do it in another order, and {effect}."
        else:
            events = wording.count(extra.events, "operation")
            text = f"Only run {extra.side} does this work ({events}), and {effect}."
        entries.append(_entry(extra.first, text) | {"stack": frames_to_json(place)})
    return entries


def _lines_behind_forks(scan: Scan) -> set[Stack]:
    """The outermost lines of the work that only one run did, and that a difference was followed back to."""
    lines: set[Stack] = set()
    for root in scan.roots:
        if root.fork:
            lines.update(event.site.stack[-1:] for _, event in root.fork.events())
    return lines


def _is_outside_shared_steps(runs: Runs, side: str, event: Event) -> bool:
    """Whether an event comes after the shorter run's end, or belongs to loading the checkpoint of a resumed run."""
    if not runs.same_length and event.step >= min(runs.a.last_step, runs.b.last_step):
        return True
    resumed_side = "B" if runs.offset > 0 else "A"
    return bool(runs.offset) and side == resumed_side and event.step == 0


def _begins_here(pair: Pair) -> bool:
    return not pair.differing(Role.INPUT) and Tag.VIEW not in pair.a.site.tags


def _what_differs(pair: Pair) -> str:
    if Tag.PADDED in pair.a.site.tags:
        return f"{wording.work(pair.a)} leaves rows of its result unfilled, and they never reach the model's results."
    if reads_unfilled_memory(pair):
        return "Memory that nothing has filled is read, as in a warm-up pass. It changed no result in these runs."
    if pair.draws_differ:
        return f"A draw from {pair.of_role(Role.GENERATOR)[0].name} differs, and its result never reaches the model."
    if pair.kind is Kind.SEED:
        return "A generator is seeded differently, and no draw from it reaches the model."
    if outputs := pair.differing(Role.OUTPUT):
        return wording.sentence(f"{wording.tensor(pair, outputs[0])} differs, and never reaches the model")
    if pair.unmatched(Role.OUTPUT) and not pair.differing_arguments():
        return "The runs hold tensors under different names here, and those that share a name agree."
    if pair.kind is Kind.STATE:
        return f"A setting recorded with the {pair.a.site.op} differs, and no tensor does."
    return f"An argument of {wording.work(pair.a)} differs, and the result does not."


def _entry(event: Event, text: str) -> Harmless:
    return {"step": event.step, "op": str(event.site.op), "stack": frames_to_json(event.site.stack), "text": text}


def context(runs: Runs, findings: list[Finding]) -> list[DifferingFact]:
    """Facts that differ between the runs, those that a finding rests on first."""
    a = runs.a.environment | _first_settings(runs.a)
    b = runs.b.environment | _first_settings(runs.b)
    differing = {}
    for name in a | b:
        # A variable that one run lacks is unset there. Any other fact that it lacks was just not recorded.
        is_known_in_both = name.isupper() or (name in a and name in b)
        if is_known_in_both and a.get(name) != b.get(name):
            differing[name] = a.get(name), b.get(name)
    for version in other_versions(runs):
        differing.setdefault(version.distribution, (version.a, version.b))
    blamed = {name for finding in findings for name in finding.settings}
    entries = [DifferingFact(name=name, a=a, b=b, relevant=name in blamed) for name, (a, b) in differing.items()]
    return sorted(entries, key=lambda entry: not entry["relevant"])


def _first_settings(run: Reader) -> dict[str, Any]:
    in_model = [site for site in reversed(run.sites) if site.model is not None and site.kind in (Kind.OP, Kind.LAYER)]
    return {
        name: value
        for site in in_model
        for name, value in site.settings
        if name not in (Fact.MODE, Fact.GRAD_MODE, Fact.BACKEND)
    }


def unobserved(runs: Runs) -> list[str]:
    """Sentences that say what the comparison could not see."""
    sides = ("A", runs.a), ("B", runs.b)
    notes = [*runs.a.noted.blind_spots, *runs.b.noted.blind_spots]
    for side, run in sides:
        if run.noted.unreadable_tensors:
            times = wording.count(run.noted.unreadable_tensors, "time")
            tensor = "a tensor with no readable values, as in a CUDA graph,"
            notes.append(f"In run {side}, {tensor} was skipped {times}.")
        if not run.finished:
            notes.append(f"Run {side} was cut short in step {run.last_step}: {run.reason_for_ending}.")
        if run.has_tag(Tag.EXPORTED) and not (runs.by_name or runs.side(OTHER[side]).has_tag(Tag.EXPORTED)):
            notes.append(f"Only run {side} has calls of ONNX Runtime, so those were not compared.")
    if not runs.same_length:
        lengths = runs.a.last_step, runs.b.last_step + runs.offset
        notes.append(f"The runs end at different steps: {wording.both(*lengths)}.")
    if runs.offset:
        side = "B" if runs.offset > 0 else "A"
        start = f"Run {side} starts from run {OTHER[side]}'s step {abs(runs.offset)}"
        notes.append(f"{start}, so the steps before that were not compared.")
    if runs.a.has_window or runs.b.has_window:
        notes.append("Only the chosen steps were recorded, and the results: what was saved, and the last weights.")
    return list(dict.fromkeys([*notes, *_why_ops_were_not_compared(runs)]))


def _why_ops_were_not_compared(runs: Runs) -> list[str]:
    if runs.by_name:  # their ops would not have been compared in any case
        return []
    if runs.mixed_digests and digested_on_device(runs.a) and digested_on_device(runs.b):
        return [
            "The captures come from releases that digest differently on a device, so tensors were compared by their "
            "values and sketches. Capture both with one release to compare every op."
        ]
    if runs.mixed_digests:
        return [
            "One run was digested on its device and the other on the host, so tensors were compared by their values "
            "and sketches. Capture both with --digest device to compare every op."
        ]
    if runs.level == "ops":
        return []
    return ["Single ops were not compared." if runs.level == "layers" else "Only whole steps were compared."]


def agreement_by_luck(runs: Runs) -> list[str]:
    """A warning for runs that agree though cuDNN chose its algorithms by timing."""
    for run in (runs.a, runs.b):
        if any(Tag.CUDNN in site.tags and dict(site.settings).get(Fact.CUDNN_BENCHMARK) for site in run.sites):
            stack, _ = run.noted.turned_on(Fact.CUDNN_BENCHMARK)
            how = f"{wording.line(stack)} turns cudnn.benchmark on" if stack else "cudnn.benchmark is on"
            return [f"{how}. These runs agree, but cuDNN picks its algorithms by timing, so the next may not."]
    return []
