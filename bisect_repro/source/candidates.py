"""Finds the lines that may take a value by chance in a way that no hook can see."""

import ast
from collections.abc import Iterator

from bisect_repro.source.syntax import ORDER_BLIND_CALLS, Function, called_name

_CLOCKS = frozenset({"time", "time_ns", "now", "utcnow", "today", "getpid"})
_MAKE_SETS = frozenset({"set", "frozenset", "union", "intersection", "difference", "symmetric_difference"})


def lines_that_hash(tree: ast.AST) -> set[int]:
    """The lines that call the built-in `hash`. Inside a `__hash__`, it only serves sets and dicts."""
    methods = (node for node in ast.walk(tree) if isinstance(node, Function) and node.name == "__hash__")
    for_tables = {part for method in methods for part in ast.walk(method)}
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node not in for_tables)
    return {call.lineno for call in calls if isinstance(call.func, ast.Name) and call.func.id == "hash"}


def lines_that_read_a_clock(tree: ast.AST) -> set[int]:
    """The lines that read the time or the process's id, which scripts take for a seed."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and not node.args)
    return {call.lineno for call in calls if called_name(call) in _CLOCKS}


def lines_that_order_a_set(tree: ast.AST) -> set[int]:
    """The lines that go through a set, or hand one to a function that may."""
    names: set[str] = set()
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    for assignment in sorted(assignments, key=lambda node: node.lineno):
        if _is_a_set(assignment.value, names):
            names.update(map(ast.unparse, assignment.targets))
    return {node.lineno for node in _gone_through(tree) if _is_a_set(node, names)}


def _is_a_set(node: ast.expr, names: set[str]) -> bool:
    """Numbers have the same order in every run, so a set that plainly holds them does not count."""
    if isinstance(node, ast.Set):
        return not all(isinstance(item, ast.Constant) and isinstance(item.value, int) for item in node.elts)
    if isinstance(node, ast.Call):
        return called_name(node) in _MAKE_SETS and "range" not in map(called_name, node.args)
    if isinstance(node, ast.BinOp):
        return any(_is_a_set(side, names) or called_name(side) == "keys" for side in (node.left, node.right))
    return isinstance(node, ast.SetComp) or (isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in names)


def _gone_through(node: ast.AST) -> Iterator[ast.expr]:
    if called_name(node) in ORDER_BLIND_CALLS | _MAKE_SETS | {"print"} or isinstance(node, ast.SetComp):
        return
    if isinstance(node, ast.For | ast.comprehension):
        yield node.iter
    elif isinstance(node, ast.Starred):
        yield node.value
    elif isinstance(node, ast.Call):
        yield from node.args
    for child in ast.iter_child_nodes(node):
        yield from _gone_through(child)
