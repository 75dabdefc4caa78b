import contextlib
import shlex
import signal
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from bisect_repro.cli.streams import AsJson, BundleFile, IncludeValues, Outputs, ReportFiles, deliver, note
from bisect_repro.errors import UsageError
from bisect_repro.launch.command import resolve
from bisect_repro.outputs import check_can_record, check_output


def check(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="A command, or a .py file.")
    ] = None,
    against: Annotated[str | None, typer.Option(metavar="'COMMAND'", help="Compare with this other command.")] = None,
    runs: Annotated[int, typer.Option(min=2, metavar="N", help="Runs in each comparison. More find rarer faults.")] = 2,
    max_steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop every run after this many steps.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="Time for the whole check.")] = 3600,
    max_reruns: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Runs for the whole check.  [default: 25 times --runs]")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder for the captures and logs.")
    ] = None,
    patch: Annotated[
        Path | None, typer.Option(metavar="FILE.diff", help="Write the fix as a unified diff, once it has been tried.")
    ] = None,
    keep_writes: Annotated[
        bool, typer.Option("--keep-writes", help="Leave the files that the runs write, and leave trackers online.")
    ] = False,
    as_json: AsJson = False,
    report: ReportFiles = None,
    bundle: BundleFile = None,
    include_values: IncludeValues = False,
) -> None:
    """Find every cause of difference between runs of a command, and prove the fix.

    The command runs several times, and the files that it changes are put back.
    Exits 0 if the runs agree, 1 if they diverge, and 2 on any trouble.
    """
    check_can_record()
    from bisect_repro.experiments.bench import Bench
    from bisect_repro.experiments.check import Investigation
    from bisect_repro.experiments.patch import with_patch_written
    from bisect_repro.protection.guard import Guard
    from bisect_repro.reports.report import Report

    words, other = resolve(command or []), None if against is None else resolve(_split(against))
    outputs = Outputs(as_json, report, bundle, include_values)
    if patch:
        check_output(patch, replace=patch.suffix in (".diff", ".patch"), how_to_replace="end it with .diff")
    _treat_as_ctrl_c("SIGTERM", "SIGHUP")
    folder = _make_folder(folder)
    with contextlib.nullcontext() if keep_writes else Guard(folder, note) as guard:
        note(f"the command will run several times. Captures and logs go to {folder}")
        note(guard.announcement() if guard else "each run writes its files and logs to its trackers.")
        bench = Bench(folder, note, timeout, max_reruns or 25 * runs, guard, runs_to_come=runs + 1)
        investigation = Investigation(
            bench, words, against=other, runs=runs, max_steps=max_steps, wants_patch=patch is not None
        )
        outcome = investigation.run()
    if patch and investigation.patch:
        outcome = with_patch_written(outcome, investigation.patch, patch)
    result = Report(outcome)
    deliver(result, outputs)
    raise typer.Exit(result.exit_code)


def _treat_as_ctrl_c(*names: str) -> None:
    """So that these signals too end the running script, and put its files back."""
    for name in names:
        with contextlib.suppress(AttributeError):
            if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
                signal.signal(getattr(signal, name), signal.default_int_handler)


def _split(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"Cannot read the command after --against: {error}.") from error
    return ["env", *words] if words and "=" in words[0] else words


def _make_folder(folder: Path | None) -> Path:
    if folder is None:
        return Path(Path(tempfile.mkdtemp(prefix=time.strftime("bisect-repro-check-%Y%m%d-%H%M-"), dir=".")).name)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists and is not an empty folder. Name another.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
