"""Has the model calls from one line leave no state behind, which shows whether that state is at fault."""

import copy
from typing import Any

from bisect_repro.plan import UndoneCall
from bisect_repro.recording.state.attributes import Attributes, Holder
from bisect_repro.trace.events import Stack


class UndoneCalls:
    """The call works on copies, since to write the old values back would be a change of its own."""

    def __init__(self, calls: tuple[UndoneCall, ...], attributes: Attributes) -> None:
        self._calls = calls
        self._before: list[tuple[dict[str, Any], dict[str, Any], str | None]] = []
        attributes.on_begin.append(self._begin)
        attributes.on_end.append(self._end)

    def _begin(self, holders: list[Holder], stack: Stack) -> None:
        lines = [frame[:2] for frame in stack]
        for call in (call for call in self._calls if call.line in lines):
            path, dot, name = (call.attribute or "").rpartition(".")
            for holder in holders:
                thing = holder.reference()
                if thing is not None and (call.attribute is None or holder.path == path + dot):
                    self._swap(vars(thing), name or None)

    def _swap(self, attributes: dict[str, Any], only: str | None) -> None:
        self._before.append((attributes, attributes.copy(), only))
        for name in attributes.keys() & ({only} if only else attributes.keys()):
            attributes[name] = _copy_of(attributes[name])

    def _end(self) -> None:
        while self._before:
            attributes, before, only = self._before.pop()
            for name in [only] if only else attributes.keys() | before.keys():
                if name in before:
                    attributes[name] = before[name]
                else:
                    attributes.pop(name, None)


def _copy_of(value: Any) -> Any:
    """Weights and layers stay as they are."""
    if type(value) is dict:
        return {key: _copy_of(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_copy_of, value))
    is_an_array = hasattr(type(value), "__dlpack__")
    return copy.deepcopy(value) if is_an_array and not getattr(value, "requires_grad", False) else value
