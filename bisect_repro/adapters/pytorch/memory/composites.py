"""The writers of sparse, nested and wrapper tensors, which have no one storage to remember them by."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.memory.blocks import Arrivals, Block, View
from bisect_repro.adapters.pytorch.memory.digests import Digests
from bisect_repro.adapters.pytorch.memory.layouts import layout_of, locate
from bisect_repro.trace.events import NO_EVENT, Entry, Note

_NO_EPOCH = -1  # they are digested at every read


class Composites:
    def __init__(self, blocks: dict[int, Block], digests: Digests, arrivals: Arrivals) -> None:
        self._digests = digests
        self._blocks = blocks
        self._arrivals = arrivals
        self._views: Any = WeakIdKeyDictionary()

    def forget(self) -> None:
        self._views.clear()

    def drop(self, *tensors: torch.Tensor) -> None:
        for tensor in tensors:
            self._views.pop(tensor, None)

    def read(self, tensor: torch.Tensor) -> View:
        known: View | None = self._views.get(tensor)
        view = self._describe(tensor, known.derived if known else False)
        on_device = type(view.digest) is not int  # and so not yet known
        if known and (on_device or known.digest == view.digest or known.spec[1] is Note.IGNORED):
            view.source = known.source
        elif view.spec[1] is not Note.UNSEEN:
            view.source = self._arrivals.entered(tensor, Entry.NEW, view.digest, view.spec, NO_EVENT)
        return view

    def wrote(self, tensor: torch.Tensor, derived: bool, readable: bool = True) -> View:
        if private.is_distributed(type(tensor)):  # it only wraps memory that we know, or that is still being filled
            return View(0, (layout_of(tensor), Note.IGNORED), NO_EVENT, _NO_EPOCH, derived)
        # The op may have written the inner tensors, which can also be used on their own.
        for part in private.inner_tensors(tensor) or ():
            if located := locate(part):
                self._blocks.pop(id(located[0]), None)
        return self._describe(tensor, derived, readable)

    def _describe(self, tensor: torch.Tensor, derived: bool, readable: bool = True) -> View:
        digest = self._digests.of_parts(tensor) if readable else 0
        spec = layout_of(tensor), Note.UNSEEN if digest is None else Note.NONE if readable else Note.IGNORED
        view = self._views[tensor] = View(0 if digest is None else digest, spec, NO_EVENT, _NO_EPOCH, derived)
        return view
