"""One file as a flat list of statements, with its scopes and an index of the names that each statement uses."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from bisect_repro.source.syntax import Function, called_name, constructor_of, name_sorted_by, text_of


@dataclass(eq=False)
class Namespace:
    """A function's body, or the top level."""

    function: Function | None = None
    outer: "Namespace | None" = None
    of_class: str = ""  # for a method
    variables: set[str] = field(default_factory=set)

    def home_of(self, name: str) -> "Namespace":
        """The scope whose variable this name is."""
        if name in self.variables or self.outer is None:
            return self
        return self.outer.home_of(name)


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    scope: Namespace
    parent: "Statement | None"  # the `if`, loop or `with` around it, in the same scope
    head: list[ast.expr]  # its own expressions, without those of its body
    body: list["Statement"] = field(default_factory=list)

    @property
    def lines(self) -> range:
        last = max((part.end_lineno or 0 for part in self.head), default=0)
        return range(self.node.lineno, max(last, self.node.lineno) + 1)

    def loop(self) -> "Statement | None":
        """The nearest loop around it."""
        if self.parent is None or isinstance(self.parent.node, ast.For | ast.AsyncFor | ast.While):
            return self.parent
        return self.parent.loop()


class Callee(NamedTuple):
    function: Function
    scope: Namespace


class Outline:
    def __init__(self, tree: ast.Module) -> None:
        self.top = Namespace()
        self.statements: list[Statement] = []
        self.users: dict[str, list[Statement]] = defaultdict(list)  # by each name, attribute and key that they use
        self.callees: dict[str, list[Callee]] = defaultdict(list)  # a class stands for its constructor
        self.classes: set[str] = set()
        self.called: set[str] = set()
        self.imported: set[str] = set()
        self.sorted_in_place: set[str] = set()
        self._read(tree.body, self.top, None)

    def line_that_made_argument(self, line: int) -> int | None:
        """The last line before this one that assigns a variable which a call on this one gets as its first argument."""
        for statement in (each for each in self.statements if line in each.lines):
            calls = [part for head in statement.head for part in ast.walk(head) if isinstance(part, ast.Call)]
            loops_over = [statement.node.iter] if isinstance(statement.node, ast.For) else []
            names = {
                getattr(each, "id", None) for each in (*loops_over, *(call.args[0] for call in calls if call.args))
            }
            for earlier in reversed(self.statements[: self.statements.index(statement)]):
                targets = earlier.node.targets if isinstance(earlier.node, ast.Assign) else []
                if any(isinstance(target, ast.Name) and target.id in names for target in targets):
                    return earlier.node.lineno
        return None

    def _read(self, body: list[ast.stmt], scope: Namespace, parent: Statement | None, of_class: str = "") -> None:
        for node in body:
            if isinstance(node, Function):
                self._read_function(node, scope, of_class)
            elif isinstance(node, ast.ClassDef):
                self._read_class(node, scope, parent)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                self.imported.update((alias.asname or alias.name).partition(".")[0] for alias in node.names)
            else:
                self._read_statement(node, scope, parent)

    def _read_function(self, node: Function, outer: Namespace, of_class: str) -> None:
        parameters = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        scope = Namespace(node, outer, of_class, parameters)
        self.callees[node.name].append(Callee(node, scope))
        self._read(node.body, scope, None)
        for each in ast.walk(node):
            if isinstance(each, ast.Global | ast.Nonlocal):
                scope.variables -= set(each.names)

    def _read_class(self, node: ast.ClassDef, scope: Namespace, parent: Statement | None) -> None:
        self.classes.add(node.name)
        self._read(node.body, scope, parent, node.name)
        constructor = constructor_of(node)
        self.callees[node.name] += [each for each in self.callees["__init__"] if each.function is constructor]

    def _read_statement(self, node: ast.stmt, scope: Namespace, parent: Statement | None) -> None:
        children = list(_children(node))
        statement = Statement(node, scope, parent, [child for child in children if isinstance(child, ast.expr)])
        self.statements.append(statement)
        if parent:
            parent.body.append(statement)
        if name := name_sorted_by(node):
            self.sorted_in_place.add(name)
        self._read_names(statement, scope)
        self._read([child for child in children if isinstance(child, ast.stmt)], scope, statement)

    def _read_names(self, statement: Statement, scope: Namespace) -> None:
        """Note the names that a statement uses, calls and assigns, leaving out those in its body."""
        used = set()
        for expression in statement.head:
            for part in ast.walk(expression):
                used.add(getattr(part, "id", None) or getattr(part, "attr", None) or text_of(part))
                self.called.add(called_name(part))
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    scope.variables.add(part.id)
        for name in filter(None, used):
            self.users[name].append(statement)


def _children(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ExceptHandler | ast.withitem | ast.match_case):
            yield from ast.iter_child_nodes(child)
        else:
            yield child
