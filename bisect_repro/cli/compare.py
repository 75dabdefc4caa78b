from pathlib import Path
from typing import Annotated

import typer

from bisect_repro.cli.names import NamePairs, parse_names
from bisect_repro.cli.streams import AsJson, BundleFile, IncludeValues, Outputs, ReportFiles, deliver


def compare(
    a: Annotated[Path, typer.Argument(metavar="A.h5", help="The first capture.")],
    b: Annotated[
        Path | None,
        typer.Argument(
            metavar="B.h5", help="The second capture. With none, what A generates is compared with its forward passes."
        ),
    ] = None,
    as_json: AsJson = False,
    tolerant: Annotated[
        bool, typer.Option("--tolerant", help="Accept rounding, with limits suited to each dtype.")
    ] = False,
    rtol: Annotated[
        float | None, typer.Option(help="Relative limit on a tensor's RMS error. Implies --tolerant.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(help="Absolute limit on a tensor's RMS error. Implies --tolerant.")
    ] = None,
    mapped: NamePairs = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Compare just loss, weights, a layer or a recorded tensor. Can be repeated. Implies --tolerant.",
        ),
    ] = None,
    step_offset: Annotated[
        int | None, typer.Option(help="The step of A at which B starts. Found by itself for a resumed run.")
    ] = None,
    report: ReportFiles = None,
    bundle: BundleFile = None,
    include_values: IncludeValues = False,
) -> None:
    """Find the first difference between two captures, and its cause.

    Exits 0 if the runs agree, 1 if they diverge, and 2 on any trouble.
    """
    from bisect_repro import api

    outputs = Outputs(as_json, report, bundle, include_values)
    result = api.compare(
        a,
        b,
        tolerant=tolerant,
        rtol=rtol,
        atol=atol,
        names=parse_names(mapped),
        only=only or (),
        step_offset=step_offset,
        progress=True,
    )
    deliver(result, outputs)
    raise typer.Exit(result.exit_code)
