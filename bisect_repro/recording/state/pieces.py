"""Finds the state that the user's variables lead to, breadth first and within a bound. It runs no method of theirs."""

import argparse
import dis
import inspect
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from itertools import islice
from operator import itemgetter
from types import CodeType, FrameType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from bisect_repro.recording.core.stacks import Owner, Stacks
from bisect_repro.recording.hooking.imports import file_of
from bisect_repro.recording.objects.inert import built_in, elements, is_a
from bisect_repro.recording.statements.tables import package_of
from bisect_repro.recording.statements.values import CODE, PLAIN, attributes_of, is_a_generator
from bisect_repro.recording.statements.variables import can_be_read, variables_of
from bisect_repro.trace.secrets.harmless import is_harmless

_MOST_VISITS = 4000
_MOST_OPENED = 32  # items of one container
_SAMPLE = 4
_DEEPEST_DATA = 4
_A_NAME = re.compile(r"[A-Za-z_][\w./-]{0,39}|\d{1,3}")  # any other key is data
_is_harmless = lru_cache(maxsize=_MOST_VISITS)(is_harmless)  # a token can be a key too
_CONTAINERS: tuple[Any, ...] = (list, tuple, deque, dict, set)


class Piece(NamedTuple):
    """A number, a text, a tensor, a generator or a container of those, in the place where the program keeps it."""

    path: str
    value: Any
    holder: Any  # an object, a dict or a list. None for a function's own variable
    key: Any
    frame: FrameType  # that has the variable with which the path begins
    is_registered: bool = False  # a model keeps it in a table of its own, as it does weights

    @property
    def variable(self) -> str:
        return re.split(r"[.\[]", self.path, maxsplit=1)[0]


class Pieces:
    def __init__(self, stacks: Stacks, is_tensor: Callable[[Any], bool]) -> None:
        self._stacks = stacks
        self._is_tensor = is_tensor

    def in_scope(self, frame: FrameType | None, is_whole: Callable[[Any], bool] = lambda _: False) -> Iterator[Piece]:
        """Each goes by its shortest path. An object for which `is_whole` holds is a piece too, and is not opened."""
        return self._walk(deque(self._variables(frame)), is_whole)

    def within(self, piece: Piece) -> Iterator[Piece]:
        return self._walk(deque([piece]), lambda _: False)

    def _walk(self, waiting: deque[Piece], is_whole: Callable[[Any], bool]) -> Iterator[Piece]:
        entered: dict[int, object] = {}  # each is held, so that no other gets its id
        classes: set[str] = set()
        for _ in range(_MOST_VISITS):
            if not waiting:
                return
            piece = waiting.popleft()
            if id(piece.value) in entered:
                continue
            is_table = is_a(piece.value, dict) and _has_only_names(piece.value)
            if not is_table and self._is_data(piece.value):
                yield piece
                continue
            entered[id(piece.value)] = piece.value
            if is_whole(piece.value):
                yield piece
            elif len(waiting) < _MOST_VISITS:
                waiting.extend(self._parts_of(self._as_the_user_knows_it(piece, classes)))

    def _as_the_user_knows_it(self, piece: Piece, classes: set[str]) -> Piece:
        """Their first object of a class that only a library's private attributes lead to goes by that class."""
        kind = type(piece.value)
        if "._" not in piece.path or kind.__name__ in classes:
            return piece
        file = file_of(sys.modules.get(kind.__module__))
        if not (file and self._stacks.is_own(file)):
            return piece
        classes.add(kind.__name__)
        return piece._replace(path=kind.__name__)

    def _variables(self, frame: FrameType | None) -> Iterator[Piece]:
        """In the order in which they were made, so that an object goes by its first name and not by a loop's."""
        frames = []
        while frame:
            frames.append(frame)
            frame = frame.f_back
        pieces: dict[str, Piece] = {}
        has_been_in_a_library = False
        for frame in filter(lambda each: can_be_read(each.f_code), reversed(frames)):
            owner = self._stacks.owner(frame.f_code.co_filename)
            if owner is Owner.USER:
                pieces |= {name: piece for name, piece in _variables_of(frame).items() if name not in pieces}
            elif owner is Owner.LIBRARY and pieces and not has_been_in_a_library:
                has_been_in_a_library = True  # no variable may hold its object, as in `Trainer(...).train()`
                if (own := variables_of(frame).get("self")) is not None:
                    pieces[""] = Piece(type(own).__name__, own, None, "", frame)
        return iter(sorted(pieces.values(), key=lambda piece: piece.key in ("", "self")))

    def _is_data(self, value: Any, depth: int = 0) -> bool:
        if type(built_in(value)) in PLAIN or self._is_tensor(value) or is_a_generator(type(value)):
            return True
        if not is_a(value, _CONTAINERS) or depth > _DEEPEST_DATA:
            return False
        is_long = (length_of(value) or 0) > _MOST_OPENED
        return is_long or all(self._is_data(item, depth + 1) for item in _first_items(value))

    def _parts_of(self, piece: Piece) -> Iterator[Piece]:
        value = piece.value
        if is_a(value, dict):
            named = sorted((entry for entry in list(dict.items(value)) if is_a_name(entry[0])), key=itemgetter(0))
            yield from (Piece(f"{piece.path}[{key!r}]", item, value, key, piece.frame) for key, item in named)
        elif is_a(value, (list, tuple)):
            for number, item in enumerate(elements(value)):
                yield Piece(f"{piece.path}[{number}]", item, value, number, piece.frame)
        elif self._can_be_opened(value):
            yield from _attributes_as_pieces(piece)

    def _can_be_opened(self, value: Any) -> bool:
        package = package_of(type(value))
        if is_a(value, CODE) or package == "bisect_repro":
            return False
        return package not in sys.stdlib_module_names or type(value) in (argparse.Namespace, SimpleNamespace)


def length_of(value: Any) -> int | None:
    """None for what is no list, tuple, deque, dict or set."""
    return next((kind.__len__(value) for kind in _CONTAINERS if is_a(value, kind)), None)


def _first_items(container: Any) -> list[Any]:
    kind = next(kind for kind in _CONTAINERS if is_a(container, kind))
    return list(islice(dict.values(container) if kind is dict else kind.__iter__(container), _SAMPLE))


def _variables_of(frame: FrameType) -> dict[str, Piece]:
    own = frame.f_code.co_varnames + frame.f_code.co_cellvars + frame.f_code.co_freevars
    return {
        name: Piece(name, value, None if name in own else frame.f_globals, name, frame)
        for name, value in variables_of(frame).items()
        if type(name) is str and name.isidentifier() and not name.startswith("_") and not is_a(value, CODE)
    }


def _attributes_as_pieces(piece: Piece) -> Iterator[Piece]:
    has_tables = any("__getattr__" in vars(kind) for kind in type(piece.value).__mro__)
    for name, item in attributes_of(piece.value):
        if has_tables and name.startswith("_") and is_a(item, dict):  # from which `__getattr__` takes attributes
            for key, entry in list(dict.items(item)):
                if is_a_name(key):
                    yield Piece(f"{piece.path}.{key}", entry, item, key, piece.frame, is_registered=True)
        else:
            yield Piece(f"{piece.path}.{name}", item, piece.value, name, piece.frame)


def is_a_name(key: object) -> bool:
    return type(key) is str and _A_NAME.fullmatch(key) is not None and _is_harmless(key)


def _has_only_names(table: Any) -> bool:
    return 0 < dict.__len__(table) <= _MOST_OPENED and all(map(is_a_name, list(dict.keys(table))))


def methods_of(kind: type) -> Iterator[FunctionType]:
    """All but `__init__`, each without its decorators."""
    for member in (member for base in kind.__mro__ for name, member in vars(base).items() if name != "__init__"):
        if type(member) is FunctionType and type(function := inspect.unwrap(member)) is FunctionType:
            yield function


def lines_that_read(code: CodeType, names: Collection[str]) -> list[int]:
    reads = (each for each in _instructions(code) if each.opname.startswith("LOAD") and each.argval in names)
    return [each.positions.lineno for each in reads if each.positions and each.positions.lineno]


@lru_cache(maxsize=8)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))
