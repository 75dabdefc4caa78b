from pathlib import Path
from typing import Annotated

import typer

from bisect_repro.cli.streams import AsJson, BundleFile, IncludeValues, Outputs, ReportFiles, deliver
from bisect_repro.errors import UsageError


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
    mapped: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="A_NAME=B_NAME",
            help="Pair a layer or recorded tensor with its name in a port. Can be repeated. Implies --tolerant.",
        ),
    ] = None,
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
        names=_names(mapped),
        only=only or (),
        step_offset=step_offset,
        progress=True,
    )
    deliver(result, outputs)
    raise typer.Exit(result.exit_code)


def _names(mapped: list[str] | None) -> dict[str, str] | None:
    for entry in mapped or ():
        if "=" not in entry:
            raise UsageError(f"Cannot read --map {entry}. Write the name in A, then =, then the name in B.")
    return dict(entry.split("=", 1) for entry in mapped) if mapped else None
