from pathlib import Path
from typing import Annotated

import typer

from bisect_repro.cli.recording import Budget, Force, Layers, Steps
from bisect_repro.cli.streams import note
from bisect_repro.options import Options, parse_size, parse_steps
from bisect_repro.outputs import check_capture_output


def import_(
    stream: Annotated[
        Path, typer.Argument(metavar="STREAM.jsonl", help="The lines. Their .bin file lies beside them.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The HDF5 file to write.  [default: STREAM.h5]")
    ] = None,
    steps: Steps = None,
    layers: Layers = None,
    budget: Budget = "128MB",
    force: Force = False,
) -> None:
    """Make a capture from a stream that Julia, Java or another language wrote."""
    from bisect_repro.diagnosis.wording import count
    from bisect_repro.stream.importing import import_stream

    options = Options(steps=parse_steps(steps), layers=tuple(layers or ()), budget=parse_size(budget))
    output = output or stream.parent / f"{stream.stem}.h5"
    if stream.exists():
        check_capture_output(output, force, "add --force")
    imported = import_stream(stream, output, options)
    note(f"imported {count(imported.events, 'event')} in {count(imported.steps, 'step')} to {output}")
    if imported.status != "complete":
        note(f"the run was cut short: {imported.reason}.")
