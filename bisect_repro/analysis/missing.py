"""Results that could not be compared. While there is one, the runs are not known to agree."""

from collections.abc import Iterator

from bisect_repro.analysis.fields import NotCompared
from bisect_repro.comparison.lone_results import lone_results, uneven_saves
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.findings import frames_to_json
from bisect_repro.trace.events import Kind, Look, Missing, Stack
from bisect_repro.trace.notes import OutputPlace
from bisect_repro.trace.output import Timing
from bisect_repro.trace.ranks import has_further_processes
from bisect_repro.trace.reader import Reader

# Each completes "No difference so far, but ...".
_HEADLINES = {
    Missing.THREAD: "a model ran in a thread that was not recorded",
    Missing.WORKER: "a model ran in worker processes that were not recorded",
    Missing.FREED: "the last state of a model was not seen",
    Missing.MODEL: "no model was recorded",
    Missing.PROCESS: "a training process or thread was not compared",
    Missing.POOL: "the workers of a pool could not be paired",
    Missing.STEPS: "the results after the chosen steps are not known",
    Missing.ONE_RUN: "one run has a result that the other lacks",
    Missing.SAVE: "the runs last saved a file at different steps",
    Missing.SIZE: "a result differs by an amount that is not known",
    Missing.ROWS: "some rows or pieces were not compared",
    Missing.LAYOUT: "the ranks could not be lined up",
    Missing.TOKENS: "the runs go on with other tokens",
    Missing.TIE: "the runs chose other tokens at a near-tie",
    Missing.NOISE: "rounding alone drives the runs far apart",
    Missing.PICKS: "a layer picks otherwise at a near-tie",
    Missing.UNCLEAR: "an output differs, and may be a time or a result",
    Missing.UNREAD: "an output could not be read",
}
_NOTED = {
    Missing.THREAD: "A model ran{at} in a thread that was not recorded: one that is older than the capture, that a "
    "framework or a model started, or that came after the first 64 from its line. "
    "Call it from a thread that was, or put a `with bisect_repro.capture(path):` block in that thread.",
    Missing.WORKER: "What a model computed in worker processes was not compared. "
    "Run that work in the main process to compare it.",
    Missing.FREED: "A model{at} was freed, and its last weights could not be read. "
    "Keep it until the script ends, or save it.",
    Missing.MODEL: "scikit-learn only made or prepared data, and what became of that data was not seen. Save the "
    "result with NumPy or joblib, or pass it to run.record() inside `with bisect_repro.capture() as run:`.",
}


def entry(reason: Missing, text: str, stack: Stack = ()) -> NotCompared:
    return {"reason": str(reason), "headline": _HEADLINES[reason], "text": text, "stack": frames_to_json(stack)}


def process_not_compared(number: int, why: str) -> NotCompared:
    text = f"Training process {number} was not compared: {why}. Keep the files of each capture together."
    return entry(Missing.PROCESS, text)


def missing_results(runs: Runs) -> list[NotCompared]:
    """Why two runs that show no difference may still have other results: one entry for each reason."""
    entries = [*_noted(runs.a), *_noted(runs.b)]
    if runs.a.looks_at_output and runs.b.looks_at_output:  # which shows what became of the data
        entries = [each for each in entries if each["reason"] != Missing.MODEL]
    if all(run.status == "complete" and not run.trimmed for run in (runs.a, runs.b)):
        entries += _after_the_window(runs)
        if runs.same_length and runs.both_look_at_results and not runs.by_name:
            entries += _without_counterpart(runs)
    first_of_each: dict[str, NotCompared] = {}
    for each in entries:
        first_of_each.setdefault(each["reason"], each)
    return list(first_of_each.values())


def _noted(run: Reader) -> Iterator[NotCompared]:
    for missed in run.noted.missing_results:
        yield entry(missed.reason, _NOTED.get(missed.reason, "").format(at=_at(missed.stack)), missed.stack)
    if run.noted.other_processes and not (run.trimmed or has_further_processes(run.path)):
        yield process_not_compared(2, f"its capture is not beside {run.path}")


def _after_the_window(runs: Runs) -> Iterator[NotCompared]:
    """An entry for steps after the recorded ones, unless the state in which both runs end vouches for them."""
    if all(run.wants_step(max(run.last_step - 1, 0)) and run.wants_step(run.last_step) for run in (runs.a, runs.b)):
        return
    last = runs.a.last_step
    looks = runs.pairs(last, Kind.STATE) if runs.same_length and last in runs.steps else ()
    if not any(look.a.site.op == Look.FINAL for look in looks):
        yield entry(
            Missing.STEPS,
            "The runs go on after the steps chosen with --steps, and the weights that they end with could not be "
            "compared. Capture both without --steps; --level steps keeps that cheap.",
        )


def _without_counterpart(runs: Runs) -> Iterator[NotCompared]:
    if runs.a.wants_step(0) and runs.b.wants_step(0):  # else a run may not know the shapes of its weights
        for side, look, tensor in lone_results(runs):
            verb = "saves" if look.site.op == Look.SAVED else "ends with"
            text = (
                f"Only run {side} {verb} {tensor}{_at(look.site.stack)}, and the compared training never held those "
                "values. Have both runs make that result, or neither."
            )
            yield entry(Missing.ONE_RUN, text, look.site.stack)
    for a, b in uneven_saves(runs):
        if _is_saved_by_the_clock(runs.a, a.site.stack):
            continue
        text = (
            f"The file saved{_at(a.site.stack)} ends with other tensors, since it was last written at step "
            f"{wording.both(a.step, b.step)}. Find what decides when to save, and make it the same in both runs."
        )
        yield entry(Missing.SAVE, text, a.site.stack)


def _is_saved_by_the_clock(run: Reader, stack: Stack) -> bool:
    output = run.output()
    if output is None:
        return any(place.name and place.is_log and place.stack == stack for place in run.noted.of(OutputPlace))
    return any(origin.timing is Timing.DECIDES and origin.stack == stack for origin in output.origins)


def _at(stack: Stack) -> str:
    return f" at {wording.line(stack)}" if stack else ""
