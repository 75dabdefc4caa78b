"""Finds the user's files that run no op, and may still hold the values that the others use, as a config.py does."""

import ast
import warnings
from collections.abc import Iterator
from pathlib import Path

_LARGEST = 50_000  # bytes. A larger file is a library, whose lines would swell the baseline


def files_imported_by(file: Path, root: Path) -> list[Path]:
    """The small files under `root` that a file's own import statements name."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []
    found = []
    for level, module in _modules_named(tree):
        for folder in file.parents[level - 1 : level] if level else (file.parent, root):
            path = folder.joinpath(*module.split(".")).with_suffix(".py")
            if path.is_relative_to(root) and path.is_file() and path.stat().st_size <= _LARGEST:
                found.append(path)
    return found


def _modules_named(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Each name that may be a module, with the number of dots before it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            if node.module:
                yield node.level, node.module
            yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)
