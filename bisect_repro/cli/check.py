import contextlib
import os
import shlex
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from bisect_repro.cli.names import NamePairs, parse_names
from bisect_repro.cli.streams import AsJson, BundleFile, IncludeValues, Outputs, ReportFiles, deliver, note
from bisect_repro.errors import UsageError
from bisect_repro.launch.command import resolve
from bisect_repro.options import GRAFT_BUDGET, parse_size
from bisect_repro.outputs import check_can_record, check_output
from bisect_repro.protection.store import FOLDER_PREFIX


def check(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="A command, or a .py file.")
    ] = None,
    against: Annotated[str | None, typer.Option(metavar="'COMMAND'", help="Compare with this other command.")] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="'COMMAND'", help="Resume with this command, and find what that loses.")
    ] = None,
    tolerant: Annotated[
        bool, typer.Option("--tolerant", help="With --against: accept rounding, and find each layer that adds more.")
    ] = False,
    rtol: Annotated[
        float | None, typer.Option(help="A limit of your own, in place of the measured ones. Implies --tolerant.")
    ] = None,
    names: NamePairs = None,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="With --tolerant: disk for each run's tensors.  [default: 4GB]")
    ] = None,
    runs: Annotated[int, typer.Option(min=2, metavar="N", help="Runs in each comparison. More find rarer faults.")] = 2,
    max_steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop every run after this many steps.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="Time for the whole check.")] = 3600,
    max_reruns: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Runs for the whole check.  [default: 40 times --runs]")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder for the captures and logs.")
    ] = None,
    patch: Annotated[
        Path | None, typer.Option(metavar="FILE.diff", help="Write the fix as a unified diff, once it has been tried.")
    ] = None,
    keep_writes: Annotated[
        bool, typer.Option("--keep-writes", help="Let the runs change your files, and leave trackers online.")
    ] = False,
    as_json: AsJson = False,
    report: ReportFiles = None,
    bundle: BundleFile = None,
    include_values: IncludeValues = False,
) -> None:
    """Find every cause of difference between runs of a command, and prove the fix.

    The command runs several times, each time in a private view of your files.
    Exits 0 if the runs agree, 1 if they diverge, and 2 on any trouble.
    """
    check_can_record()
    from bisect_repro.comparison.tolerance import chosen_tolerance
    from bisect_repro.experiments.bench import Bench
    from bisect_repro.experiments.check import Investigation
    from bisect_repro.experiments.patch import with_patch_written
    from bisect_repro.protection.guard import ANNOUNCEMENT, Guard
    from bisect_repro.reports.report import Report

    if resume is not None and (against is not None or max_steps or patch):
        raise UsageError(
            "--resume runs both commands to their ends, and goes with no --against, --max-steps or --patch."
        )
    tolerance = chosen_tolerance(tolerant, rtol, None, parse_names(names))
    if tolerance and (against is None or patch):
        raise UsageError("--tolerant compares two commands. It needs --against, and goes with no --patch.")
    if budget is not None and not tolerance:
        raise UsageError("--budget is for the tensors that --tolerant grafts.")
    disk = GRAFT_BUDGET if budget is None else parse_size(budget)
    second, option = (against, "--against") if resume is None else (resume, "--resume")
    words, other = resolve(command or []), None if second is None else resolve(_split(second, option))
    outputs = Outputs(as_json, report, bundle, include_values)
    if patch:
        check_output(patch, replace=patch.suffix in (".diff", ".patch"), how_to_replace="end it with .diff")
    _treat_as_ctrl_c("SIGTERM", "SIGHUP")
    with contextlib.ExitStack() as held:
        folder = held.enter_context(_folder_for_captures(folder, is_seen_by_runs=keep_writes))
        guard = None if keep_writes else held.enter_context(Guard(folder, note))
        note(f"the command will run several times. Captures and logs go to {folder}")
        note(ANNOUNCEMENT if guard else "each run writes its files and logs to its trackers.")
        bench = Bench(
            folder, note, timeout, max_reruns or 40 * runs, guard, runs_to_come=runs + 1, wants_patch=patch is not None
        )
        investigation = Investigation(
            bench,
            words,
            against=other,
            runs=runs,
            max_steps=max_steps,
            resumes=resume is not None,
            tolerance=tolerance,
            budget=disk,
        )
        outcome = investigation.run()
    if patch and investigation.patch:
        outcome = with_patch_written(outcome, investigation.patch, patch)
    result = Report(outcome)
    deliver(result, outputs)
    raise typer.Exit(result.exit_code)


def _treat_as_ctrl_c(*names: str) -> None:
    """So that these signals too end the running script, and remove what it wrote."""
    for name in names:
        with contextlib.suppress(AttributeError):
            if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
                signal.signal(getattr(signal, name), signal.default_int_handler)


def _split(command: str, option: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"Cannot read the command after {option}: {error}.") from error
    return ["env", *words] if words and "=" in words[0] else words


@contextlib.contextmanager
def _folder_for_captures(named: Path | None, *, is_seen_by_runs: bool) -> Iterator[Path]:
    """A folder that we chose is removed again if nothing went into it."""
    try:
        folder = _make_named(named) if named else _make_new(is_seen_by_runs)
    except OSError as error:
        raise UsageError(
            f"Cannot make {named or 'a folder'} for the captures: {error.strerror}. Name another with --folder."
        ) from error
    try:
        yield folder
    finally:
        if not named:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _make_named(folder: Path) -> Path:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists and is not an empty folder. Name another.")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise UsageError(f"{folder} is read-only. Name another with --folder.")
    return folder


def _make_new(is_seen_by_runs: bool) -> Path:
    """In the working folder, unless that is read-only or a script's search for its data could find our captures."""
    prefix = FOLDER_PREFIX + time.strftime("%Y%m%d-%H%M-")
    if is_seen_by_runs or not os.access(".", os.W_OK):
        return Path(tempfile.mkdtemp(prefix=prefix))
    return Path(Path(tempfile.mkdtemp(prefix=prefix, dir=".")).name)
