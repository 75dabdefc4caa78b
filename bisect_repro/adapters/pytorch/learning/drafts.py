"""Chooses, from `lines.py`, the lines that check and record one op, and gathers what they compare a call with."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from bisect_repro.adapters.pytorch.learning import lines
from bisect_repro.adapters.pytorch.learning.moves import Lesson, Operand
from bisect_repro.adapters.pytorch.memory.digests import Digests
from bisect_repro.adapters.pytorch.memory.layouts import Spec, is_part
from bisect_repro.adapters.pytorch.ops.catalog import Use
from bisect_repro.trace.events import NO_EVENT, Note, Phase

_NOT_READ = (Use.SHAPE, Use.OVERWRITE)


class Draft(NamedTuple):
    """The parts of `lines.FUNCTION` for one move."""

    run: str
    inputs: str
    before: str
    after: str


class Drafter:
    def __init__(self, lesson: Lesson, digests: Digests) -> None:
        self.learned: dict[str, Any] = {}  # by the names that the lines use
        self._before: list[str] = []
        self._after: list[str] = []
        self._lesson, self._visit, self._info = lesson, lesson.visit, lesson.visit.info
        self._digests = digests
        read = [each.number for each in lesson.inputs if each.spec and each.use not in _NOT_READ]
        self._any_derived = " or ".join(f"view{number}.derived" for number in read) or "False"
        specs = [each.spec for each in (*lesson.inputs, *lesson.outputs) if each.spec]
        self._uses_a_device = any(digests.on_device(layout) or not layout.is_cpu for layout, _ in specs)
        _, node, scope, phase, _, _ = lesson.visit.situation
        self._is_in_scope = phase is scope.phase and phase is not Phase.BACKWARD and bool(node.frames)

    def write(self) -> Draft:
        """Choose the lines, and fill `learned` with the values that they name."""
        lesson = self._lesson
        self._check_arguments()
        for operand in lesson.inputs:
            self._read(operand)
        self._keep_what_was_read()
        self._check_place()
        self._take_results()
        self._record([self._digest_of(operand) for operand in lesson.outputs])
        targets = _listed(f"(name{each.number}, x{each.number})" for each in lesson.targets)
        inputs = lines.INPUTS.format(targets=targets, any_derived=self._any_derived)
        return Draft(self._choose_runner(), inputs, "\n".join(self._before), "\n".join(self._after))

    def _keep(self, number: int | str, **learned: Any) -> None:
        self.learned |= {f"{name}{number}": value for name, value in learned.items()}

    def _choose_runner(self) -> str:
        outside, inside = self._info.runners
        self._keep("", run=outside if outside is inside else self._info.runners)
        return "run" if outside is inside else "run[in_inference_mode()]"

    def _check_arguments(self) -> None:
        lesson = self._lesson
        given = range(lesson.positional + len(lesson.keywords))
        self._before.append(lines.ARGUMENTS.format(values=_values(given[: lesson.positional])))
        if lesson.keywords:
            self._keep("", keywords=lesson.keywords)
            self._before.append(lines.KEYWORDS.format(values=_values(given[lesson.positional :])))
        else:
            self._before.append(lines.NO_KEYWORDS)
        for n in range(lesson.results.start):
            self._keep(n, kind=type(lesson.values[n]))
            self._before.append(lines.KIND.format(n=n))
            if n in lesson.lists:
                self._before.append(lines.ITEMS.format(n=n, values=_values(lesson.lists[n])))
        for n in lesson.options:
            if lesson.values[n] is not None:
                self._keep(n, option=lesson.values[n])
                self._before.append(lines.OPTION.format(n=n))

    def _read(self, operand: Operand) -> None:
        n, _, spec, use = operand
        if spec is None:
            return
        tensor, layout = self._lesson.values[n], spec[0]
        self._keep(n, form=(*layout.key[:3], tensor.requires_grad))
        self._before.append(lines.FORM.format(n=n))
        if use in _NOT_READ:
            self._keep(n, device=layout.key[3])
            self._before.append(lines.NOT_READ.format(n=n))
            if use is Use.OVERWRITE:
                self._before.append(lines.OVERWRITTEN.format(n=n))
            return
        if tensor.requires_grad and type(tensor) is torch.Tensor:
            self._before.append(lines.NO_CUSTOM_FUNCTION.format(n=n))
        self._keep(n, spec=spec, layout=layout, itemsize=layout.itemsize)
        holds = self._why_it_holds(n, spec).format(n=n)
        self._before.append(
            lines.READ.format(n=n, holds=holds, glance=use is Use.GLANCE, settled=self._info.needs_values)
        )

    def _keep_what_was_read(self) -> None:
        """An op that writes into an input changes the view that held its digest."""
        pairs = [_digest_and_source(each) for each in self._lesson.inputs]
        digests, sources = _listed(digest for digest, _ in pairs), _listed(source for _, source in pairs)
        self._before.append(lines.WHAT_WAS_READ.format(digests=digests, sources=sources))

    def _why_it_holds(self, n: int, spec: Spec) -> str:
        layout, note = spec
        if note is Note.IGNORED:
            return "False"
        if layout.gpu is not None:
            return lines.ON_THIS_STREAM
        if not layout.is_small or self._digests.on_device(layout):
            return lines.ONLY_OPS_WRITE_IT
        if layout.mark is None or spec != layout.as_stored:
            return "False"
        self._keep(n, size=layout.nbytes, mark=layout.mark)
        return lines.DIGESTS_ALIKE

    def _check_place(self) -> None:
        visit = self._visit
        derived, node, scope, _, caller, state = visit.situation
        self._keep("", derived=derived, situation=visit.situation)
        if self._is_in_scope:
            self._keep("", node=node, scope=scope, caller=caller, state=state)
            self._before.append(lines.IN_A_LAYER_OR_UPDATE)
            if not (visit.tracked and state[2]):
                self._before.append(lines.AS_DERIVED.format(any_derived=self._any_derived))
        else:
            self._keep("", tracked=visit.tracked)
            self._before.append(lines.ANY_PLACE.format(any_derived=self._any_derived))
        if visit.kernel or self._info.heavy:
            self._keep("", kernel=visit.kernel)
            self._before.append(lines.SAME_KERNEL)
        else:
            self._before.append(lines.ON_THE_DEFAULT_STREAM)
        if self._uses_a_device:
            self._before.append(lines.SETTLE)

    def _take_results(self) -> None:
        lesson, numbers = self._lesson, self._lesson.results
        for target in lesson.targets:
            self._keep(target.number, name=target.name)
        if lesson.is_sequence:
            self._keep("", result_kind=type(lesson.result), result_kinds=tuple(map(type, lesson.result)))
            self._after.append(lines.SEVERAL_RESULTS.format(values=_values(numbers)))
        elif any(each.number in numbers for each in lesson.outputs):
            self._keep(numbers[0], kind=type(lesson.result))
            self._after.append(lines.ONE_RESULT.format(n=numbers[0]))

    def _digest_of(self, output: Operand) -> str:
        n, spec = output.number, output.spec
        if spec is None:
            return f"scalar_digest(x{n})"
        is_on_host = spec[0].is_cpu and not self._digests.on_device(spec[0])
        is_there, digest = (lines.HAS_AN_ADDRESS, lines.ON_THE_HOST) if is_on_host else ("True", lines.ON_ITS_DEVICE)
        parts = {"is_there": is_there.format(n=n), "digest": digest.format(n=n), "aliasing": self._info.aliasing}
        self._after += [line.format(n=n, **parts) for line in self._lines_for(output, spec)]
        return f"digest{n}"

    def _lines_for(self, output: Operand, spec: Spec) -> list[str]:
        n, layout = output.number, spec[0]
        part = is_part(self._lesson.values[n])
        fills_a_block = spec == layout.plain and layout.mark == 0 and layout.nbytes and not part
        if output.use is Use.UPDATE and self._info.keeps_layouts and fills_a_block:
            self._keep(n, size=layout.nbytes)
            return [lines.UPDATED]
        if output.use:
            self._keep(n, output=spec, part=part)
            return [lines.WRITTEN]
        if fills_a_block and not self._info.aliasing:
            self._keep(n, key=layout.key, layout=layout, size=layout.nbytes)
            return [lines.LAYOUT, lines.MADE]
        self._keep(n, output=spec)
        if self._info.aliasing and layout.mark is not None and spec == layout.as_stored:
            self._keep(n, key=layout.key, layout=layout)
            return [lines.LAYOUT, lines.VIEWED]
        return [lines.PRODUCED]

    def _record(self, outputs: list[str]) -> None:
        link = NO_EVENT if self._is_in_scope else "link"
        sources = [str(NO_EVENT)] * len(outputs)
        self._keep("", handle=self._visit.known.handle)
        self._after.append(lines.EVENT.format(digests=_listed(outputs), sources=_listed(sources), link=link))
        if self._visit.known.may_make_a_node:
            self._after.append(lines.AUTOGRAD_NODE if self._is_in_scope else lines.ANY_AUTOGRAD_NODE)
        if self._info.can_leave_the_range:
            self._after.append(self._check_of_range())
        if self._uses_a_device:
            self._after.append(lines.SETTLE)
        self._after.append(lines.GO_ON)

    def _check_of_range(self) -> str:
        if len(self._lesson.outputs) != 1:
            return lines.FINITE
        n, _, spec, _ = self._lesson.outputs[0]
        if spec is None or not spec[0].is_array:
            return lines.FINITE
        self._keep(n, layout=spec[0])
        return lines.FINITE_ARRAY.format(n=n)


def _digest_and_source(operand: Operand) -> tuple[str, str]:
    n = operand.number
    if operand.spec is None:
        return f"scalar_digest(x{n})", str(NO_EVENT)
    if operand.use in _NOT_READ:
        return "0", f"source{n}" if operand.use is Use.OVERWRITE else str(NO_EVENT)
    return f"view{n}.digest", f"view{n}.source"


def _listed(texts: Iterable[str]) -> str:
    return "".join(f"{text}, " for text in texts)


def _values(numbers: Iterable[int]) -> str:
    return _listed(f"x{number}" for number in numbers)
