"""Checks a path that we are about to write, before any work is spent."""

import os
import tempfile
from pathlib import Path

from bisect_repro.errors import UsageError


def check_output(path: Path, replace: bool = True, how_to_replace: str = "") -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file to write.")
    if os.path.lexists(path) and not replace:
        raise UsageError(f"{path} already exists. Choose another name, or {how_to_replace} to replace it.")
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a plain file. Name a file to write.")
    if not path.parent.is_dir():
        raise UsageError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}: no permission to write in {path.parent}.")


def make_work_folder(output: Path) -> Path:
    """Beside the output, so that a finished file is moved and never copied."""
    try:
        return Path(tempfile.mkdtemp(prefix=".bisect-repro-", dir=output.parent))
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.") from error
