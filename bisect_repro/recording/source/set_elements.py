"""What a set holds. Only strings hash differently in each process, so a set of numbers always has the same order."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from functools import cache
from itertools import islice

import numpy as np

from bisect_repro.recording.source.syntax import Function, bind, called_name, makes_text

_NUMBER_SEQUENCES = frozenset({"range", "arange", "randperm", "permutation", "randint", "argsort", "nonzero"})
_TEXT_SEQUENCES = frozenset({"split", "splitlines", "readlines", "listdir", "glob", "rglob", "iterdir", "findall"})
_SAME_ELEMENTS = frozenset({"set", "frozenset", "list", "tuple", "sorted", "reversed", "unique", "sample", "array"})
_METHODS_WITH_SAME_ELEMENTS = frozenset({"keys", "tolist", "copy", "difference", "intersection", "union"})
_NUMBERS = frozenset({"int", "len", "float", "round", "ord", "index"})
_SAMPLED = 64
_MAX_DEPTH = 8


class Elements(Enum):
    TEXT = auto()
    NUMBERS = auto()
    UNKNOWN = auto()


class ElementTypes:
    """Judges by the values of a module's variables where they exist, and otherwise by its source."""

    def __init__(self, tree: ast.AST, variables: Mapping[str, object]) -> None:
        self._variables = variables
        # Without these, names that are assigned from one another take exponential time.
        self.of = cache(self._judge_collection)
        self._of_variable = cache(self._judge_variable)
        self._assigned: dict[str, list[ast.expr]] = defaultdict(list)
        self._looped_over: dict[str, list[ast.expr]] = defaultdict(list)
        self._parameters = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        functions = {node.name: node for node in ast.walk(tree) if isinstance(node, Function)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    self._assigned[ast.unparse(target)].append(node.value)
            elif isinstance(node, ast.For | ast.comprehension):
                self._looped_over[ast.unparse(node.target)].append(node.iter)
            elif isinstance(node, ast.Call) and called_name(node) in functions:
                for parameter, argument in bind(node, functions[called_name(node)]):
                    self._assigned[parameter].append(argument)

    def _judge_collection(self, node: ast.expr, depth: int = 0) -> Elements:
        """What kind of elements a collection has."""
        if depth > _MAX_DEPTH:
            return Elements.UNKNOWN
        if isinstance(node, ast.Name | ast.Attribute):
            return self._of_variable(ast.unparse(node), depth + 1)
        if isinstance(node, ast.Set | ast.List | ast.Tuple):
            return _common(self._one(item, depth + 1) for item in node.elts)
        if isinstance(node, ast.Dict):
            return _common(self._one(key, depth + 1) for key in node.keys if key)
        if isinstance(node, ast.SetComp | ast.ListComp | ast.GeneratorExp):
            return self._one(node.elt, depth + 1)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):
            return self.of(node.value, depth + 1)
        if isinstance(node, ast.BinOp):
            return self._of_operation(node, depth + 1)
        if isinstance(node, ast.Call):
            return self._of_call(node, depth + 1)
        return Elements.TEXT if makes_text(node) else Elements.UNKNOWN

    def _judge_variable(self, name: str, depth: int) -> Elements:
        if name not in self._parameters and (seen := _of_value(self._variables.get(name))) is not Elements.UNKNOWN:
            return seen
        # Passing a variable on under its own name says nothing new.
        values = [value for value in self._assigned.get(name, []) if ast.unparse(value) != name]
        return _common(self.of(value, depth) for value in values)

    def _of_operation(self, node: ast.BinOp, depth: int) -> Elements:
        left = self.of(node.left, depth)
        if isinstance(node.op, ast.Sub | ast.BitAnd | ast.Mult):  # these add no other element
            return left
        return _common([left, self.of(node.right, depth)])

    def _of_call(self, call: ast.Call, depth: int) -> Elements:
        name = called_name(call)
        if name in _NUMBER_SEQUENCES:
            return Elements.NUMBERS
        if name in _TEXT_SEQUENCES or makes_text(call):
            return Elements.TEXT
        if name in _SAME_ELEMENTS and call.args:
            return self.of(call.args[0], depth)
        if name in _METHODS_WITH_SAME_ELEMENTS and isinstance(call.func, ast.Attribute):
            added = call.args if name == "union" else []
            return _common(self.of(part, depth) for part in (call.func.value, *added))
        return Elements.UNKNOWN

    def _one(self, node: ast.expr, depth: int) -> Elements:
        """What kind of element an expression gives."""
        if makes_text(node):
            return Elements.TEXT
        if isinstance(node, ast.Constant) or called_name(node) in _NUMBERS:
            return Elements.NUMBERS
        if isinstance(node, ast.Starred):
            return self.of(node.value, depth)
        if isinstance(node, ast.Name):
            return _common(self.of(each, depth) for each in self._looped_over.get(node.id, []))
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Tuple):
            return _common(self._one(part, depth) for part in parts)
        return Elements.UNKNOWN


def _common(kinds: Iterable[Elements]) -> Elements:
    """One string is enough to make the order vary."""
    found = set(kinds)
    if Elements.TEXT in found:
        return Elements.TEXT
    return Elements.NUMBERS if found == {Elements.NUMBERS} else Elements.UNKNOWN


def _of_value(value: object) -> Elements:
    """Only built-in containers and arrays are looked into, since any other would run the user's code."""
    if type(value) is np.ndarray:
        kinds = dict.fromkeys("biuf", Elements.NUMBERS) | dict.fromkeys("SU", Elements.TEXT)
        return kinds.get(value.dtype.kind, Elements.UNKNOWN)
    if type(value) not in (set, frozenset, list, tuple, dict, range, str):
        return Elements.UNKNOWN
    return _common(map(_of_item, tuple(islice(value, _SAMPLED))))  # type: ignore[call-overload]


def _of_item(item: object) -> Elements:
    if type(item) is tuple:
        return _common(map(_of_item, item))
    if issubclass(type(item), str | bytes):
        return Elements.TEXT
    return Elements.NUMBERS if issubclass(type(item), int | float | np.number) else Elements.UNKNOWN
