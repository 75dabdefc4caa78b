"""Finds the models in a process, and names their layers and tensors as `named_modules()` would."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import nn

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.observer import is_tensor
from bisect_repro.recording.core.recorder import Scope
from bisect_repro.recording.objects.heap import instances_of, with_subclasses
from bisect_repro.recording.objects.inert import Classes, all_of_type, is_a, length
from bisect_repro.recording.objects.named import leaves
from bisect_repro.trace.events import Holds, bare_path

_MAX_SEARCHES = 8
_MAX_ATTRIBUTE_TENSORS = 64
_CONTAINERS = (list, tuple, dict)
_SETTINGS = Classes(int, float, bool, str, type(None))
_PARAMETER = Holds.PARAMETER


@dataclass(frozen=True, eq=False)  # comparing weak references would call the modules' own `__eq__`
class Model:
    root: "ref[nn.Module]"
    label: str
    size: int


class LayerPath(NamedTuple):
    model: Model
    path: str


def walk(module: nn.Module, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, nn.Module]]:
    seen = set() if seen is None else seen
    if id(module) not in seen:
        seen.add(id(module))
        yield path, module
        for name, child in private.children(module).items():
            if isinstance(child, nn.Module):
                yield from walk(child, join(path, name), seen)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def state_tensors(module: nn.Module, path: str, *, deep: bool = True) -> list[tuple[str, torch.Tensor, Holds]]:
    """A tensor that several layers share goes by its first name."""
    found: dict[int, tuple[str, torch.Tensor, Holds]] = {}
    parts = walk(module, path) if deep else [(path, module)]
    for its_path, part in parts:
        for name, tensor, holds in _own_state(part):
            if tensor is not None and id(tensor) not in found:
                found[id(tensor)] = join(its_path, name), tensor, holds
    return list(found.values())


def _own_state(module: nn.Module) -> list[tuple[str, Any, Holds]]:
    parameters, buffers = private.own_tensors(module)
    state = [(name, tensor, _PARAMETER) for name, tensor in parameters.items()] if parameters else []
    if buffers:
        state += [(name, tensor, Holds.BUFFER) for name, tensor in buffers.items()]
    attributes = vars(module)
    for name in sorted(attributes.keys() - private.BOOKKEEPING):
        value = attributes[name]
        if type(value) in _SETTINGS or (type(value) is tuple and all_of_type(value, int)):
            continue
        # A long list is a log or a data set, not state.
        if is_tensor(value) or (is_a(value, _CONTAINERS) and length(value) <= _MAX_ATTRIBUTE_TENSORS):
            tensors = leaves(value, name, is_tensor)
            state += [
                (path, tensor, Holds.ATTRIBUTE) for path, tensor in tensors if not isinstance(tensor, nn.Parameter)
            ]
    return state


def has_parameters(module: nn.Module) -> bool:
    return any(tensor is not None for _, part in walk(module) for tensor in private.own_tensors(part)[0].values())


class Models:
    def __init__(self) -> None:
        self._places: dict[int, tuple[ref[nn.Module], LayerPath]] = {}
        self._parameters: dict[int, tuple[ref[torch.Tensor], LayerPath]] = {}
        self._models: list[Model] = []
        self._labels: Counter[str] = Counter()
        self._searches = 0
        self.on_new_model: list[Callable[[Model, nn.Module], None]] = []

    def place_of(self, module: nn.Module) -> LayerPath | None:
        known = self._places.get(id(module))
        return known[1] if known and known[0]() is module else None

    def place_of_parameter(self, parameter: Any) -> LayerPath | None:
        known = self._parameters.get(id(parameter))
        return known[1] if known and known[0]() is parameter else None

    @contextmanager
    def letting_go_of(self, *tensors: torch.Tensor) -> Iterator[None]:
        places = [(tensor, self.place_of_parameter(tensor)) for tensor in tensors]
        for tensor in tensors:
            self._parameters.pop(id(tensor), None)
        try:
            yield
        finally:
            self._parameters |= {id(tensor): (ref(tensor), place) for tensor, place in places if place}

    def scope_of_parameter(self, parameter: Any) -> Scope | None:
        place = self.place_of_parameter(parameter)
        return Scope(None, place.path.rpartition(".")[0], place.model.label) if place else None

    def roots(self) -> list[tuple[Model, nn.Module]]:
        alive = [(model, root) for model in self._models if (root := model.root()) is not None]
        return [(model, root) for model, root in alive if (self.place_of(root) or (None,))[0] == model]

    def adopt(self, module: nn.Module) -> LayerPath | None:
        """Name a module that was called on its own. One with no parameters, such as a loss, is no model."""
        if not has_parameters(module):
            return None
        root = self._largest(lambda part: part is module)
        self.register(module if root is None else root)
        return self.place_of(module)

    def adopt_owner_of(self, parameter: torch.Tensor) -> None:
        root = self._largest(lambda part: any(own is parameter for own in private.own_tensors(part)[0].values()))
        if root is not None:
            self.register(root)

    def _largest(self, holds: Callable[[nn.Module], bool]) -> nn.Module | None:
        """Modules do not know their parents, and trainers call a model's parts without calling the model."""
        if self._searches >= _MAX_SEARCHES:
            return None
        self._searches += 1
        modules = instances_of(with_subclasses(nn.Module))
        inner = {id(child) for module in modules for child in private.children(module).values()}
        trees = [[part for _, part in walk(module)] for module in modules if id(module) not in inner]
        holders = [tree for tree in trees if any(map(holds, tree))]
        return max(holders, key=lambda tree: (len(tree), type(tree[0]).__name__))[0] if holders else None

    def register(self, root: nn.Module) -> None:
        parts = list(walk(root))
        known = self.place_of(root)
        model = known.model if known and known.model.root() is root else self._new_model(root, parts)
        for path, part in parts:
            earlier = self.place_of(part)
            # A slice of a model, made for one call, does not rename the layers it borrows.
            if earlier and earlier.model.size > model.size and earlier.model.root() is not None:
                continue
            self._places[id(part)] = ref(part), LayerPath(model, path)
            for name, parameter in private.own_tensors(part)[0].items():
                owner = self.place_of_parameter(parameter)
                if parameter is not None and (owner is None or owner.model != model):
                    self._parameters[id(parameter)] = ref(parameter), LayerPath(model, join(path, name))

    def _new_model(self, root: nn.Module, parts: list[tuple[str, nn.Module]]) -> Model:
        self._models = [model for model in self._models if model.root() is not None]
        self._places = {key: entry for key, entry in self._places.items() if entry[0]() is not None}
        self._parameters = {key: entry for key, entry in self._parameters.items() if entry[0]() is not None}
        name = type([part for path, part in parts if not bare_path(path)][-1]).__name__
        self._labels[name] += 1
        model = Model(ref(root), name if self._labels[name] == 1 else f"{name} #{self._labels[name]}", len(parts))
        self._models.append(model)
        for callback in self.on_new_model:
            callback(model, root)
        return model
