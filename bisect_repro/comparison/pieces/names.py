"""One name for each layer and weight, though a stage of a pipeline numbers its own from zero."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from bisect_repro.comparison.layer_matching import first_weights
from bisect_repro.trace.events import bare_path
from bisect_repro.trace.reader import Reader


class Names:
    """The rank with the most weights gives the names. Others' weights are known by their first bits."""

    def __init__(self, runs: Sequence[Reader]) -> None:
        weights = {run: first_weights(run) for run in runs}
        fullest = max(weights.values(), key=len)
        uses = Counter(fullest.values())
        by_digest = {digest: name for name, digest in fullest.items() if uses[digest] == 1}
        self._prefixes = {
            run: dict(_prefixes(name, by_digest[digest]) for name, digest in own.items() if digest in by_digest)
            for run, own in weights.items()
            if own.keys() != fullest.keys()
        }
        self.of = lru_cache(maxsize=None)(self._translate)

    def _translate(self, run: Reader, path: str | None) -> str:
        name = bare_path(path) or ""
        parts, prefixes = tuple(name.split(".")), self._prefixes.get(run, {})
        for length in range(len(parts), -1, -1) if name else ():
            if parts[:length] in prefixes:
                return ".".join((*prefixes[parts[:length]], *parts[length:]))
        return name


def _prefixes(own: str, usual: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What is left of two names without the end that they share, but at least the first part of one's own."""
    mine, theirs = own.split("."), usual.split(".")
    while len(mine) > 1 and theirs and mine[-1] == theirs[-1]:
        del mine[-1], theirs[-1]
    return tuple(mine), tuple(theirs)
