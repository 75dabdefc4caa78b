"""Learns a move from each op that is recorded in full more than once, and makes the function that follows it."""

import functools
import re
import textwrap
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.pytorch import private, settings
from bisect_repro.adapters.pytorch.device.custom_kernels import CustomKernels
from bisect_repro.adapters.pytorch.learning import lines
from bisect_repro.adapters.pytorch.learning.drafts import Draft, Drafter
from bisect_repro.adapters.pytorch.learning.moves import IrregularError, Lesson, Move
from bisect_repro.adapters.pytorch.learning.steps import LearnedSteps
from bisect_repro.adapters.pytorch.memory.blocks import Touched, written_by
from bisect_repro.adapters.pytorch.memory.layouts import PLAIN, Spec, is_part
from bisect_repro.adapters.pytorch.memory.tensors import ADDRESS_SPACE
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.ops.any_op import Call, Visit
from bisect_repro.adapters.pytorch.ops.not_finite import NotFinite, is_finite
from bisect_repro.adapters.pytorch.ops.op_events import OpEvents
from bisect_repro.recording.hooking.signals import pass_on_if_theirs
from bisect_repro.trace.events import scalar_digest

DEPARTED = object()  # what a move's function returns for a call that it has not run
_SLOTS_FOR_A_VISIT = 16
_MOST_VISITS = 40

Ran = tuple[tuple[Any, ...], dict[str, Any], Any, FrameType | None]  # arguments, keywords, result and caller


class OtherResultsError(Exception):
    """An op was given what its move expects, and has returned something else."""


class Learner:
    def __init__(
        self,
        observer: Observer,
        events: OpEvents,
        kernels: CustomKernels,
        not_finite: NotFinite,
        end: Callable[..., object],
    ) -> None:
        """`end` records an op in full once it has run."""
        self.steps = LearnedSteps()
        self._digests = observer.digests
        self._end = end
        self._tools = {
            "recorder": observer.recorder,
            "writer": observer.recorder.writer,
            "lock": observer.recorder.lock,
            "stacks": observer.stacks,
            "memory": observer.memory,
            "blocks": observer.memory.blocks,
            "digester": observer.digests,
            "queue": observer.digests.queue,
            "streams": observer.digests.streams,
            "events": events,
            "links": events.links,
            "kernels": kernels,
            "not_finite": not_finite,
            "steps": self.steps,
            "end_in_full": self._end_in_full,
        }

    def learn(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Take note of an op that was not expected. One that no move can stand for leaves the expectation as it is."""
        known = visit.known
        known.visits += 1
        # Many a site is never seen again, and one with long lists takes many calls to repay its compiling.
        is_early = known.visits <= min(1 + len(known.site.slots) // _SLOTS_FOR_A_VISIT, _MOST_VISITS)
        if is_early or not visit.info.is_regular(visit.info.named(args, kwargs)):
            return
        kinds = *map(_kind_of, args), *map(_kind_of, kwargs.values()), *kwargs
        if kinds not in known.moves:
            try:
                known.moves[kinds] = self._move_from(Lesson(visit, args, kwargs, result))
            except IrregularError:
                known.moves[kinds] = None
        if move := known.moves[kinds]:
            self.steps.turn(move)

    def _move_from(self, lesson: Lesson) -> Move:
        move, drafter = Move(lesson.visit), Drafter(lesson, self._digests)
        draft = drafter.write()
        given = {"move": move, **self._tools, **drafter.learned}
        code, names = _compile(draft, tuple(given))
        # As defaults they reach the function's variables with no Python run for it.
        move.follow = FunctionType(code, _GLOBALS, None, tuple(given[name] for name in names))
        return move

    def _end_in_full(
        self,
        move: Move,
        targets: list[tuple[str, torch.Tensor]],
        digests: list[int],
        sources: list[int],
        derived: bool,
        ran: Ran,
    ) -> None:
        """Record an op whose inputs were those of its move and whose results are not."""
        args, kwargs, result, frame = ran
        if not private.working_out_shapes():
            call = Call(move.info)
            call.operands, call.targets = (list(move.input_key), digests, sources), targets
            call.tracked, call.derived = move.tracked, derived
            self._end(call, move.op, args, kwargs, result, frame)


def _kind_of(value: Any) -> object:
    """What a move checks of an argument, though its site does not tell it."""
    if type(value) is list:
        return tuple(map(_kind_of, value))
    if type(value) in PLAIN:
        return type(value), value.requires_grad
    return value if type(value) is torch.device else type(value)


def _as_expected(touched: Touched, spec: Spec, event: int) -> int | None:
    """The digest of an output that `Memory` has dealt with, or None if it has another spec."""
    view, _ = touched
    written_by(event, [touched])
    return view.digest if view.spec == spec else None


_GLOBALS = {
    "ADDRESS_SPACE": ADDRESS_SPACE,
    "DEPARTED": DEPARTED,
    "pass_on_if_theirs": pass_on_if_theirs,
    "OtherResultsError": OtherResultsError,
    "as_expected": _as_expected,
    "common_state": settings.common_state,
    "in_inference_mode": torch.is_inference_mode_enabled,
    "is_finite": is_finite,
    "is_part": is_part,
    "scalar_digest": scalar_digest,
    "version": private.version,
    "xxh3": xxh3_64_intdigest,
}


@functools.lru_cache(maxsize=1024)
def _compile(draft: Draft, offered: tuple[str, ...]) -> tuple[CodeType, list[str]]:
    """The code, and the names that it uses of those offered. Moves that differ only in shapes and the like share it."""
    parts = {
        "run": draft.run,
        "inputs": draft.inputs,
        "before": textwrap.indent(draft.before, " " * 8),
        "after": textwrap.indent(draft.after, " " * 16),
    }
    used = set(re.findall(r"\w+", lines.FUNCTION.format(names="", **parts)))
    names = [name for name in offered if name in used]
    source = lines.FUNCTION.format(names=", ".join(names), **parts)
    defined: dict[str, FunctionType] = {}
    exec(compile(source, f"{lines.__file__} (put together)", "exec"), _GLOBALS, defined)
    private.hide_from_dynamo(defined["follow"])
    return defined["follow"].__code__, names
