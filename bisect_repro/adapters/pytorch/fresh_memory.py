"""A remedy: zero the memory allocated on chosen lines. PyTorch's own switch for it also changes kernels."""

import sys
from collections.abc import Collection
from typing import Any

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.ops.catalog import ALLOCATIONS, RESIZES
from bisect_repro.adapters.pytorch.ops.dispatch import QuietMode
from bisect_repro.adapters.pytorch.ops.inner_ops import run_op
from bisect_repro.plan import Line
from bisect_repro.recording.core.stacks import Stacks


class ZeroingMode(QuietMode):
    def __init__(self, lines: Collection[Line], stacks: Stacks) -> None:
        super().__init__()
        self._lines = lines
        self._stacks = stacks

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = op.__name__.partition(".")[0]
        kept = args[0].numel() if name in RESIZES else 0
        result = run_op(op, *args, **(kwargs or {}))
        if name in ALLOCATIONS and self._is_chosen():
            result.zero_()
        elif name in RESIZES and self._is_chosen():
            result.as_strided((result.numel(),), (1,))[kept:].zero_()
        return result

    def _is_chosen(self) -> bool:
        stack = self._stacks.at(sys._getframe()).frames
        return bool(stack) and stack[0][:2] in self._lines


def zero_at(lines: Collection[Line], stacks: Stacks) -> None:
    private.hide_from_dynamo(ZeroingMode.__torch_dispatch__)
    private.push_mode(ZeroingMode(lines, stacks))
