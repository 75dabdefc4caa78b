from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from bisect_repro.cli.recording import Budget, Force, Layers, Steps
from bisect_repro.cli.streams import note
from bisect_repro.errors import RunError
from bisect_repro.launch.command import resolve
from bisect_repro.launch.foreground import exit_like, run_in_foreground
from bisect_repro.options import Grain, Options, parse_size, parse_steps
from bisect_repro.outputs import check_can_record, check_capture_output, other_ranks
from bisect_repro.plan import Plan


def capture(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The HDF5 file to write.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="A command, or a .py file.")
    ] = None,
    level: Annotated[
        str, typer.Option(metavar="ops|layers|steps", help="Every op, module boundaries, or only whole steps.")
    ] = "ops",
    steps: Steps = None,
    layers: Layers = None,
    budget: Budget = "128MB",
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Record kernel names too, through the profiler. Slow.")
    ] = False,
    inside: Annotated[
        bool, typer.Option("--inside", help="Look inside JAX's and TensorFlow's compiled calls too. Slow.")
    ] = False,
    lines: Annotated[
        bool, typer.Option("--lines", help="Record your statements too, to find a line outside the framework.")
    ] = False,
    digest: Annotated[
        str, typer.Option(metavar="auto|host|device", help="Where to digest tensors. By default, where they are.")
    ] = "auto",
    force: Force = False,
) -> None:
    """Run a training command, unchanged, and record it."""
    check_can_record()
    from bisect_repro.experiments.capture import capture_command

    options = Options(
        level=level,
        steps=parse_steps(steps),
        layers=tuple(layers or ()),
        budget=parse_size(budget),
        kernels=kernels,
        inside=inside,
        digest=digest,
        lines=Grain() if lines else None,
    )
    words = resolve(command or [])
    for file in (output, *other_ranks(output).values()):
        check_capture_output(file, force, "add --force")
    plan = Plan(output=str(output.absolute()), options=options, replace=force)
    captured = capture_command(plan, partial(run_in_foreground, words))
    if captured.files:
        from bisect_repro.diagnosis.wording import count, listing

        first, *rest = captured.files
        others = f", and other threads or processes to {listing((file.name for file in rest), 3)}" if rest else ""
        note(
            f"recorded {count(captured.events, 'event')} in {count(captured.steps, 'step')} "
            f"to {output.with_name(first.name)}{others}"
        )
    elif captured.status:
        note("nothing was recorded before the command failed.")
    else:
        raise RunError(f"nothing was recorded. {captured.problem}")
    raise typer.Exit(exit_like(captured.status))
