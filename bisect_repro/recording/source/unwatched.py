"""Finds the lines that take a value by chance in a way that no hook can see."""

import ast

from bisect_repro.recording.source.syntax import Function, called_name, kept_between_captures

_CLOCKS = frozenset({"time", "time_ns", "now", "utcnow", "today", "getpid"})
_NUMBA_DECORATORS = frozenset({"jit", "njit", "vectorize", "guvectorize"})


@kept_between_captures
def lines_that_hash(tree: ast.AST) -> set[int]:
    """The lines that call the built-in `hash`. Inside a `__hash__`, it only serves sets and dicts."""
    methods = (node for node in ast.walk(tree) if isinstance(node, Function) and node.name == "__hash__")
    for_tables = {part for method in methods for part in ast.walk(method)}
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node not in for_tables)
    return {call.lineno for call in calls if isinstance(call.func, ast.Name) and call.func.id == "hash"}


@kept_between_captures
def lines_that_read_a_clock(tree: ast.AST) -> set[int]:
    """The lines that read the time or the process's id, which scripts take for a seed."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and not node.args)
    return {call.lineno for call in calls if called_name(call) in _CLOCKS}


@kept_between_captures
def unseeded_numba_draws(tree: ast.AST) -> set[int]:
    """The lines that draw inside a function that Numba compiles, unless such a function also seeds."""
    names = _names_from_numba(tree)
    compiled: list[ast.AST] = []
    for node in ast.walk(tree) if names else ():
        if isinstance(node, Function) and any(_is_numba(each, names) for each in node.decorator_list):
            compiled.append(node)
        elif isinstance(node, ast.Call) and _is_numba(node.func, names):
            compiled += node.args
    calls = [part for function in compiled for part in ast.walk(function) if _is_call_into_random(part)]
    if any(called_name(call) == "seed" for call in calls):
        return set()
    return {call.lineno for call in calls if isinstance(call, ast.Call)}


def _names_from_numba(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.asname or alias.name for alias in node.names if alias.name == "numba"}
        elif isinstance(node, ast.ImportFrom) and node.module == "numba":
            names |= {alias.asname or alias.name for alias in node.names if alias.name in _NUMBA_DECORATORS}
    return names


def _is_numba(decorator: ast.expr, names: set[str]) -> bool:
    if isinstance(decorator, ast.Call):
        return _is_numba(decorator.func, names)
    if isinstance(decorator, ast.Attribute):
        return decorator.attr in _NUMBA_DECORATORS and _is_numba(decorator.value, names)
    return isinstance(decorator, ast.Name) and decorator.id in names


def _is_call_into_random(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return False
    return ast.unparse(node.func.value).rpartition(".")[2] == "random"
