"""One trial runs the commands in turn and compares each run with the first."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle, islice

from bisect_repro.analysis.commands import diagnose_commands
from bisect_repro.analysis.fields import Experiment
from bisect_repro.analysis.outcome import Outcome
from bisect_repro.analysis.output import Settled
from bisect_repro.comparison.keys import place_key
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import Finding, Verdict
from bisect_repro.diagnosis.remedy import Garbage, Remedy
from bisect_repro.diagnosis.wording import count, listing, op_at
from bisect_repro.experiments import clocks
from bisect_repro.experiments.bench import Bench, BoundReachedError, Extent, Made
from bisect_repro.protection.guard import as_named_here
from bisect_repro.protection.originals import changed_since
from bisect_repro.reports.html.details import gather_details
from bisect_repro.trace.advice import Advice
from bisect_repro.trace.events import Role, Tag
from bisect_repro.trace.reader import Reader

_WIDEST_FULL_DETAIL = 64
_ZOOM_ATTEMPTS = 3
OTHER_GARBAGE = Remedy(Cause.UNINITIALIZED, "other bytes in new memory", Garbage())


@dataclass(frozen=True)
class Trial:
    extent: Extent
    first: Made
    last: Made
    runs: int
    outcome: Outcome

    @property
    def finding(self) -> Finding | None:
        return self.outcome.findings[0] if self.outcome.findings else None

    @property
    def process(self) -> int:
        """The number of the training process that the outcome is about."""
        return int(self.outcome.compared.get("process", 1))

    @property
    def agrees(self) -> bool:
        return self.outcome.verdict in (Verdict.IDENTICAL, Verdict.EQUIVALENT)

    @property
    def steps(self) -> int:
        """How many steps both runs made."""
        return min(self.first.steps, self.last.steps)

    @contextmanager
    def readers(self, rank: int) -> Iterator[tuple[Reader, Reader]]:
        """Open both captures of the training process that the outcome is about."""
        in_last = int(self.outcome.compared.get("process_in_b", 1))
        with self.first.read(rank, self.process) as a, self.last.read(rank, in_last) as b:
            yield a, b

    @property
    def result(self) -> str:
        if self.finding:
            finding = self.finding
            return f"they differ at step {finding.step}, in {op_at(finding.op, finding.stack)} ({finding.cause})"
        if self.outcome.missing:
            return f"no difference so far, but {self.outcome.missing[0]['headline']}"
        if self.outcome.verdict is Verdict.INCOMPLETE:
            return "they agree as far as both go, but end at different steps"
        length = f" of {count(self.steps, 'step')}" if self.steps else ""  # a single fit has no steps
        beyond = " beyond rounding" if self.outcome.tolerance and self.outcome.verdict is Verdict.EQUIVALENT else ""
        return f"no difference{beyond} in {count(self.runs, 'run')}{length}"

    def advice(self) -> Advice:
        with Reader(self.first.capture) as run:
            return run.advice

    def racing_ops(self) -> list[str]:
        with Reader(self.first.capture) as run:
            return [op_at(site.op, site.stack) for site in run.sites if Tag.RACING in site.tags and site.derived]

    def shows_effect_of(self, remedy: Remedy, finding: Finding) -> bool:
        """Whether the recordings show that a remedy was in force where a finding is."""
        if remedy.effect is None:
            return True
        with self.readers(finding.rank) as (a, b):
            return remedy.effect.shows_in(a, b, finding.op, finding.stack)

    def brings_back(self, finding: Finding) -> bool:
        """Whether the runs differ where an earlier finding is, and no later."""
        again = self.finding
        if again is None or again.step > finding.step:
            return False
        return self.extent.level != "ops" or (again.op, again.stack) == (finding.op, finding.stack)

    def clears(self, finding: Finding, earlier: "Trial") -> bool:
        """Whether the very work that differed in an earlier trial ran again in this one, and agreed."""
        if any(_may_be_the_same(finding, other) for other in self.outcome.findings):
            return False
        if finding.output:  # it is compared only once all else agrees
            is_there = any(each.origin.stack == finding.stack for each in self.outcome.output_results)
            spots = {each.spot for each in earlier.outcome.output_results if each.origin.stack == finding.stack}
            is_there |= any(each.spot in spots for each in (*self.outcome.output_doubts, *self.outcome.output_aside))
            was_compared = all(other.output for other in self.outcome.findings)
            return self.first.finished == earlier.first.finished and was_compared and not is_there
        if self.finding and self.finding.output:
            return finding.step <= self.steps
        if self.finding and self.process != earlier.process:
            return self.process > earlier.process
        which = finding.rank, earlier.process
        with earlier.first.read(*which) as before, self.first.read(*which) as a, self.last.read(*which) as b:
            if finding.step not in a.steps:
                return False
            if self.finding is None or self.finding.step > finding.step:
                return True
            place = place_key(before.event(finding.events[0]).site)
            runs = Runs(a, b, self.outcome.compared["step_offset"])
            there = [pair for pair in runs.pairs(finding.step) if place_key(pair.a.site) == place]
            return bool(there) and not any(pair.differing(Role.OUTPUT) for pair in there)


def _may_be_the_same(finding: Finding, other: Finding) -> bool:
    """Whether two findings from different trials may be one fault.

    A race strikes at another step in each run. Another generator at a later step is another fault.
    """
    if (other.op, other.stack) != (finding.op, finding.stack):
        return False
    other_suspects = finding.suspects and other.suspects and not set(finding.suspects) & set(other.suspects)
    return not (other.step > finding.step and other_suspects)


def _check_same_files(first: Made) -> None:
    """Stop if later runs may have read other data than this one, since that they differ then says nothing."""
    if changed := changed_since(first.versions_read):
        raise BoundReachedError(
            f"another program changed {listing(map(as_named_here, changed))}, which the script reads, between two "
            "runs. Check again when it has finished, or have the script read a copy"
        )


class Trials:
    def __init__(
        self,
        bench: Bench,
        commands: Sequence[Sequence[str]],
        runs: int,
        log: list[Experiment],
        *,
        resumes: bool = False,
        tolerance: Tolerance | None = None,
    ) -> None:
        """With `resumes`, the second command starts from the files that the first left."""
        self._resumes = resumes
        self._tolerance = tolerance
        self.bench = bench
        self.commands = commands
        self._runs = runs if len(commands) == 1 else 2
        self._log = log

    def note(self, what: str, result: str, began: float) -> None:
        self._log.append({"what": what, "result": result, "seconds": round(time.monotonic() - began, 1)})
        self.bench.say(f"  {result}")

    def run(
        self,
        extent: Extent,
        remedies: Sequence[Remedy],
        why: str,
        *,
        against: Made | None = None,
        on_leftovers: bool = False,
    ) -> Trial:
        """Run and compare until a run differs. With `against`, one new run is compared with that earlier one."""
        began, commands = time.monotonic(), cycle(self.commands)
        on_leftovers |= self._resumes
        first, first_command = against, next(commands)
        if first is None:
            first, extent = self._first_run(first_command, extent, remedies, why)
        may_end_early = len(self.commands) == 1 and not (first.has_stages or on_leftovers or self._tolerance)
        for number, command in enumerate(islice(commands, 1 if against else self._runs - 1), 2):
            earlier = first if may_end_early else None
            last = self.bench.run(
                command, extent, remedies, why, until_it_departs_from=earlier, on_leftovers=on_leftovers
            )
            trial = Trial(extent, first, last, number, self._compare(first, last, on_leftovers=on_leftovers))
            if last.watch.departed and not trial.finding:  # what differed was not yet whole
                last = self.bench.run(command, extent, remedies, why)
                trial = Trial(extent, first, last, number, self._compare(first, last))
            trial = self._with_times_told_apart(trial, remedies)
            if not trial.agrees:
                _check_same_files(first)
                break
        self.note(why if extent == self.bench.last_noted else f"{why} ({extent})", trial.result, began)
        self.bench.last_noted = extent
        return trial

    def _with_times_told_apart(self, trial: Trial, remedies: Sequence[Remedy]) -> Trial:
        """The trial as it reads once an experiment has been made for each output that may be a time."""
        while clocks.open_doubts(trial.outcome, self.bench.settled):
            _check_same_files(trial.first)
            began, captures = time.monotonic(), (trial.first.capture, trial.last.capture)
            extent = replace(trial.extent, lines=None)
            shown = clocks.settle(self.bench, self.commands, extent, remedies, captures, trial.outcome)
            self.note(clocks.WHY, shown, began)
            trial = replace(trial, outcome=self._compare(trial.first, trial.last))
        return trial

    def _first_run(
        self, command: Sequence[str], extent: Extent, remedies: Sequence[Remedy], why: str
    ) -> tuple[Made, Extent]:
        """Make a trial's first run. Also returns the extent with which another run goes just as far."""
        made = self.bench.run(command, extent, remedies, why)
        extent = replace(extent, seconds=None)
        if made.finished or not made.watch.ran_out_of_time:
            return made, extent
        extent = replace(extent.up_to(max(made.steps, 1)), counts_updates=made.counts_updates)
        # A number of steps ends every stage at that step. The clock ended whichever was running, and all after it.
        if made.has_stages or made.watch.was_ended or len(set(made.lengths)) > 1:
            extent = replace(extent.up_to(self._steps_that_fit(made)), counts_updates=False)
            made = self.bench.run(command, extent, remedies, why)
        return made, extent

    def _steps_that_fit(self, made: Made) -> int:
        """As many as a run made, or fewer if the time left is too short for a whole trial of such runs."""
        start_up = made.watch.start_up or 0.0
        share = (self.bench.seconds_for_a_run - start_up) / (made.seconds - start_up)
        return max(int(made.steps * min(share, 1)), 1)

    def _compare(self, first: Made, last: Made, *, on_leftovers: bool = False) -> Outcome:
        # One command that starts from its own earlier result has not been resumed: it has reused state.
        offset = 0 if len(self.commands) == 1 or self._tolerance else None
        # A log or a database that grows from run to run is no other result.
        settled = Settled(self.bench.settled.times, trusts_the_unclear=True) if on_leftovers else self.bench.settled
        outcome = diagnose_commands(
            first.capture,
            last.capture,
            offset=offset,
            tolerance=self._tolerance,
            gather=gather_details,
            held=self.bench.held,
            settled=settled,
        )
        if last.watch.departed and not last.finished:
            why_shorter = "Run B was stopped early, since it had already departed from run A."
            return replace(outcome, unobserved=[why_shorter, *outcome.unobserved])
        return outcome

    def compared_again(self, trial: Trial) -> Trial:
        """A trial that other `Trials` made, as it reads with the tolerance of these."""
        return replace(trial, outcome=self._compare(trial.first, trial.last))

    def with_other_garbage(self, agreed: Trial, remedies: Sequence[Remedy]) -> Trial | None:
        """A trial in which unfilled memory changes the result, if other bytes in it do. Later runs then vary them.

        Recording changes what the heap holds, which can hide a difference that plain runs show.
        """
        if not (agreed.agrees and self.bench.can_apply(OTHER_GARBAGE)) or self.bench.varies_memory:
            return None
        why = "put other bytes in unfilled memory"
        if not self.run(agreed.extent, [*remedies, OTHER_GARBAGE], why, against=agreed.first).finding:
            return None
        self.bench.varies_memory = True
        trial = self.run(agreed.extent, remedies, f"{why} in each run")
        self.bench.varies_memory = trial.finding is not None
        return trial if trial.finding else None

    def zoom(self, coarse: Trial, remedies: Sequence[Remedy]) -> Trial:
        """Run again with every op recorded around a finding's step.

        A race can strike earlier or later in a rerun, so the window widens until it holds the beginning.
        """
        assert coarse.finding is not None
        step, margin = coarse.finding.step, 2
        for attempt in range(1, _ZOOM_ATTEMPTS + 1):
            start = step - margin if attempt < _ZOOM_ATTEMPTS and step > _WIDEST_FULL_DETAIL else 0
            reach = coarse.extent.up_to(step + margin) if attempt < _ZOOM_ATTEMPTS else coarse.extent
            # Step 0 holds the seeding and the initialisation that later evidence leads back to.
            extent = replace(reach, level="ops", window=((0, 1), (start, None)) if start > 1 else ())
            trial = self.run(extent, remedies, f"zoom in on step {step}")
            trial = self.with_other_garbage(trial, remedies) or trial
            if trial.finding and not (extent.window and trial.finding.step == start):
                return trial
            margin *= 8
        return coarse
