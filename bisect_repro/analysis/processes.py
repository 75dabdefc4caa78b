"""Compares every training process and thread of two commands, and reports the first that differs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bisect_repro.analysis import missing
from bisect_repro.analysis.fields import NotCompared
from bisect_repro.analysis.outcome import Outcome, with_missing
from bisect_repro.analysis.pairing import Part, pair_parts, read_part
from bisect_repro.analysis.ranks import WORST_FIRST, Files, Request, diagnose_ranks
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.findings import Finding, Verdict
from bisect_repro.errors import NotComparableError
from bisect_repro.trace.events import Missing, Seeding
from bisect_repro.trace.ranks import further_processes

Compare = Callable[[Files, Files], Outcome]


def diagnose_processes(request: Request, first_a: Files, first_b: Files) -> Outcome:
    """Compare the events of two commands, given the captures of each one's first process."""
    compare = partial(diagnose_ranks, request)
    processes_a: list[Files] = [first_a, *further_processes(first_a)]
    processes_b: list[Files] = [first_b, *further_processes(first_b)]
    if len(processes_a) == len(processes_b) == 1:
        return compare(first_a, first_b)
    parts_a = [read_part(number, files) for number, files in enumerate(processes_a, 1)]
    parts_b = [read_part(number, files) for number, files in enumerate(processes_b, 1)]
    return _Parts(parts_a, parts_b, compare).outcome()


class _Parts:
    def __init__(self, parts_a: list[Part], parts_b: list[Part], compare: Compare) -> None:
        self._parts_a = parts_a
        self._parts_b = parts_b
        self._pairs = pair_parts(parts_a, parts_b)
        self._compare = compare
        self._entries: list[NotCompared] = []
        self._refusal: NotComparableError | None = None

    def outcome(self) -> Outcome:
        outcomes = []
        for part in self._pairs:
            outcome = self._outcome_of(part)
            if outcome and outcome.findings:
                return self._placed(*self._earliest(part, outcome))
            if outcome:
                outcomes.append(outcome)
        if not outcomes:
            raise self._refusal or NotComparableError("No process or thread of these runs could be compared.")
        summed = _summed(outcomes, threads=any(part.thread for part in self._parts_a))
        entries = {entry["reason"]: entry for entry in reversed([*self._entries, *self._in_one_run_only()])}
        known = {entry["reason"] for entry in summed.missing}
        return with_missing(summed, [entry for reason, entry in entries.items() if reason not in known])

    def _outcome_of(self, a: Part) -> Outcome | None:
        b = self._pairs[a]
        if not (a.files and b.files):
            self._entries.append(missing.process_not_compared(a.number, "its capture is not beside that of the first"))
            return None
        try:
            outcome = self._compare(a.files, b.files)
        except NotComparableError as error:
            self._refusal = self._refusal or error
            if a.has_a_model or b.has_a_model:  # else it only started the others
                self._entries.append(missing.process_not_compared(a.number, str(error).rstrip(".")))
            return None
        if outcome.findings and (doubt := self._doubt_about(outcome.findings[0], a, b)):
            self._entries.append(doubt)
            return replace(outcome, verdict=Verdict.INCOMPLETE, findings=[])
        if a.is_pool_worker and b.is_pool_worker:  # a result that only one has may be of another task
            pool = _pool_workers_differ(a)
            entries = [pool if each["reason"] == Missing.ONE_RUN else each for each in outcome.missing]
            return replace(outcome, missing=entries)
        return outcome

    def _doubt_about(self, finding: Finding, a: Part, b: Part) -> NotCompared | None:
        """Why scheduling alone may have made this difference, or None if the finding stands."""
        if any(suspect.seeding in (Seeding.NEVER, Seeding.ENTROPY) for suspect in finding.suspects):
            return None  # a missing seed is a fault whichever task it served
        seeds_in_b = [part.seeds for part in self._parts_b]
        if finding.suspects and a.is_pool_worker and a.seeds.difference(*seeds_in_b):
            return None  # no worker of the other run had that seed, so it did not just go to another
        if _is_disturbed_at(a, finding.events[0]) or _is_disturbed_at(b, finding.events[1]):
            return _disturbed(a)
        if not finding.inside_one_op and self._may_have_other_tasks(a, b):
            return _pool_workers_differ(a)
        return None

    def _may_have_other_tasks(self, a: Part, b: Part) -> bool:
        """Whether these are workers of a pool that is free to share out its tasks differently in each run."""
        pool = [part for part in (*self._parts_a, *self._parts_b) if part.origin == a.origin and part.is_pool_worker]
        if a not in pool and b not in pool:
            return False
        return not all(part.trains_one_model for part in pool)

    def _earliest(self, part: Part, outcome: Outcome) -> tuple[Part, Outcome]:
        """Prefer the finding of a thread that was started before its process's first thread differs, as the cause."""
        if part.thread:
            return part, outcome
        for other in self._pairs:
            if other.thread is None or other.process != part.process or other.number < part.number:
                continue
            if other.thread.after_event > outcome.findings[0].events[0]:
                continue
            theirs = self._outcome_of(other)
            if theirs and theirs.findings:
                return other, theirs
        return part, outcome

    def _placed(self, part: Part, outcome: Outcome) -> Outcome:
        first, *others = outcome.findings
        findings = [first.saying(self._whereabouts(part)), *others]
        compared = outcome.compared | {"process": part.number, "process_in_b": self._pairs[part].number}
        return replace(outcome, findings=findings, compared=compared)

    def _whereabouts(self, part: Part) -> str:
        alike = [other for other in self._parts_a if other.origin == part.origin]
        which = f"{alike.index(part) + 1} of {len(alike)}"
        if part.thread:
            line = wording.line(part.thread.stack)
            source = f": {part.thread.stack[0].source}" if part.thread.stack else "."
            if len(alike) == 1:
                return f"This is in the thread that {line} starts{source}"
            return f"This is in thread {which} that {line} starts{source}"
        if len(alike) == 1:
            return "This is in the main thread."
        return f"This is training process {which}, in the order that they started."

    def _in_one_run_only(self) -> list[NotCompared]:
        """An entry for the training processes or threads that have no partner in the other run."""
        paired = {*self._pairs, *self._pairs.values()}
        # One with no model may only have filled a cache, which the other run found filled.
        unpaired = [part for part in (*self._parts_a, *self._parts_b) if part not in paired and part.has_a_model]
        if not unpaired:
            return []
        sort = "threads" if all(part.thread for part in unpaired) else "processes"
        text = (
            f"Run A has {len(self._parts_a)} training {sort} and run B has {len(self._parts_b)}, so some were not "
            "compared. Find why one command started more."
        )
        return [missing.entry(Missing.PROCESS, text)]


def _is_disturbed_at(part: Part, event: int) -> bool:
    return part.disturbed_from is not None and part.disturbed_from <= event


def _summed(outcomes: list[Outcome], *, threads: bool) -> Outcome:
    worst = min(outcomes, key=lambda outcome: WORST_FIRST.index(outcome.verdict))
    compared = worst.compared | {"processes": len(outcomes), "has_threads": threads}
    for name in ("steps", "ops", "layers"):
        compared[name] = sum(outcome.compared[name] for outcome in outcomes)
    return replace(
        worst,
        compared=compared,
        unobserved=list(dict.fromkeys(note for outcome in outcomes for note in outcome.unobserved)),
        warnings=list(dict.fromkeys(warning for outcome in outcomes for warning in outcome.warnings)),
    )


def _name_of(part: Part) -> str:
    if part.thread:
        return f"A thread that {wording.line(part.thread.stack)} starts"
    return f"Training process {part.number}"


def _pool_workers_differ(part: Part) -> NotCompared:
    text = (
        f"{_name_of(part)} differs, but it is a worker of a pool, which may have given it other tasks in each run. "
        "Capture both runs with a pool of one worker."
    )
    return missing.entry(Missing.POOL, text)


def _disturbed(part: Part) -> NotCompared:
    text = (
        f"{_name_of(part)} differs, but parts of its work were not recorded, because another thread ran compiled code "
        "at the time. Capture both runs with one such thread at a time."
    )
    return missing.entry(Missing.THREAD, text)
