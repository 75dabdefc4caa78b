import contextlib
import itertools
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from bisect_repro.cli.streams import AsJson, BundleFile, Outputs, ReportFiles, deliver, note
from bisect_repro.errors import RunError, UsageError
from bisect_repro.launch.command import resolve
from bisect_repro.launch.ended import describe_status
from bisect_repro.launch.foreground import run_in_foreground
from bisect_repro.options import Options, parse_steps
from bisect_repro.outputs import check_can_record
from bisect_repro.plan import Plan
from bisect_repro.progress import Bars

if TYPE_CHECKING:
    from bisect_repro.baselines.verifier import Verifier

_STDOUT, _STDERR = 1, 2


class BaselineThenCommand(TyperCommand):
    """Our options may follow the baseline. From the command onwards all is the user's, with or without a `--`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.params if isinstance(each, TyperOption) and not each.is_flag]
        take_a_value = {name for option in options for name in option.opts}
        ours = itertools.takewhile(lambda word: word != "--", args)
        plain_words = [
            place
            for place, (before, word) in enumerate(itertools.pairwise(["", *ours]))
            if not word.startswith("-") and before not in take_a_value
        ]
        if len(plain_words) > 1:
            args = [*args[: plain_words[1]], "--", *args[plain_words[1] :]]
        return super().parse_args(ctx, args)


def verify(
    baseline: Annotated[Path, typer.Argument(metavar="BASELINE.h5", help="The stored run, a file to keep in git.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="A command, or a .py file.")
    ] = None,
    update: Annotated[bool, typer.Option("--update", help="Write this run as the baseline, if it repeats.")] = False,
    tolerant: Annotated[
        bool, typer.Option("--tolerant", help="Accept rounding, as on other hardware. With --update: measure it.")
    ] = False,
    rtol: Annotated[
        float | None, typer.Option(help="Relative limit on a tensor's RMS error. Implies --tolerant.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(help="Absolute limit on a tensor's RMS error. Implies --tolerant.")
    ] = None,
    level: Annotated[
        str | None, typer.Option(metavar="ops|layers|steps", help="With --update: a coarser level is smaller.")
    ] = None,
    steps: Annotated[
        str | None, typer.Option(metavar="RANGES", help="With --update: only these steps and the results, as in 0:10.")
    ] = None,
    inside: Annotated[
        bool | None,
        typer.Option("--inside/--no-inside", help="With --update: look inside JAX's and TensorFlow's compiled calls."),
    ] = None,
    as_json: AsJson = False,
    report: ReportFiles = None,
    bundle: BundleFile = None,
) -> None:
    """Run a command once, and compare it with a stored baseline.

    Exits 0 if the run agrees with the baseline, 1 if it diverges, and 2 on any trouble.
    """
    check_can_record()
    from bisect_repro.baselines.verifier import CAPTURE_NAME, Choices, Verifier
    from bisect_repro.comparison.tolerance import chosen_tolerance

    if baseline.suffix == ".py" or (not baseline.suffix and shutil.which(baseline)):  # it is the command's first word
        raise UsageError("Name the baseline first, as in: bisect-repro verify baseline.h5 -- python train.py")
    words = resolve(command or [])
    outputs = Outputs(as_json, report, bundle)
    tolerance = chosen_tolerance(tolerant, rtol, atol)
    if update and outputs != Outputs():
        raise UsageError("--update compares nothing, so it has no report for --json, --report or --bundle.")
    choices = Choices(level, None if steps is None else parse_steps(steps), inside)
    how_to_update = f"run `bisect-repro verify {shlex.quote(str(baseline))} --update -- COMMAND`"
    verifier = Verifier(baseline, choices, update=update, how_to_update=how_to_update)
    with tempfile.TemporaryDirectory(prefix="bisect-repro-") as folder:
        capture = Path(folder, CAPTURE_NAME)
        if update:
            note(_update(verifier, words, capture, baseline, measures=tolerant or verifier.has_rounding))
            return
        with _stdout_to_stderr() if as_json else contextlib.nullcontext():
            failure = _record(words, capture, verifier.options)
        with Bars(True) as bars:
            result = verifier.compare(capture, Path.cwd(), tolerance, bars)
    deliver(result, outputs)
    if failure:
        note(f"the command failed: {failure}.")
    elif result.exit_code:
        note(f"if this change is intended, {how_to_update}, and commit the new baseline.")
    raise typer.Exit(result.exit_code or (2 if failure else 0))


def _update(verifier: "Verifier", words: list[str], capture: Path, baseline: Path, *, measures: bool) -> str:
    """Write the baseline, if the run repeats. Returns a sentence that says what was done."""
    from bisect_repro.experiments.repeating import control_run
    from bisect_repro.reports.report import Report

    with control_run(words, verifier.options, note) as control:
        rounding = control.measure_rounding() if measures and not isinstance(control, str) else {}
        if isinstance(rounding, str):
            note(f"rounding was not measured, since {rounding}. --tolerant will use the fixed limits.")
            rounding = {}
        if failure := _record(words, capture, verifier.options):
            raise RunError(f"the command failed: {failure}. {baseline} was not written.")
        if isinstance(control, str):
            done = verifier.update(capture, Path.cwd())
            return f"{done} It was not shown to repeat, since no second run could be made. {control}."
        outcome = control.compare(capture)
        if outcome.findings or outcome.output_doubts:
            runs = [
                run | {"path": name} for run, name in zip(outcome.runs, ("the first run", "the second"), strict=True)
            ]
            report = Report(replace(outcome, runs=runs))
            raise RunError(f"{baseline} was not written, because two runs of the command do not agree.\n\n{report}")
        return verifier.update(capture, Path.cwd(), control.varying, rounding)


def _record(words: list[str], capture: Path, options: Options) -> str:
    """Run the command. Returns how it failed, or "" if it did not."""
    from bisect_repro.experiments.capture import capture_command

    plan = Plan(output=str(capture), options=options)
    captured = capture_command(plan, partial(run_in_foreground, words))
    if captured.was_interrupted:
        raise RunError("the command was interrupted, so nothing was compared or written.")
    failure = describe_status(captured.status) if captured.status else ""
    if failure and not captured.files:
        raise RunError(f"the command failed before anything was recorded: {failure}.")
    if not captured.files:
        raise RunError(f"nothing was recorded. {captured.problem}")
    return failure


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """So that what the command prints does not spoil the JSON."""
    sys.stdout.flush()
    original = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        yield
    finally:
        os.dup2(original, _STDOUT)
        os.close(original)
