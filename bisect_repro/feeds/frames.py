"""Finds the files that a foreign process's frames name, and the text of their lines."""

import os
from collections import defaultdict
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from bisect_repro.trace.events import Frame

_MOST_FOLDERS = 20_000
_LONGEST_LINE = 300


class SourceFiles:
    def __init__(self, folder: str, sources: str) -> None:
        self._folder = folder
        self._sources = os.path.join(folder, sources)
        self._read = cache(self._find_and_read)

    def frame(self, file: str, line: int, function: str) -> Frame:
        name, lines = self._read(file)
        source = lines[line - 1].decode(errors="replace") if 0 < line <= len(lines) else ""
        return Frame(name, line, function, source.strip()[:_LONGEST_LINE])

    def _find_and_read(self, file: str) -> tuple[str, list[bytes]]:
        path = os.path.normpath(self._find(file))
        try:
            return path.removeprefix(os.path.join(self._folder, "")), Path(path).read_bytes().splitlines()
        except OSError:
            return file, []

    def _find(self, file: str) -> str:
        """A Java frame knows only its package and the name of its file, and no rule ties a package to a folder."""
        path = os.path.join(self._sources, file)
        if os.path.isfile(path):
            return path
        namesakes = self._by_name.get(os.path.basename(file), [])
        fitting = [each for each in namesakes if each.endswith(os.sep + file)] or namesakes
        return fitting[0] if len(fitting) == 1 else path

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for folder, below, names in islice(os.walk(self._sources), _MOST_FOLDERS):
            below[:] = sorted((name for name in below if name[0] != "."), key=lambda name: (name != "src", name))
            for name in names:
                paths[name].append(os.path.join(folder, name))
        return paths
