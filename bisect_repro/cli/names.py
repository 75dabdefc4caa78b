"""The option that pairs the names of a model with those of its port."""

from typing import Annotated

import typer

from bisect_repro.errors import UsageError

NamePairs = Annotated[
    list[str] | None,
    typer.Option(
        "--map",
        metavar="A_NAME=B_NAME",
        help="Pair a layer or recorded tensor with its name in a port. Can be repeated. Implies --tolerant.",
    ),
]


def parse_names(mapped: list[str] | None) -> dict[str, str] | None:
    for entry in mapped or ():
        if "=" not in entry:
            raise UsageError(f"Cannot read --map {entry}. Write the name in A, then =, then the name in B.")
    return dict(entry.split("=", 1) for entry in mapped) if mapped else None
