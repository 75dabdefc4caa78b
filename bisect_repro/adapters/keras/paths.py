"""Paths for a model's layers that are the same each time that the model is built."""

from collections.abc import Iterator
from typing import Any

import keras

from bisect_repro.adapters.keras import private
from bisect_repro.recording.objects.inert import elements, is_a, plain_text, untracked

_GRAPHS = keras.Function, keras.Sequential


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def family(root: Any) -> list[Any]:
    members = {id(root): root}
    waiting = [root]
    while waiting:
        fresh = [layer for layer in private.sublayers(waiting.pop()) if id(layer) not in members]
        members |= {id(layer): layer for layer in fresh}
        waiting += fresh
    return list(members.values())


def layer_paths(root: Any) -> Iterator[tuple[str, Any]]:
    """A layer goes by the attribute that holds it, or else by its name, numbered as if no other model existed."""
    lowest: dict[str, int] = {}
    for prefix, number in filter(None, map(private.serial_number, family(root))):
        lowest[prefix] = min(number, lowest.get(prefix, number))
    seen = {id(root)}

    def walk(path: str, layer: Any) -> Iterator[tuple[str, Any]]:
        yield path, layer
        attributes = {} if isinstance(layer, _GRAPHS) else attribute_names(layer)
        for child in private.sublayers(layer):
            if id(child) in seen:
                continue
            seen.add(id(child))
            # A built Sequential keeps a functional model of its own layers, which is no part of their paths.
            inner = isinstance(layer, keras.Sequential) and not any(child is each for each in layer.layers)
            yield from walk(path if inner else join(path, attributes.get(id(child)) or _name(child, lowest)), child)

    return walk("", root)


def _name(layer: Any, lowest: dict[str, int]) -> str:
    serial = private.serial_number(layer)
    if serial is None:
        return str(layer.name)
    number = serial[1] - lowest[serial[0]]
    return f"{serial[0]}_{number}" if number else serial[0]


def attribute_names(layer: Any) -> dict[int, str]:
    """The name of each public attribute, by the id of what it holds. Goes one level into lists and dicts."""
    names: dict[int, str] = {}
    held = {**vars(layer), **vars(layer).get("_modules", {})}  # on PyTorch, sublayers are kept apart
    for name, value in held.items():
        if name.startswith("_"):
            continue
        for key, item in _items(untracked(value)):
            names.setdefault(id(item), f"{name}.{key}")
        names[id(value)] = name
    return names


def _items(value: Any) -> list[tuple[Any, Any]]:
    if is_a(value, (list, tuple)):
        return list(enumerate(elements(value)))
    if is_a(value, dict):
        return [(plain_text(key), item) for key, item in dict.items(value) if is_a(key, (str, int, float))]
    return []
