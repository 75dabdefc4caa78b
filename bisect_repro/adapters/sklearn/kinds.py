"""What is fixed about a class: whose it is, what its parameters are called, and whether it predicts."""

import inspect
import sys
from typing import Any, NamedTuple

from bisect_repro.adapters.sklearn import catalog, private
from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.recording.hooking.imports import file_of
from bisect_repro.recording.objects.inert import ByIdentity, is_a

_PREDICTING = ("predict", "fit_predict")
_VARIABLE = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class ClassFacts(NamedTuple):
    name: str
    package: str
    is_users: bool
    predicts: bool
    is_a_model: bool  # as opposed to a way to prepare data
    parameters: tuple[str, ...]


def is_estimator(value: object) -> bool:
    """Splitters and scorers count too."""
    return is_a(value, private.BASES)


def attributes_of(value: object) -> dict[str, Any]:
    """An object's own `__dict__`, or an empty one."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


class Kinds:
    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._known: ByIdentity[ClassFacts] = ByIdentity()

    def of(self, value: object) -> ClassFacts:
        kind = type(value)
        return self._known.get(kind) or self._known.set(kind, self._examine(kind))

    def is_users(self, module: str) -> bool:
        file = file_of(sys.modules.get(module))
        return self._stacks.is_own(file) if file else module == "__main__"

    def parameters_of(self, estimator: object) -> dict[str, Any]:
        """What `get_params(deep=False)` would give, found without running the estimator's code."""
        attributes = attributes_of(estimator)
        parameters = {name: attributes[name] for name in self.of(estimator).parameters if name in attributes}
        for holder in private.MORE_PARAMETERS:
            more = attributes.get(holder)
            if type(more) is dict:
                parameters |= {name: value for name, value in more.items() if type(name) is str}
        return parameters

    def _examine(self, kind: type) -> ClassFacts:
        module = str(kind.__module__)
        is_users = self.is_users(module)
        predicts = any(name in vars(base) for base in kind.__mro__ for name in _PREDICTING)
        predicts &= kind.__name__ != "Pipeline"  # only its last step can
        return ClassFacts(
            name=kind.__name__,
            package=module.partition(".")[0],
            is_users=is_users,
            predicts=predicts,
            is_a_model=predicts or catalog.holds_models(module),
            parameters=_parameter_names(kind) if issubclass(kind, private.BASES) else (),
        )


def _parameter_names(kind: Any) -> tuple[str, ...]:
    """Those of the constructor and, for as long as one passes `**kwargs` on, of the constructors above it."""
    names: set[str] = set()
    for base in kind.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        try:
            _, *parameters = inspect.signature(base.__init__).parameters.values()
        except (TypeError, ValueError):
            break
        names.update(each.name for each in parameters if each.kind not in _VARIABLE)
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return tuple(sorted(names))
