"""What an edited copy of the source calls, so that a statement gives in every run what it gave in the first."""

import builtins
import io
import itertools
import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bisect_repro.plan import PIN
from bisect_repro.recording.hooking.signals import pass_on_if_theirs


class PinnedResults:
    """A value that cannot be pickled stays as it is. The runs then still differ, and nothing is taken as proven."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._visits: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def install(self) -> None:
        vars(builtins)[PIN] = self

    def value(self, place: str, value: Any) -> Any:
        """Every run pickles its own value and goes on with a copy, so that the first is like the others."""
        file = self._folder / f"{place}-{os.environ.get('RANK', '')}-{next(self._visits[place])}"
        try:
            own = pickle.dumps(value)
            # Not through `open`, whose hook would take this for a file of the script's.
            with io.BufferedRandom(io.FileIO(file, "a+")) as stored:
                if not stored.tell():
                    stored.write(own)
                stored.seek(0)
                return pickle.load(stored)
        except Exception as error:
            pass_on_if_theirs(error)
            return value

    def each(self, place: str, items: Iterable[Any]) -> Iterator[Any]:
        return (self.value(place, item) for item in items)

    def in_place(self, place: str, changed: Any) -> None:
        """Other variables may refer to the same object, so it gets the first run's contents."""
        first = self.value(place, changed)
        if first is changed:
            return
        try:
            _fill(changed, first)
        except Exception as error:
            pass_on_if_theirs(error)


def _fill(changed: Any, first: Any) -> None:
    numpy = sys.modules.get("numpy")
    if isinstance(changed, list | bytearray) or (numpy and isinstance(changed, numpy.ndarray)):
        changed[:] = first
    elif isinstance(changed, dict | set):
        changed.clear()
        changed.update(first)
    elif hasattr(changed, "__setstate__"):
        changed.__setstate__(first.__getstate__())
    else:
        vars(changed).update(vars(first))
