"""An experiment: another run's tensors take the place of this run's, at the edges of its layers.

Values are written into the tensors that are there. So the graph stays as it is, and so does all that two names share.
"""

import json
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bisect_repro.adapters.pytorch.observer import Observer, is_tensor
from bisect_repro.plan import GRADIENT, INPUT, OUTPUT, Graft, Point, grafts_made_path, grafts_path
from bisect_repro.recording.objects.named import leaves
from bisect_repro.trace.events import Site

Gradients = tuple[torch.Tensor | None, ...]
GradientHook = Callable[[int, Gradients], Gradients | None]  # given which of a node's outputs is meant


class Grafts:
    def __init__(self, folder: Path, observer: Observer) -> None:
        self._folder = folder
        self._observer = observer
        self._calls: Counter[tuple[str | None, str | None]] = Counter()

    @cached_property
    def _wanted(self) -> dict[Point, Graft]:
        """Read at the first call of a model, since only then is the rank known."""
        listed = json.loads(grafts_path(self._folder, self._observer.recorder.training.rank).read_text())
        return {Point(*point): Graft(Point(*point), *details) for point, *details in listed}

    def _at(self, site: Site, part: str, name: str) -> Graft | None:
        return self._wanted.get(Point(site.model, site.module, self._calls[site.model, site.module], part, name))

    def into_inputs(self, site: Site, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Returns the arguments with which to call the layer."""
        args = tuple(self._input(site, f"input.{position}", value) for position, value in enumerate(args))
        return args, {name: self._input(site, name, value) for name, value in kwargs.items()}

    def _input(self, site: Site, name: str, value: Any) -> Any:
        value = _apart_if_needed(self._at(site, INPUT, name), value)
        with self._observer.guard:
            for path, tensor in leaves(value, name, is_tensor):
                self._replace(self._at(site, INPUT, path), tensor)
        return value

    def set_apart(self, site: Site, result: Any) -> Any:
        """Give a layer that only hands on its input a result of its own, if the other run's layer has one."""
        return _apart_if_needed(self._at(site, OUTPUT, "output"), result)

    def into_outputs(self, site: Site, outputs: list[tuple[str, torch.Tensor]]) -> dict[str, GradientHook]:
        """Ends the layer's call. Returns the hooks that replace the gradients of these outputs."""
        hooks: dict[str, GradientHook] = {}
        for name, tensor in outputs:
            self._replace(self._at(site, OUTPUT, name), tensor)
            if graft := self._at(site, GRADIENT, name):
                hooks[name] = partial(self._into_gradient, graft)
        self._calls[site.model, site.module] += 1
        return hooks

    def _into_gradient(self, graft: Graft, position: int, gradients: Gradients) -> Gradients | None:
        with self._observer.guard:
            own = gradients[position]
            if own is not None and (values := self._values(graft, own)) is not None:
                return (*gradients[:position], values, *gradients[position + 1 :])
        return None

    def _replace(self, graft: Graft | None, tensor: torch.Tensor) -> None:
        values = None if graft is None else self._values(graft, tensor)
        if values is None or torch.equal(values, tensor):
            return
        is_broadcast = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if is_broadcast or not tensor.untyped_storage().resizable():  # then it may be a file's, mapped for reading
            tensor.data = values
        else:
            tensor.data.copy_(values)  # which autograd does not hear of

    def _values(self, graft: Graft, own: torch.Tensor) -> torch.Tensor | None:
        """The graft in this run's type and on its device. None if it cannot stand in for the tensor."""
        values = torch.from_numpy(np.load(graft.file))
        is_plain = type(own) is torch.Tensor and own.layout is torch.strided and not own.is_nested
        if not is_plain or own.shape != values.shape:
            return None
        with grafts_made_path(self._folder, self._observer.recorder.training.rank).open("a") as made:
            print(json.dumps(graft.point), file=made)
        return values.to(own.device, own.dtype)


def _apart_if_needed(graft: Graft | None, value: Any) -> Any:
    return value.clone() if graft and graft.is_apart and is_tensor(value) else value
