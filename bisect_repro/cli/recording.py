"""The options of the commands that write a capture."""

from typing import Annotated

import typer

Steps = Annotated[str | None, typer.Option("--steps", metavar="RANGES", help="Only these steps, such as 0,100:110.")]
Layers = Annotated[
    list[str] | None,
    typer.Option("--layers", metavar="GLOB", help="Keep activations only for these layers. Can be repeated."),
]
Budget = Annotated[
    str, typer.Option("--budget", metavar="SIZE", help="Space for tensor values. Beyond it they get sketches.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace an existing capture.")]
