"""One source file, with the changes that are planned for it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider

Node = TypeVar("Node", bound=cst.CSTNode)
Change = Callable[[Any], Any]  # from a node, with its inner changes made, to the node or statements in its place
Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement


def name_of(node: cst.CSTNode) -> str:
    """The dotted name of an attribute, or of the function that a call calls. Empty for any other node."""
    return get_full_name_for_node(node) or ""


def last_name(call: cst.Call) -> str:
    return call.func.attr.value if isinstance(call.func, cst.Attribute) else name_of(call.func)


class Draft:
    """Every change names a node of the original, so that changes do not move each other's lines."""

    def __init__(self, source: bytes, reached: Collection[int]) -> None:
        """`reached` are the lines that some run was seen to reach."""
        self._reached = reached
        wrapper = MetadataWrapper(cst.parse_module(source))
        self.module = wrapper.module
        self._positions = wrapper.resolve(PositionProvider)
        self._parents = wrapper.resolve(ParentNodeProvider)
        self._changes: dict[cst.CSTNode, list[Change]] = {}
        self._added: dict[cst.CSTNode, dict[str, None]] = {}  # lines of code, by the statement that they go before

    def clear(self) -> None:
        self._changes.clear()
        self._added.clear()

    @property
    def is_changed(self) -> bool:
        return bool(self._changes or self._added)

    def nodes(self, kind: type[Node], inside: cst.CSTNode | None = None) -> list[Node]:
        """The nodes of one kind, in the order of the source."""
        found = [node for node in self._positions if isinstance(node, kind)]
        found.sort(key=lambda node: (self.first_line(node), self._positions[node].start.column))
        return [node for node in found if inside is None or inside in self.around(node)]

    def first_line(self, node: cst.CSTNode) -> int:
        return self._positions[node].start.line

    def covers(self, node: cst.CSTNode, line: int) -> bool:
        return self.first_line(node) <= line <= self._positions[node].end.line

    def may_be_skipped(self, node: cst.CSTNode) -> bool:
        """Whether a node lies in a branch that no run was seen to take."""
        branches = (each.body for each in self.around(node) if isinstance(each, cst.If | cst.Else))
        branch = next(branches, None)
        return branch is not None and not any(self.covers(branch, line) for line in self._reached)

    def calls_at(self, line: int) -> list[cst.Call]:
        return [call for call in self.nodes(cst.Call) if self.covers(call, line)]

    def parent(self, node: cst.CSTNode) -> Any:
        return self._parents[node]

    def around(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """The node, and all that hold it, from the inside out."""
        yield node
        while node in self._parents:
            node = self._parents[node]
            yield node

    def enclosing(self, node: cst.CSTNode, kind: type[Node]) -> Node | None:
        return next((each for each in self.around(node) if isinstance(each, kind)), None)

    def statement_at(self, line: int) -> Statement | None:
        """The innermost statement that holds a line."""
        statements = [node for node in self.nodes(cst.BaseStatement) if self.covers(node, line)]
        in_blocks = [node for node in statements if isinstance(self.parent(node), cst.Module | cst.IndentedBlock)]
        return in_blocks[-1] if in_blocks and isinstance(in_blocks[-1], Statement) else None

    def change(self, node: Node, change: Callable[[Node], Any]) -> None:
        self._changes.setdefault(node, []).append(change)

    def add_before(self, statement: cst.CSTNode, lines: Sequence[str]) -> None:
        self._added.setdefault(statement, {}).update(dict.fromkeys(lines))

    def add_at_top(self, lines: Sequence[str], before: int) -> None:
        """Add statements after the last import before a line. Code among the imports may prepare for them."""
        body = self.module.body
        earlier = [each for each in body if self._positions[each].end.line < before]
        openings = [number for number, each in enumerate(earlier, 1) if _is_import(each) or _is_docstring(each, number)]
        self.add_before(body[min(max(openings, default=0), len(body) - 1)], lines)

    def name_for(self, module: str, before: int) -> str:
        """The name under which the file knows a module at a line. It is imported if need be."""
        for name, (imported, line) in self._imports.items():
            if imported == module and line < before:
                return name
        taken = module in self._imports and self._imports[module][0] != module
        name = f"{module}_module" if taken else module
        self.add_at_top([f"import {module} as {name}" if taken else f"import {module}"], before)
        return name

    def full_name(self, node: cst.CSTNode) -> str:
        """A dotted name, with the file's own name for a module written out."""
        first, dot, rest = name_of(node).partition(".")
        return self._imports[first][0] + dot + rest if first in self._imports else name_of(node)

    def unused_name(self, wanted: str) -> str:
        used = {name.value for name in self.nodes(cst.Name)}
        while wanted in used:
            wanted += "_"
        return wanted

    @cached_property
    def _imports(self) -> dict[str, tuple[str, int]]:
        """What each name that is imported at the top level stands for, and the line."""
        imports: dict[str, tuple[str, int]] = {}
        for alias in self.nodes(cst.ImportAlias):
            statement = self.parent(alias)
            if self.parent(self.parent(statement)) is not self.module:
                continue
            name, full = alias.evaluated_alias, alias.evaluated_name
            if isinstance(statement, cst.ImportFrom):
                name, full = name or full, f"{name_of(statement.module) if statement.module else ''}.{full}"
            elif name is None:
                name = full = full.partition(".")[0]
            imports.setdefault(name, (full, self.first_line(alias)))
        return imports

    def edited(self) -> bytes:
        return self.module.visit(_Editor(self._changes, self._added, self.module)).bytes


def _is_import(statement: cst.CSTNode) -> bool:
    return isinstance(statement, cst.SimpleStatementLine) and isinstance(statement.body[0], cst.Import | cst.ImportFrom)


def _is_docstring(statement: cst.CSTNode, number: int) -> bool:
    if number > 1 or not isinstance(statement, cst.SimpleStatementLine):
        return False
    first = statement.body[0]
    return isinstance(first, cst.Expr) and isinstance(first.value, cst.BaseString)


class _Editor(cst.CSTTransformer):
    def __init__(
        self, changes: dict[cst.CSTNode, list[Change]], added: dict[cst.CSTNode, dict[str, None]], module: cst.Module
    ) -> None:
        self._changes = changes
        self._added = added
        self._module = module

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        nodes = [updated_node]
        for change in self._changes.get(original_node, ()):
            changed = change(nodes.pop(0)) if nodes else []
            nodes = (changed if isinstance(changed, list) else [changed]) + nodes
        if original_node in self._added:
            nodes = self._new_statements(list(self._added[original_node]), updated_node) + nodes
        if not nodes:
            return cst.RemoveFromParent()
        return nodes[0] if len(nodes) == 1 else cst.FlattenSentinel(nodes)

    def _new_statements(self, lines: list[str], before: Statement) -> list[Statement]:
        """Imports come first, and the other lines are set off from them as the next statement is."""
        imports = [line for line in lines if line.startswith("import ")]
        others = [cst.parse_statement(line) for line in lines if line not in imports]
        if others and before.leading_lines and before.leading_lines[0].comment is None:
            others[0] = others[0].with_changes(leading_lines=[cst.EmptyLine(indent=False)])
        return [*map(cst.parse_statement, imports), *others]
