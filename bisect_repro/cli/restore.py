import tempfile
from pathlib import Path
from typing import Annotated

import typer

from bisect_repro.cli.streams import note
from bisect_repro.errors import UsageError


def restore(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="The folder in which `check` ran.")] = Path(),
) -> None:
    """Put back the files that were left changed when `check` was killed outright."""
    from bisect_repro.protection.guard import holding
    from bisect_repro.protection.journal import Journal
    from bisect_repro.protection.originals import STORE_NAME
    from bisect_repro.protection.undo import Undo

    store = folder.resolve() / STORE_NAME
    if not store.is_dir():
        raise UsageError(f"There is nothing to put back: {folder / STORE_NAME} does not exist.")
    # The files may have been worked on since the kill, so none is thrown away.
    spare = Path(tempfile.mkdtemp(prefix="bisect-repro-replaced-", dir=folder))
    undo = Undo(Journal(store), spare_to=spare)
    with holding(store, note):
        undo.run()
    for path in undo.lost:
        note(f"{path} was too large to copy, and cannot be put back.")
    if any(spare.iterdir()):
        note(f"the originals are back. The files that they replaced are in {spare}, which you can delete.")
    else:
        spare.rmdir()
        note("the originals are back.")
