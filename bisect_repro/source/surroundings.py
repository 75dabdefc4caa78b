"""Where values from a run's surroundings go in a file, judged by names alone: times, and the names of the run."""

import ast
import re
from collections.abc import Callable

from bisect_repro.source.flow import Carries, Flow, Follow
from bisect_repro.source.outline import Namespace, Outline, Statement
from bisect_repro.source.syntax import called_name, text_of

# What these make of a time is a time. Any other call may only keep it somewhere, as a trainer keeps its folder's name.
_CONVERTING = re.compile(
    r"float|int|str|round|abs|sum|min|max|mean|median|std|average|percentile|cumsum|divmod|array|asarray|tensor|item"
    r"|tolist|format|strftime|isoformat|timestamp|timedelta|total_seconds|join|hexdigest"
)
_READING = re.compile(r"read\w*|load\w*")  # what a file holds owes nothing to its name
_SEEDING = re.compile(r"seed|rng|random|generator|prngkey", re.IGNORECASE)


class SurroundingsFlow(Flow):
    """Follows all such values at once, as far as they stay what they are.

    A container that holds one among other things carries it as a field. Once one becomes a seed or decides what
    is computed, the outcome is a result.
    """

    def __init__(self, outline: Outline, is_source: Callable[[ast.AST], bool]) -> None:
        self._is_source = is_source
        self._conditional: set[Statement] = set()
        super().__init__(outline, 0, follow=Follow.ANY_VALUE)

    @property
    def is_exported(self) -> bool:
        """Whether another file can get such a value from this one."""
        return self._kept_on_instance or bool(self.exports())

    @property
    def fields(self) -> list[str]:
        """The keys under which such a value is kept."""
        parts = [part for each in self._outline.statements for head in each.head for part in ast.walk(head)]
        keys = {text_of(part) or getattr(part, "arg", None) for part in parts}
        return sorted(name for name, carries in self._fields.items() if carries is Carries.VALUE and name in keys)

    def carries(self, expression: ast.AST, statement: Statement) -> Carries:
        return self._of(expression, statement.scope)

    def decides(self, statement: Statement) -> bool:
        """Whether a statement stands under a condition on such a value."""
        return statement.parent is not None and (
            statement.parent in self._conditional or self.decides(statement.parent)
        )

    def _find_starts(self, line: int, call: str) -> tuple[list[Statement], set[ast.AST]]:
        starts, sources = [], set()
        for statement in self._outline.statements:
            parts = (part for expression in statement.head for part in ast.walk(expression))
            if found := set(filter(self._is_source, parts)):
                starts.append(statement)
                sources |= found
        return starts, sources

    def _decide(self, statement: Statement) -> None:
        if isinstance(statement.node, ast.If):
            self._conditional.add(statement)

    def _change_operands(self, call: ast.Call, scope: Namespace, decided: bool) -> None:
        if not _takes_a_seed(call):
            super()._change_operands(call, scope, decided)

    def _of_call(self, call: ast.Call, scope: Namespace) -> Carries:
        if _takes_a_seed(call) or _READING.fullmatch(called_name(call)):
            return Carries.NOTHING
        carries = super()._of_call(call, scope)
        if self._is_own_function(call) or called_name(call) in self._outline.callees:
            return carries
        receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        is_converted = _CONVERTING.fullmatch(called_name(call)) is not None
        if is_converted and self._most([*receiver, *call.args, *call.keywords], scope) is Carries.VALUE:
            return carries
        return min(carries, Carries.FIELD)

    def _of_parts(self, node: ast.AST, scope: Namespace) -> Carries:
        carries = super()._of_parts(node, scope)
        if isinstance(node, ast.JoinedStr):
            parts: list[ast.expr] = [part for part in node.values if isinstance(part, ast.FormattedValue)]
        else:
            parts = node.elts if isinstance(node, ast.List | ast.Tuple) else []
        is_mixed = any(self._of(part, scope) is not Carries.VALUE for part in parts)
        return min(carries, Carries.FIELD) if is_mixed else carries

    def _store(self, target: ast.expr, carries: Carries, scope: Namespace) -> None:
        if isinstance(target, ast.Tuple | ast.List):  # which part gets the time is not known
            for part in target.elts:
                self._store(part, carries, scope)
        else:
            super()._store(target, carries, scope)


def _takes_a_seed(call: ast.Call) -> bool:
    names = [called_name(call), *(keyword.arg or "" for keyword in call.keywords)]
    return any(map(_SEEDING.search, names))
