import sys
from pathlib import Path
from typing import Annotated

import typer

from bisect_repro.cli.streams import AsJson, note
from bisect_repro.errors import UsageError


def show(
    file: Annotated[Path, typer.Argument(metavar="CAPTURE.h5", help="The capture.")],
    step: Annotated[int | None, typer.Option(help="List this step's tensors and ops.")] = None,
    tensor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB", help="Give these tensors' statistics, at --step or at every step. Can be repeated."
        ),
    ] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Write the values of the chosen tensors or step to a file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say what one capture holds, and which risks to reproducibility it already shows."""
    from bisect_repro.analysis.coverage import describe_run
    from bisect_repro.reports import terminal
    from bisect_repro.reports.privacy import Scrubber
    from bisect_repro.reports.report import SCHEMA, to_json
    from bisect_repro.reports.show import export as npz
    from bisect_repro.reports.show import inventory, listing
    from bisect_repro.trace.reader import Reader

    if export:
        npz.check_export_path(export)
        if step is None and not tensor:
            raise UsageError("Choose what to export with --step, --tensor or both. --tensor '*' takes everything.")
    with Reader(file) as run:
        chosen = inventory.choose_tensors(run, step, tensor or ["*"]) if tensor or export else []
        shown: dict[str, object]
        if tensor:
            shown = {"tensors": [inventory.describe_tensor(run, each) for each in chosen]}
        elif step is not None:
            shown = inventory.describe_step(run, step)
        else:
            shown = {"capture": inventory.describe_capture(run)}
        if export:
            note(npz.export(run, chosen, export))
            if not as_json:
                return  # the listing of all that was written would bury that one line
        scrubber = Scrubber([describe_run(run)["command"]], [run.folder])
    fields = {"schema": SCHEMA, **scrubber.json(shown)}
    sys.stdout.write(to_json(fields) if as_json else listing.render(fields, *terminal.style_for(sys.stdout)))
