"""Finds the lines of the user's code that put a set in order. That order follows the string hash seed."""

import ast
from collections.abc import Iterator

from bisect_repro.recording.source.syntax import (
    ORDER_BLIND_CALLS,
    bind,
    called_name,
    constructor_of,
    kept_between_captures,
    name_sorted_by,
)

_ORDERING_CALLS = frozenset(
    {"list", "tuple", "enumerate", "zip", "iter", "map", "filter", "join", "extend", "fromkeys"}
    | {"Counter", "deque", "chain"}
)
_COMMUTING_CALLS = frozenset(
    {"requires_grad_", "eval", "train", "zero_", "zeros_", "discard", "pop", "print", "info", "warning", "makedirs"}
)
_SET_METHODS = frozenset({"union", "intersection", "difference", "symmetric_difference"})


@kept_between_captures
def sets_put_in_order(tree: ast.AST, imported: tuple[ast.AST, ...] = ()) -> list[ast.expr]:
    """A set that is passed to the user's own function or class, here or in `imported`, counts if that orders it."""
    sets = _names_of_sets(tree)
    nodes = (node for each in (*imported, tree) for node in ast.walk(each))
    callees = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    found = _ordered_sets(tree)
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and (callee := callees.get(called_name(call))):
            found.update(_ordered_by_callee(call, callee, sets))
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def _ordered_by_callee(call: ast.Call, callee: ast.FunctionDef | ast.ClassDef, sets: set[str]) -> Iterator[ast.expr]:
    function = callee if isinstance(callee, ast.FunctionDef) else constructor_of(callee)
    for parameter, argument in bind(call, function) if function else ():
        if _is_set(argument, sets) and _ordered_sets(callee, parameter) - _ordered_sets(callee):
            yield argument


def _ordered_sets(tree: ast.AST, *given: str) -> set[ast.expr]:
    sets = _names_of_sets(tree, *given)
    return {node for node in _ordered(tree, sets) if _is_set(node, sets)} - set(_order_cannot_show(tree))


def _order_cannot_show(tree: ast.AST) -> Iterator[ast.expr]:
    """What is iterated only to set flags, to fill a table that is only looked up, or a list that is then sorted."""
    nodes = list(ast.walk(tree))
    tables = _names_only_looked_up(nodes)
    sorted_later = {name_sorted_by(node) for node in nodes if isinstance(node, ast.stmt)}
    for node in nodes:
        if isinstance(node, ast.For) and all(map(_commutes, node.body)):
            yield node.iter
        if not isinstance(node, ast.Assign):
            continue
        targets = list(map(ast.unparse, node.targets))
        if targets[0].rpartition(".")[2] in sorted_later:
            yield from _listed_as_they_come(node.value)
        elif tables.issuperset(targets):
            yield from _tabled_as_they_come(node.value)


def _names_only_looked_up(nodes: list[ast.AST]) -> set[str]:
    """Variables that are used only as in `table[key]`, `table.get(key)` and `key in table`."""
    looked_up = set()
    for node in nodes:
        if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr == "get"):
            looked_up.add(node.value)
        elif isinstance(node, ast.Compare):
            looked_up.add(node.comparators[0])
    tables, used_whole = set(), set()
    for node in nodes:
        if not isinstance(node, ast.Name):
            continue
        if node in looked_up:
            tables.add(node.id)
        elif isinstance(node.ctx, ast.Load):
            used_whole.add(node.id)
    return tables - used_whole


def _tabled_as_they_come(node: ast.expr) -> list[ast.expr]:
    """What a dict comprehension iterates, unless its values call something, which could depend on the order."""
    if not isinstance(node, ast.DictComp):
        return []
    if any(isinstance(part, ast.Call) for part in ast.walk(node.value)):
        return []
    return [loop.iter for loop in node.generators]


def _listed_as_they_come(node: ast.expr) -> list[ast.expr]:
    """What an expression turns into a list, with no use of an element's position."""
    if isinstance(node, ast.ListComp):
        return [loop.iter for loop in node.generators]
    return node.args if isinstance(node, ast.Call) and called_name(node) == "list" else []


def _commutes(node: ast.stmt) -> bool:
    """Whether a statement in a loop has the same effect in whatever order the loop goes."""
    if isinstance(node, ast.If | ast.For):
        return all(map(_commutes, node.body + node.orelse))
    if isinstance(node, ast.Assign):
        return isinstance(node.value, ast.Constant) and all(isinstance(each, ast.Attribute) for each in node.targets)
    if isinstance(node, ast.Expr):
        return called_name(node.value) in _COMMUTING_CALLS
    return isinstance(node, ast.Assert | ast.Raise | ast.Continue | ast.Pass | ast.Delete)


def _names_of_sets(tree: ast.AST, *given: str) -> set[str]:
    """Names bound to a set, and functions that return one."""
    names = set(given)
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.AnnAssign | ast.FunctionDef)]
    for node in sorted(statements, key=lambda statement: statement.lineno):
        if isinstance(node, ast.FunctionDef):
            returned = [child.value for child in ast.walk(node) if isinstance(child, ast.Return) and child.value]
            if any(_is_set(value, names) for value in returned):
                names.add(node.name + "()")
        elif node.value and _is_set(node.value, names):
            names.update(map(ast.unparse, node.targets if isinstance(node, ast.Assign) else [node.target]))
    return names


def _is_set(node: ast.expr, names: set[str]) -> bool:
    if isinstance(node, ast.Set):
        numbers = all(isinstance(item, ast.Constant) and isinstance(item.value, int | float) for item in node.elts)
        return not numbers and (len(node.elts) > 1 or isinstance(node.elts[0], ast.Starred))
    if isinstance(node, ast.Call):
        called = called_name(node)
        return called in ("set", "frozenset") or called in _SET_METHODS or called + "()" in names
    if isinstance(node, ast.BinOp):
        return any(_is_set(side, names) or called_name(side) == "keys" for side in (node.left, node.right))
    if isinstance(node, ast.Name | ast.Attribute):
        return ast.unparse(node) in names
    return isinstance(node, ast.SetComp)


def _ordered(node: ast.AST, sets: set[str]) -> Iterator[ast.expr]:
    """The expressions whose order of iteration shows in a result."""
    if called_name(node) in ORDER_BLIND_CALLS or isinstance(node, ast.SetComp):
        return
    if isinstance(node, ast.For | ast.comprehension):
        yield node.iter
    elif isinstance(node, ast.Starred):
        yield node.value
    elif isinstance(node, ast.Call) and called_name(node) in _ORDERING_CALLS:
        yield from node.args
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr == "pop" and not node.args:
            yield node.func.value
        elif node.func.attr == "update" and not _is_set(node.func.value, sets):  # a dict or a Counter keeps the order
            yield from node.args
    for child in ast.iter_child_nodes(node):
        yield from _ordered(child, sets)
