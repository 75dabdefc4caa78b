"""Finds out which library a statement calls, and what that call could be told."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.recording.hooking.imports import file_of
from bisect_repro.recording.hooking.patches import original_of
from bisect_repro.recording.objects.inert import is_a, stored_attribute
from bisect_repro.recording.statements.outline import Written, path_of
from bisect_repro.recording.statements.tables import package_of
from bisect_repro.source.syntax import called_name
from bisect_repro.trace.events import Frame
from bisect_repro.trace.knobs import CHANCE, KNOBS
from bisect_repro.trace.statements import Callee

_NO_LIBRARIES = ("__", "bisect_repro")  # the main script, and our own hooks
_UNKNOWN = "?"
_IN_A_DOCSTRING = re.compile(rf"[(,]\s*({'|'.join(KNOBS)})\s*[:=]")
_SEEDS = re.compile(r"(?i)(set_?)?(random_?|rng_?|global_?|manual_?)?seed")
_DEEPEST_SEEDER = 3  # as in package.utility.random.seed
_MOST_SEEDERS = 3
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType, classmethod, staticmethod)


class Callees:
    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks

    def of(self, statement: Written, variables: Mapping[str, Any], by_line: Mapping[int, Written]) -> Iterator[Callee]:
        """`by_line` has the statements of its file."""
        for call in statement.calls:
            function, owner = self._resolve(call.func, variables)
            function = original_of(function)
            if function is None or is_a(function, ModuleType):
                continue
            is_native = inspect.ismethoddescriptor(function) and self._own_function_in(function) is None
            is_an_object = not (is_native or is_a(function, (type, *_FUNCTIONS)))
            kind = type(function) if is_an_object else owner or function
            package = self._library_of(kind)
            if not package and is_a(function, type) and any(each.arg in KNOBS for each in call.keywords):
                # The user's class may hand such an argument on to the library's class that it extends.
                package = next(filter(None, map(self._library_of, function.__mro__)), "")
            if package and called_name(call):
                knobs = {} if is_an_object else _knobs_of(function, call, is_method=owner is not None)
                draws_at = tuple(self._draws_in(function, by_line)) if is_an_object else ()
                yield Callee(called_name(call), package, knobs, tuple(_seeders_of(package, kind)), draws_at)

    def _resolve(self, node: ast.expr, variables: Mapping[str, Any]) -> tuple[Any, type | None]:
        """What an expression stands for, and the class if it is a method. The result of a call goes by its class."""
        if isinstance(node, ast.Name):
            return variables.get(node.id), None
        if isinstance(node, ast.Call | ast.Subscript):
            inner, owner = self._resolve(node.func if isinstance(node, ast.Call) else node.value, variables)
            # A chain of methods mostly stays with one class.
            return owner or (inner if isinstance(node, ast.Subscript) or is_a(inner, type) else None), None
        if not isinstance(node, ast.Attribute):
            return None, None
        holder, _ = self._resolve(node.value, variables)
        if holder is None:
            return None, None
        if is_a(holder, ModuleType):
            return vars(holder).get(node.attr), None
        if not is_a(holder, type) and (stored := stored_attribute(holder, node.attr)) is not None:
            return stored, None
        kind = holder if is_a(holder, type) else type(holder)
        owner = next((base for base in kind.__mro__ if node.attr in vars(base)), None)
        if owner is None:  # `__getattr__` makes it
            return (None if holder is kind else holder), None
        return vars(owner)[node.attr], owner

    def _library_of(self, thing: Any) -> str:
        """The installed package that defines a class or a function, or else ""."""
        package = package_of(thing)
        if package.removeprefix("_") in sys.modules:  # native code has its own module beside its package
            package = package.removeprefix("_")
        file = file_of(sys.modules.get(package))
        is_users = file is not None and self._stacks.is_own(file)
        return "" if is_users or package in sys.stdlib_module_names or package.startswith(_NO_LIBRARIES) else package

    def _own_function_in(self, wrapper: Any) -> FunctionType | None:
        """The user's function that a library's object wraps, as a compiler's does."""
        function = stored_attribute(wrapper, "__wrapped__")
        is_own = type(function) is FunctionType and self._stacks.is_own(function.__code__.co_filename)
        return function if is_own else None

    def _draws_in(self, wrapper: Any, by_line: Mapping[int, Written]) -> Iterator[Frame]:
        """A compiler puts generators of its own behind the names of Python's and NumPy's."""
        function = self._own_function_in(wrapper)
        if function is None:
            return
        code = function.__code__
        for line in sorted({line for *_, line in code.co_lines() if line}):
            calls = by_line[line].calls if line in by_line and by_line[line].function == code.co_name else []
            if any("random" in (path_of(call.func) or ())[:-1] for call in calls):
                yield self._stacks.frame(code.co_filename, line, code.co_name)


def _knobs_of(function: Any, call: ast.Call, *, is_method: bool) -> dict[str, str]:
    function = getattr(function, "__func__", function)
    values: dict[str, str] = {}
    parameters = _parameters_of(function)
    if parameters is None:  # native code often has its signature only in its docstring
        values = dict.fromkeys(_IN_A_DOCSTRING.findall(str(function.__doc__)[:1000]), "None")
    else:
        if is_method and parameters and parameters[0].name in ("self", "cls"):
            del parameters[0]
        by_position = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][: len(call.args)]
        values = {each.name: _plain(each.default) for each in parameters if each.name not in by_position}
        if CHANCE.search(called_name(call)) and parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
            values.setdefault("seed", "None")  # it may hand one on
    for keyword in call.keywords:
        if keyword.arg:
            values[keyword.arg] = _UNKNOWN
            with suppress(ValueError, TypeError):
                values[keyword.arg] = _plain(ast.literal_eval(keyword.value))
    return {name: value for name, value in values.items() if name in KNOBS}


def _plain(value: object) -> str:
    return repr(value) if type(value) in (type(None), bool, int) else _UNKNOWN


@cache
def _seeding_functions(package: str) -> list[str]:
    """Those that are nearest to the top of a package, in its public modules."""
    level = {package: sys.modules[package]} if package in sys.modules else {}
    for _ in range(_DEEPEST_SEEDER):
        members = {
            f"{path}.{name}": member
            for path, module in level.items()
            for name, member in vars(module).copy().items()
            if type(name) is str and not name.startswith("_")
        }
        seeders = [path for path in members if _SEEDS.fullmatch(path.rpartition(".")[2])]
        if seeders := [path for path in seeders if _takes_a_seed(members[path])]:
            return seeders[:_MOST_SEEDERS]
        modules = {path: member for path, member in members.items() if is_a(member, ModuleType)}
        level = {path: each for path, each in modules.items() if vars(each).get("__name__", "").startswith(package)}
    return []


def _takes_a_seed(member: Any) -> bool:
    """A function named `seed` may take none, and draw one from the system."""
    return is_a(member, _FUNCTIONS) and _parameters_of(member) != []


def _parameters_of(function: Any) -> list[inspect.Parameter] | None:
    """None for a function that declares no signature."""
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


def _seeders_of(package: str, kind: Any) -> Iterator[str]:
    members = vars(sys.modules[package]) if package in sys.modules else {}
    yield from _seeding_functions(package)
    if is_a(kind, type) and members.get(kind.__name__, object) is kind:
        for name, member in vars(kind).items():
            needs_no_instance = is_a(member, (classmethod, staticmethod))
            if needs_no_instance and _SEEDS.fullmatch(name) and _parameters_of(member.__get__(None, kind)) != []:
                yield f"{package}.{kind.__name__}.{name}"
