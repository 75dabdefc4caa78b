"""Which lines of a file a value can reach, judged by names alone.

Values that pass through plain Python leave no trail of ops. This tells a draw that may feed a batch from one that only
names the run. It takes no account of the order of statements, so it errs towards reaching too much.
"""

import ast
from collections.abc import Collection, Iterable
from enum import Enum, IntEnum, auto

from bisect_repro.source.outline import Namespace, Outline, Statement
from bisect_repro.source.syntax import ORDER_BLIND_CALLS, bind, called_name, makes_text, text_of
from bisect_repro.trace.notes import Reach

_SHOW = frozenset({"print", "debug", "info", "warning", "error", "set_description", "set_postfix"})
_ONLY_SHOW = _SHOW | {"sleep"}
_LISTING_CALLS = frozenset({"listdir", "scandir", "walk", "glob", "iglob", "rglob", "iterdir"})
# What these methods return is what the caller gets from an instance.
_GIVES_FOR_INSTANCE = frozenset({"forward", "__call__", "__getitem__", "__iter__", "__next__"})


class Carries(IntEnum):
    """How much of the value an expression or a name has in it."""

    NOTHING = 0
    TRACE = 1  # text made from it, or something that was passed to the same call
    FIELD = 2  # a record that has it in one field, and not in the others
    VALUE = 3


class Follow(Enum):
    """What is followed."""

    NUMBER = auto()  # text made from it is a name or a message, which seldom reaches the training
    ANY_VALUE = auto()
    INTO_OUTPUT = auto()  # any value, and into what is printed or logged too
    ORDER = auto()  # of a sequence, so the way ends where that is sorted


class Flow:
    """The way of one line's result through its file."""

    def __init__(self, outline: Outline, line: int, call: str = "", follow: Follow = Follow.NUMBER) -> None:
        """`call` names the function on that line whose result is meant. Without it, the whole line's is."""
        self._outline = outline
        self._follow = follow
        self._sorted = outline.sorted_in_place if follow is Follow.ORDER else set()
        self._variables: dict[tuple[Namespace, str], Carries] = {}
        self._fields: dict[str, Carries] = {}
        self._results: dict[str, Carries] = {}  # of functions, and of the instances of classes
        self._decided: set[Statement] = set()  # the value decides whether, or how often, these run
        self._reached: dict[Statement, Carries] = {}
        self._returned_from: set[Namespace] = set()
        self._kept_on_instance = False
        self._shown: set[int] = set()
        self._starts, self._sources = self._find_starts(line, call)
        self._waiting = list(self._starts)
        while self._waiting:
            self._visit(self._waiting.pop())

    def _find_starts(self, line: int, call: str) -> tuple[list[Statement], set[ast.AST]]:
        """The statements at which the value begins, and the expressions in them that give it."""
        starts = [statement for statement in self._outline.statements if line in statement.lines]
        calls = {call} if call else _LISTING_CALLS if self._follow is Follow.ORDER else frozenset()
        return starts, {node for statement in starts for node in _sources_in(statement, calls)}

    def reach(self, *, is_imported: bool = True) -> Reach:
        """The lines that the value can affect, and whether it can leave the file.

        No other file reads the variables of a script that is run and not imported.
        """
        own_scopes = {statement.scope for statement in self._starts}
        handed_on = [scope for scope in self._returned_from - own_scopes if not self._is_called_here(scope)]
        lines = self._lines_that_get(Carries.FIELD)
        return Reach(
            lines=lines,
            weakly=self._lines_that_get(Carries.TRACE) - lines,
            in_arguments=self._lines_that_pass_it_on() - lines,
            shown=frozenset(self._shown),
            leaves_file=bool(handed_on) or not self._starts,
            exported=self._kept_on_instance or (is_imported and bool(self.exports())),
            returned=not own_scopes.isdisjoint(self._returned_from),
        )

    def exports(self) -> set[str]:
        """The top-level functions and variables through which another file can get the value."""
        top = {name: carries for (scope, name), carries in self._variables.items() if scope is self._outline.top}
        return {name for name, carries in (top | self._results).items() if carries >= Carries.FIELD}

    def _lines_that_get(self, least: Carries) -> frozenset[int]:
        statements = [statement for statement, carries in self._reached.items() if carries >= least]
        return frozenset(line for statement in statements for line in statement.lines)

    def _lines_that_pass_it_on(self) -> frozenset[int]:
        """Where the value goes into an argument of one of this file's functions, which need not give it back."""
        lines: set[int] = set()
        for statement in list(self._reached):
            parts = (part for expression in statement.head for part in ast.walk(expression))
            calls = [part for part in parts if isinstance(part, ast.Call) and self._is_own_function(part)]
            if any(self._most(_arguments_of(call), statement.scope) >= Carries.FIELD for call in calls):
                lines.update(statement.lines)
        return frozenset(lines)

    def _is_called_here(self, scope: Namespace) -> bool:
        assert scope.function is not None
        is_for_instance = scope.function.name in _GIVES_FOR_INSTANCE
        return (scope.of_class if is_for_instance else scope.function.name) in self._outline.called

    def _visit(self, statement: Statement) -> None:
        node, scope = statement.node, statement.scope
        read = [part for part in statement.head if not isinstance(getattr(part, "ctx", None), ast.Store)]
        own = self._most(read, scope)
        carries = Carries.VALUE if statement in self._decided else own
        self._reached[statement] = max(carries, self._reached.get(statement, Carries.NOTHING))
        for target in statement.head:
            if target not in read:
                self._store(target, carries, scope)
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            self._change_operands(node.value, scope, decided=statement in self._decided)
        if isinstance(node, ast.Return) or isinstance(getattr(node, "value", None), ast.Yield | ast.YieldFrom):
            self._give_back(scope, carries)
        if carries is Carries.VALUE or (carries is Carries.FIELD and isinstance(node, ast.For)):
            self._decide(statement)

    def _decide(self, statement: Statement) -> None:
        """The value decides the body of a condition or a loop and, through a jump, the rest of the loop around it."""
        if isinstance(statement.node, ast.Break | ast.Continue):
            loop = statement.loop()
            decided = loop.body if loop else []
        elif isinstance(statement.node, ast.If | ast.While | ast.For) or statement in self._decided:
            decided = statement.body
        else:
            return
        for each in decided:
            if each not in self._decided:
                self._decided.add(each)
                self._waiting.append(each)

    def _give_back(self, scope: Namespace, carries: Carries) -> None:
        if scope.function is None:
            return
        if carries >= Carries.FIELD:
            self._returned_from.add(scope)
        self._raise(self._results, scope.function.name, carries)
        if scope.function.name in _GIVES_FOR_INSTANCE:
            self._raise(self._results, scope.of_class, carries)

    def _raise(self, table: dict[str, Carries], name: str, carries: Carries) -> None:
        if carries > table.get(name, Carries.NOTHING) and name not in self._sorted:
            table[name] = carries
            self._waiting += self._outline.users.get(name, [])

    def _assign(self, name: str, carries: Carries, scope: Namespace) -> None:
        key = scope.home_of(name), name
        if name == "self":  # its fields are followed one by one
            self._kept_on_instance |= carries >= Carries.FIELD
            return
        is_a_module = key[0] is self._outline.top and name in self._outline.imported
        if not is_a_module and name not in self._sorted and carries > self._variables.get(key, Carries.NOTHING):
            self._variables[key] = carries
            self._waiting += self._outline.users.get(name, [])

    def _store(self, target: ast.expr, carries: Carries, scope: Namespace) -> None:
        if isinstance(target, ast.Name):
            self._assign(target.id, carries, scope)
        elif isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                self._store(part, Carries.VALUE if carries is Carries.FIELD else carries, scope)
        elif isinstance(target, ast.Starred):
            self._store(target.value, carries, scope)
        elif isinstance(target, ast.Attribute | ast.Subscript):
            self._store_in_part(target, carries, scope)

    def _store_in_part(self, target: ast.Attribute | ast.Subscript, carries: Carries, scope: Namespace) -> None:
        if name := _field_of(target):
            self._raise(self._fields, name, carries)
            self._store(target.value, min(carries, Carries.FIELD), scope)
        elif isinstance(target, ast.Subscript):  # the value may also choose which part is written
            self._store(target.value, max(carries, self._of(target.slice, scope)), scope)

    def _change_operands(self, call: ast.Call, scope: Namespace, decided: bool) -> None:
        """A call whose result is dropped is made for its effect on its object or its arguments."""
        name = called_name(call)
        if name in _ONLY_SHOW or self._is_own_function(call):
            return
        given = self._most(_arguments_of(call), scope)
        if name == "add_argument":
            for option in filter(None, map(text_of, call.args)):
                self._raise(self._fields, option.lstrip("-").replace("-", "_"), given)
            return
        does_it_itself = decided or call in self._sources
        if isinstance(call.func, ast.Attribute):
            self._store(call.func.value, Carries.VALUE if does_it_itself else given, scope)
        # A shuffle changes its first argument. That another call changes an argument is only a possibility.
        for argument in call.args[:1] if does_it_itself else ():
            self._store(argument, Carries.VALUE, scope)
        for argument in _arguments_of(call) if given is Carries.VALUE else ():
            self._store(argument, Carries.TRACE, scope)

    def _most(self, nodes: Iterable[ast.AST], scope: Namespace) -> Carries:
        return max([self._of(node, scope) for node in nodes], default=Carries.NOTHING)

    def _of(self, node: ast.AST, scope: Namespace) -> Carries:
        carries = self._of_parts(node, scope)
        if node in self._sources:
            carries = Carries.VALUE
        if makes_text(node) and self._follow is Follow.NUMBER:
            return min(carries, Carries.TRACE)
        return carries

    def _of_parts(self, node: ast.AST, scope: Namespace) -> Carries:
        if isinstance(node, ast.Name):
            variable = self._variables.get((scope.home_of(node.id), node.id), Carries.NOTHING)
            return max(variable, self._results.get(node.id, Carries.NOTHING))
        if isinstance(node, ast.Attribute | ast.Subscript) and (name := _field_of(node)):
            return self._of_field(node.value, name, scope)
        if isinstance(node, ast.Call):
            return self._of_call(node, scope)
        if isinstance(node, ast.Dict):
            return self._of_record(
                [(text_of(key), value) for key, value in zip(node.keys, node.values, strict=True)], scope
            )
        if isinstance(node, ast.NamedExpr):
            self._store(node.target, self._of(node.value, scope), scope)
        return self._most(ast.iter_child_nodes(node), scope)

    def _of_field(self, record: ast.expr, name: str, scope: Namespace) -> Carries:
        whole = self._of(record, scope)
        own = max(self._fields.get(name, Carries.NOTHING), self._results.get(name, Carries.NOTHING))
        return own if whole is Carries.FIELD else max(own, whole)

    def _of_record(self, fields: list[tuple[str | None, ast.expr]], scope: Namespace) -> Carries:
        most = Carries.NOTHING
        for name, value in fields:
            carries = self._of(value, scope)
            if name:
                self._raise(self._fields, name, carries)
                carries = min(carries, Carries.FIELD)
            most = max(most, carries)
        return most

    def _of_call(self, call: ast.Call, scope: Namespace) -> Carries:
        name = called_name(call)
        for callee in self._outline.callees.get(name, []):
            for parameter, argument in bind(call, callee.function):
                self._assign(parameter, self._of(argument, scope), callee.scope)
        only_shows = name in _ONLY_SHOW and self._follow is not Follow.INTO_OUTPUT
        if only_shows or (name in ORDER_BLIND_CALLS and self._follow is Follow.ORDER):
            if self._most(_arguments_of(call), scope) and name in _SHOW:
                self._shown.add(call.lineno)
            return Carries.NOTHING
        if self._is_own_function(call):
            return self._of(call.func, scope)
        if name in ("dict", "replace") or name[:1].isupper():  # it builds a record, with a field for each keyword
            keywords = [(keyword.arg, keyword.value) for keyword in call.keywords]
            return max(self._of_record(keywords, scope), self._most([call.func, *call.args], scope))
        if name == "get" and isinstance(call.func, ast.Attribute) and call.args and (key := text_of(call.args[0])):
            return self._of_field(call.func.value, key, scope)
        receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        carries = self._most([call.func, *receiver, *_arguments_of(call)], scope)
        # Code that was not read may do anything with the fields of a record.
        return Carries.VALUE if carries is Carries.FIELD and name != "vars" else carries

    def _is_own_function(self, call: ast.Call) -> bool:
        """Whether the body of what is called is in this file, so that its arguments are followed into it."""
        name = called_name(call)
        return isinstance(call.func, ast.Name) and name in self._outline.callees and name not in self._outline.classes


def _field_of(node: ast.Attribute | ast.Subscript) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else text_of(node.slice)


def _arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _sources_in(statement: Statement, calls: Collection[str]) -> list[ast.AST]:
    """The calls with those names or, if the value comes from deeper down, the statement's whole expressions."""
    parts = [part for expression in statement.head for part in ast.walk(expression)]
    named = [part for part in parts if called_name(part) in calls]
    return named or list(statement.head)
