"""Where values from a run's surroundings go in a file, judged by names alone: times, and the names of the run."""

import ast
import re
from collections.abc import Callable

from bisect_repro.recording.source.flow import Carries, Flow, Follow
from bisect_repro.recording.source.outline import Namespace, Outline, Statement
from bisect_repro.recording.source.syntax import called_name, text_of

_MEASURING_CALL = re.compile(
    r"(time|perf_counter|monotonic|process_time|thread_time)(_ns)?|now|utcnow|today|ctime|default_timer|timeit"
    r"|elapsed_time|getrusage|get_traced_memory|\w*memory_(info|allocated|reserved)|virtual_memory|cpu_percent"
)
_MEASURED_FIELD = re.compile(r"\w+_(time_|runtime)|\w*(fit|score)_time")
_NAMING_CALL = re.compile(r"uuid[14]|token_(hex|urlsafe)|mk[ds]?temp|\w*Temporary\w+|gethostname|node|getp?pid|id")
_SEEDING = re.compile(r"seed|rng|random|generator|prngkey", re.IGNORECASE)


def measures(node: ast.AST) -> bool:
    """Whether an expression reads the time, or the memory in use."""
    field = node.attr if isinstance(node, ast.Attribute) else text_of(getattr(node, "slice", None))
    return bool(_MEASURING_CALL.fullmatch(called_name(node)) or _MEASURED_FIELD.fullmatch(field or ""))


def names_the_run(node: ast.AST) -> bool:
    return bool(_NAMING_CALL.fullmatch(called_name(node)))


class SurroundingsFlow(Flow):
    """Follows all such values at once, as far as they stay what they are.

    Once one becomes a seed or decides what is computed, the outcome is a result.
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
        """The attributes and keys under which such a value is kept."""
        return sorted(name for name, carries in self._fields.items() if carries is Carries.VALUE)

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
        return Carries.NOTHING if _takes_a_seed(call) else super()._of_call(call, scope)


def _takes_a_seed(call: ast.Call) -> bool:
    names = [called_name(call), *(keyword.arg or "" for keyword in call.keywords)]
    return any(map(_SEEDING.search, names))
