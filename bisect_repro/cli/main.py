"""The `bisect-repro` program, and the one place where errors become exit codes."""

import contextlib
import gc
import io
import os
import sys
import traceback
from typing import Annotated

import typer

from bisect_repro.cli.baselines import taking_baselines
from bisect_repro.cli.capture import capture
from bisect_repro.cli.check import check
from bisect_repro.cli.client import client
from bisect_repro.cli.compare import compare
from bisect_repro.cli.importing import import_
from bisect_repro.cli.restore import restore
from bisect_repro.cli.show import show
from bisect_repro.cli.streams import note
from bisect_repro.cli.verify import BaselineThenCommand, verify
from bisect_repro.errors import BisectReproError
from bisect_repro.trace.secrets.scrubber import SecretScrubber
from bisect_repro.version import VERSION

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # a comparison makes millions, and hardly a cycle

TROUBLE = 2
# Everything from the user's command onwards is theirs, flags included.
_RUNS_A_COMMAND = {"allow_interspersed_args": False}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings=_RUNS_A_COMMAND)(capture)
app.command()(compare)
app.command(context_settings=_RUNS_A_COMMAND)(check)
app.command(cls=BaselineThenCommand)(verify)
app.command()(restore)
app.command()(taking_baselines(show))
app.command("import")(import_)
app.command()(client)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"bisect-repro {VERSION}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", is_eager=True, callback=_show_version)
    ] = False,
) -> None:
    """Find where two training runs first differ, why, and what to change."""


def _run() -> None:
    try:
        app(prog_name="bisect-repro")
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            sys.stdout = io.StringIO()  # Python would try again as it ends, and then exit with a code of its own
            raise


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    sys.stdout, sys.stderr = (stream or io.StringIO() for stream in (sys.stdout, sys.stderr))  # None if it was closed
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _run()
    except (BisectReproError, OSError) as error:
        note(str(error))
        sys.exit(TROUBLE)
    except MemoryError:
        note("there is not enough memory for these captures. Record fewer steps with --steps, or a coarser --level.")
        sys.exit(TROUBLE)
    except Exception as error:
        if os.environ.get("BISECT_REPRO_DEBUG"):
            print(SecretScrubber().error_text(traceback.format_exc()), file=sys.stderr)
        described = SecretScrubber().error_text(repr(error))
        note(f"internal error: {described}. Please report it; BISECT_REPRO_DEBUG=1 shows where it happened.")
        sys.exit(TROUBLE)
    except SystemExit as exit:
        # Ctrl-C must not read as a verdict, and 1 means that the runs diverge.
        sys.exit(
            TROUBLE if isinstance(exit.__context__, KeyboardInterrupt | BrokenPipeError | typer.Abort) else exit.code
        )
