"""Finds objects that were made before a capture began, or that nothing leads to.

No other thread may run while every object is held: PyTorch copies or detaches a new tensor that has a second owner,
which would be an op in one run only. So each search is a single call into C, during which Python switches no thread.
"""

import gc
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, starmap
from typing import Any

# Some classes cannot be hashed. `id` would call any audit hook, and its Python would let other threads run.
_identity = object.__hash__


def instances_of(kinds: Iterable[type]) -> list[Any]:
    """The objects whose class is one of these."""
    wanted = set(map(_identity, kinds))
    objects: list[Any] = []
    is_wanted = map(wanted.__contains__, map(_identity, map(type, objects)))
    gather, let_go = _when_reached(objects.extend, _all_objects()), _when_reached(objects.clear)
    return list(chain(gather, compress(objects, is_wanted), let_go))


def with_subclasses(*kinds: type) -> Iterator[type]:
    for kind in kinds:
        yield kind
        yield from with_subclasses(*type.__subclasses__(kind))


def _all_objects() -> Iterator[Any]:
    """They are gathered only when the first is asked for."""
    return chain.from_iterable(starmap(gc.get_objects, [()]))


def _when_reached(action: Callable[..., None], *arguments: object) -> Iterator[Any]:
    """An empty iterator that carries out an action."""
    return filter(None, starmap(action, [arguments]))
