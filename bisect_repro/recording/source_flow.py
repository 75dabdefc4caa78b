"""Which lines of a file a value can reach, judged by names alone.

Values that pass through plain Python leave no trail of ops. This tells a draw that may feed a batch from one that only
names the run. It errs towards reaching too much.
"""

import ast
import linecache
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_ONLY_SHOW = frozenset({"print", "debug", "info", "warning", "error", "log", "set_description", "set_postfix", "sleep"})
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Reach(NamedTuple):
    lines: list[int]
    leaves_file: bool  # it is returned or stored where code that we have not read can pick it up


class _Statement(NamedTuple):
    lines: range
    reads: frozenset[str]
    writes: frozenset[str]
    escapes: bool


def parse(file: str, tries: int = 3) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return None
    except SystemError:  # Python 3.11's parser trips if another thread parses at the same time
        return parse(file, tries - 1) if tries else None


class Flow:
    def __init__(self, tree: ast.Module) -> None:
        nodes = list(ast.walk(tree))
        self._functions = {node.name: node for node in nodes if isinstance(node, _Function)}
        self._called = {called_name(node) for node in nodes}
        imports = [alias for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) for alias in node.names]
        self._ignored = {(alias.asname or alias.name).split(".")[0] for alias in imports} | {"self"}
        # Recording a value takes it nowhere.
        captures = [n for n in nodes if isinstance(n, ast.withitem) and called_name(n.context_expr) == "capture"]
        self._runs = {"run"} | {getattr(item.optional_vars, "id", "run") for item in captures}
        self._tree = tree
        self._statements = list(self._read(tree.body, None))

    def reach(self, line: int) -> Reach:
        reached = self._reached(line)
        lines = sorted({number for statement in reached for number in statement.lines})
        return Reach(lines or [line], not reached or any(statement.escapes for statement in reached))

    def exports(self, line: int) -> set[str]:
        """The top-level functions and variables through which another file can get what a line makes."""
        top = {node.name for node in self._tree.body if isinstance(node, _Function)}
        top |= self._names(name for node in self._tree.body if isinstance(node, ast.Assign) for name in node.targets)
        return top & {name for statement in self._reached(line) for name in statement.writes}

    def reach_of_imports(self, module: str, names: set[str]) -> list[int]:
        """The lines that these names of another module can reach here."""
        nodes = list(ast.walk(self._tree))
        imported = [(node, alias) for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names]
        own = [alias for node, alias in imported if (node.module or "").split(".")[-1] == module]
        bare = {alias.asname or alias.name for alias in own if alias.name in names}
        bare |= names if any(alias.name == "*" for alias in own) else set()
        uses = [node.lineno for node in nodes if isinstance(node, ast.Name) and node.id in bare]
        uses += [
            node.lineno
            for node in nodes
            if isinstance(node, ast.Attribute)
            and node.attr in names
            and ast.unparse(node.value).split(".")[-1] == module
        ]
        return sorted({line for use in set(uses) for line in self.reach(use).lines})

    def _reached(self, line: int) -> set[_Statement]:
        reached = {statement for statement in self._statements if line in statement.lines}
        while True:
            names = {name for statement in reached for name in statement.writes}
            more = {statement for statement in self._statements if statement.reads & names} - reached
            if not more:
                return reached
            reached |= more

    def _read(self, body: Iterable[ast.stmt], function: str | None) -> Iterator[_Statement]:
        for node in body:
            inner = [child for child in _children(node) if isinstance(child, ast.stmt)]
            nested = list(self._read(inner, node.name if isinstance(node, _Function) else function))
            if not isinstance(node, _Function | ast.ClassDef):
                yield self._statement(node, function, nested)
            yield from nested

    def _statement(self, node: ast.stmt, function: str | None, nested: list[_Statement]) -> _Statement:
        head = [child for child in _children(node) if isinstance(child, ast.expr)]
        last = max((child.end_lineno or node.lineno for child in head), default=node.lineno)
        parts = [part for child in head for part in ast.walk(child)]
        writes = self._names(part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store))
        writes -= self._names(
            name for part in parts if isinstance(part, ast.comprehension) for name in ast.walk(part.target)
        )
        escapes = any(isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store) for part in parts)
        for part in parts:
            if isinstance(part, ast.Subscript) and isinstance(part.ctx, ast.Store):
                writes |= self._names(ast.walk(part.value))
            if callee := self._functions.get(called_name(part)):
                writes |= {argument.arg for argument in ast.walk(callee.args) if isinstance(argument, ast.arg)}
        if isinstance(node, ast.Expr) and called_name(node.value) not in _ONLY_SHOW and not self._records(node.value):
            writes |= self._names(parts) - {called_name(part) for part in parts}  # it may change what it is given
        if function and (
            isinstance(node, ast.Return) or any(isinstance(part, ast.Yield | ast.YieldFrom) for part in parts)
        ):
            writes.add(function)
            escapes |= function not in self._called or function in ("forward", "__call__")
        if isinstance(node, ast.If | ast.While | ast.For):  # it decides whether, and how often, its body runs
            writes |= {name for statement in nested for name in statement.writes}
            escapes |= any(statement.escapes for statement in nested)
            if any(isinstance(child, ast.Break | ast.Continue) for child in ast.walk(node)):
                escapes = True
        return _Statement(
            range(node.lineno, last + 1), frozenset(self._names(parts)), frozenset(writes - self._ignored), escapes
        )

    def _records(self, call: ast.expr) -> bool:
        return isinstance(call, ast.Call) and ast.unparse(call.func).split(".")[-2:][0] in self._runs

    def _names(self, nodes: Iterable[ast.AST]) -> set[str]:
        names = (getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes)
        return {name for name in names if name} - self._ignored


def _children(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ExceptHandler | ast.withitem | ast.match_case):
            yield from ast.iter_child_nodes(child)
        else:
            yield child


def called_name(node: ast.AST) -> str:
    if not isinstance(node, ast.Call):
        return ""
    return getattr(node.func, "attr", "") or getattr(node.func, "id", "")
