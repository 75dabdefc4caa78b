from pathlib import Path
from typing import Annotated

import typer

from bisect_repro.cli.streams import note
from bisect_repro.errors import UsageError
from bisect_repro.protection.store import Store

_STORE_OF_ORIGINALS = ".bisect-repro-originals"


def restore(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="The folder in which `check` ran.")] = Path(),
) -> None:
    """Remove the private copies that `check` left behind when it was killed outright."""
    if (folder / _STORE_OF_ORIGINALS).is_dir():
        raise UsageError(
            f"{folder / _STORE_OF_ORIGINALS} holds files of yours that an earlier release set aside. "
            "Do not delete it: run `bisect-repro restore` with that release, as the changelog describes."
        )
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    for candidate in (folder, *folder.iterdir()):
        if store := Store.abandoned_in(candidate):
            store.remove()
            note(f"removed what the runs had written, from {candidate}.")
    note("there is nothing to put back: `check` does not change your files.")
