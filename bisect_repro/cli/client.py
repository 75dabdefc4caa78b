from typing import Annotated

import typer

from bisect_repro.errors import UsageError
from bisect_repro.launch.clients import CLIENTS


def client(language: Annotated[str | None, typer.Argument(metavar="[julia|java]", show_default=False)] = None) -> None:
    """Print where the Julia package and the Java writer are."""
    if language is None:
        for name, each in CLIENTS.items():
            print(f"{name}: {each.path}\n  {each.how_to_use}")
    elif language.lower() in CLIENTS:
        print(CLIENTS[language.lower()].path)
    else:
        raise UsageError(
            f"There is no client for {language}, only for {' and '.join(CLIENTS)}. "
            "Any language can write the stream that docs/languages.md describes."
        )
