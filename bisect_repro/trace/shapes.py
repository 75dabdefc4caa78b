"""The shape that each line of metadata must have. It is checked once, so that no reader has to doubt a stranger's."""

from typing import Any

from bisect_repro.trace.events import Missing, Seeding

MAX_NESTING = 32
MAX_DIMENSIONS = 64

# A shape is a type, a set of types to choose from, a tuple of shapes by position, a list of one shape that repeats, a
# test, or a dict of fields. A field that ends in "?" may be left out, and `str` as a key stands for any field.
_NOTHING = type(None)
_SETTING = frozenset({str, int, float, bool, _NOTHING})
_TEXT_OR_NONE = frozenset({str, _NOTHING})
_FRAME = (str, int, str, str)
_STACK = [_FRAME]
_PAIRS = [(str, _SETTING)]
_ENDING = {"reason?": str, "step?": int, "clock?": int, "other processes?": [str]}
_RECIPE = {"name?": str, "module": str, "paste": str, "narrowing?": str, "sets?": (str, _SETTING)}


def _tags(value: Any) -> bool:
    return value is None or fits(value, [str])


def _frame_or_none(value: Any) -> bool:
    return value is None or fits(value, _FRAME)


def _seeding(value: Any) -> bool:
    return value in list(Seeding)


def _own_seed(value: Any) -> bool:
    return value in ("given", "missing", "unused")


def _noted_reason(value: Any) -> bool:
    return value in (Missing.THREAD, Missing.WORKER, Missing.FREED, Missing.MODEL)


_SEED = {"how": _seeding, "stack": _STACK, "library?": _frame_or_none}

SHAPES: dict[str, Any] = {
    "stack": _STACK,
    "settings": _PAIRS,
    "run": {
        "command?": [str],
        "folder?": str,
        "level?": str,
        "steps?": [(int, frozenset({int, _NOTHING}))],
        "rank?": int,
        "ranks?": int,
        "masked?": _TEXT_OR_NONE,
    },
    "environment": {str: _SETTING},
    "distributions": {str: (str, str)},
    "advice": {
        "fixes?": {str: [str]},
        "implementation options?": [str],
        "influences?": [
            {
                "fact": str,
                "cause": str,
                "tags": _tags,
                "device": str,
                "fix": str,
                "module?": str,
                "imports?": str,
                "chosen by?": str,
            }
        ],
        "module?": str,
        "statistics?": [str],
        "seeds?": {str: _RECIPE},
        "remedies?": {str: [_RECIPE]},
        "remedies for?": {str: [_RECIPE]},
    },
    "worker draw": {
        "worker": str,
        "generator": str,
        "method": str,
        "state": int,
        "stack": _STACK,
        "seed": _SEED,
    },
    "samples": {
        "batch": [int],
        "indices": [int],
        "samples": [(int, int)],
        "collator": (str, _STACK),
        "stages": [{"sample": int, "name": str, "stack": _STACK, "digest": int}],
    },
    "first state": {"name": str, "state": int},
    "set order": _FRAME,
    "set of text": _FRAME,
    "string hash": _FRAME,
    "numba draw": _FRAME,
    "thread draw": {"generator": str, "stream": int, "thread": int, "stack": _STACK, "shared": bool, "seed": _SEED},
    "thread": {"started at": _STACK, "after event": int},
    "disturbed": {"event": int},
    "listing": {"stack": _STACK, "count": int, "order": str, "members": str},
    "finishing order": {"call": str, "stack": _STACK},
    "reach": {
        "file": str,
        "line": int,
        "lines": [int],
        "weakly": [int],
        "in_arguments?": [int],
        "leaves_file": bool,
        "exported": bool,
        "returned": bool,
    },
    "reach across": {"file": str, "line": int, "into": str, "lines": [int]},
    "mode switch": {"event": int, "step": int, "mode": str, "model": _TEXT_OR_NONE, "stack": _STACK},
    "restoring": {"act": str, "step": int, "stack": _STACK, "rates": [float]},
    "times": {"started?": float, "ended?": float},
    "file read": {"path": str, "stack": _STACK, "written": float, "by library": bool},
    "entropy": {"call": str, "stack": _STACK, "often": bool},
    "counts": {"step": int, "counts": [(str, int, str, int, int)]},
    "clock": _FRAME,
    "leftover file": {"path": str, "stack": _STACK},
    "estimators": {"number": int, "estimators": [(str, str, _STACK, _own_seed, bool)]},
    "inner op": {"op": str, "stack": _STACK},
    "blind spot": str,
    "missing result": {"reason": _noted_reason, "stack": _STACK},
    "save": {"event": int, "file": int},
    "unseen": {"tensors": int},
    "end": _ENDING | {"status?": str},
    "exit": _ENDING,
}


def fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, type):
        return type(value) is shape or shape is object
    if callable(shape):
        return bool(shape(value))
    if isinstance(shape, frozenset):
        return type(value) in shape
    if isinstance(shape, dict):
        return type(value) is dict and _fields_fit(value, shape)
    if type(value) is not list:
        return False
    if isinstance(shape, tuple):
        return len(value) == len(shape) and all(map(fits, value, shape))
    return all(fits(item, shape[0]) for item in value)


def _fields_fit(fields: dict[str, Any], shape: dict[Any, Any]) -> bool:
    if str in shape:
        return all(fits(item, shape[str]) for item in fields.values())
    return all(
        fits(fields[name], its_shape) if (name := key.removesuffix("?")) in fields else key.endswith("?")
        for key, its_shape in shape.items()
    )


def is_shallow(value: Any, room: int = MAX_NESTING) -> bool:
    if not isinstance(value, list | dict):
        return True
    return room > 0 and all(is_shallow(item, room - 1) for item in (value.values() if type(value) is dict else value))


def checked_shape(sizes: list[Any]) -> tuple[int, ...]:
    """A tensor's shape. Raises ValueError for one that no tensor has."""
    shape = tuple(map(int, sizes))
    if len(shape) > MAX_DIMENSIONS or not all(-1 <= size < 2**63 for size in shape):
        raise ValueError("a tensor has an impossible shape")
    return shape
