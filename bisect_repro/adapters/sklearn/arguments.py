"""Names the arguments of a call, and tells its data from its parameters."""

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from bisect_repro.adapters.sklearn import catalog, data
from bisect_repro.adapters.sklearn.contents import Contents
from bisect_repro.recording.objects.inert import elements, is_a, length

_MAX_ITEMS_OF_A_PARAMETER = 64
_Parameter = inspect.Parameter


class Arguments(NamedTuple):
    data: dict[str, Any]
    parameters: dict[str, Any]


class Signature:
    """Worked out at the first call, since most hooked functions are never called."""

    def __init__(self, function: Callable[..., Any], *, is_method: bool) -> None:
        self._function = function
        self._skipped = int(is_method)

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        parameters = list(inspect.signature(self._function).parameters.values())
        starts_with_rest = bool(parameters) and parameters[0].kind is _Parameter.VAR_POSITIONAL
        return parameters if starts_with_rest else parameters[self._skipped :]

    @cached_property
    def _positional(self) -> list[str]:
        kinds = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
        return [each.name for each in self._parameters if each.kind in kinds]

    @cached_property
    def _rest(self) -> str:
        return next((each.name for each in self._parameters if each.kind is _Parameter.VAR_POSITIONAL), "args")

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        return {each.name: each.default for each in self._parameters if each.default is not _Parameter.empty}

    def takes_by_keyword(self, name: str, given_by_position: int) -> bool:
        return name in self._defaults and name not in self._positional[:given_by_position]

    def name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument by its name, with the defaults. `args` leave out a method's object."""
        named = dict(zip(self._positional, args, strict=False))
        for place, value in enumerate(args[len(named) :]):
            named[f"{self._rest}.{place}"] = value
        named |= kwargs
        return named | {name: value for name, value in self._defaults.items() if name not in named}


def sort_arguments(named: dict[str, Any], contents: Contents) -> Arguments:
    arguments = Arguments({}, {})
    for name, value in named.items():
        if name.partition(".")[0] in catalog.DATA_ARGUMENTS or _holds_data(value, contents):
            arguments.data[name] = value
        else:
            arguments.parameters[name] = value
    return arguments


def _holds_data(value: Any, contents: Contents, depth: int = 0) -> bool:
    """Whether an argument is data or has data inside, as `eval_set` has, or the `params` that go on to a fit."""
    if data.is_cell(value):
        return False
    if data.is_data(value) or contents.is_unreadable(value) or contents.is_tensor(value):
        return True
    if is_a(value, (list, tuple, dict)) and length(value) > _MAX_ITEMS_OF_A_PARAMETER:
        return True
    return depth < 2 and any(_holds_data(item, contents, depth + 1) for item in _items(value))


def _items(value: Any) -> Iterator[Any]:
    if is_a(value, (list, tuple)):
        yield from elements(value)
    elif is_a(value, dict):
        yield from dict.values(value)
