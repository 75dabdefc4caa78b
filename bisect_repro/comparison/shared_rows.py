"""Which rows, and which positions in them, two calls of a model have in common."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from bisect_repro.trace.arrays import Array, is_inexact
from bisect_repro.trace.events import Event, Kind, Operand, Role, Tag
from bisect_repro.trace.reader import Reader

_MAX_SEARCHED = 4_096  # rows that are tried as a padded form of each other


class Call(NamedTuple):
    """One call of a model."""

    entry: Event  # the look at its arguments
    layers: list[Event]  # the whole model last
    data: Array  # its main argument
    real: Array | None  # for each row and position, whether it is no padding

    @property
    def length(self) -> int | None:
        return self.data.shape[1] if self.data.ndim > 1 else None


class Row(NamedTuple):
    call: int
    number: int
    positions: Array | None  # None for all of them


class SharedRow(NamedTuple):
    a: Row
    b: Row


def main_argument(entry: Event) -> Operand | None:
    """The first tensor that is given by position, or else the first with `input` in its name, or else any."""
    tensors = [each for each in entry.of_role(Role.OUTPUT) if each.slot.shape and "mask" not in each.slot.name]
    return min(tensors, key=lambda each: "input" not in each.slot.name, default=None)


def model_calls(run: Reader, steps: list[int]) -> list[Call] | None:
    """The calls of the model in these steps, or None if the values of an argument were not kept."""
    calls: list[Call] = []
    for event in (event for step in steps for event in run.events(step, Kind.INPUT, Kind.LAYER)):
        if event.site.kind is Kind.LAYER:
            if calls:
                calls[-1].layers.append(event)
        elif Tag.SHADOW not in event.site.tags:
            argument = main_argument(event)
            data = run.value(argument) if argument else None
            if data is None:
                return None
            calls.append(Call(event, [], data, _real_positions(run, event, data)))
    return calls


def _real_positions(run: Reader, entry: Event, data: Array) -> Array | None:
    """Which positions are no padding, by the mask among a call's arguments. None if there is no mask."""
    for operand in entry.of_role(Role.OUTPUT):
        shape, name = operand.slot.shape, operand.slot.name
        # With a cache of earlier tokens, the mask is longer than the input.
        fits = len(shape) == 2 and data.ndim > 1 and shape[0] == len(data) and shape[1] >= data.shape[1]
        if fits and "mask" in name and (mask := run.value(operand)) is not None and np.isin(mask, (0, 1)).all():
            marks_padding = "padding" in name  # as PyTorch's own transformer has it
            real: Array = mask[:, shape[1] - data.shape[1] :].astype(bool) != marks_padding
            return real
    return None


def _rows(calls: list[Call]) -> Iterator[tuple[Row, Array]]:
    for place, call in enumerate(calls):
        for number, values in enumerate(call.data):
            positions = None if call.real is None else np.flatnonzero(call.real[number])
            yield Row(place, number, positions), values if positions is None else values[positions]


def share_rows(fewer: list[Call], more: list[Call]) -> list[SharedRow]:
    """Those rows of the first calls that are among the rows of the second."""
    free: dict[bytes, list[tuple[Row, Array]]] = defaultdict(list)
    for row, values in _rows(more):
        free[values.tobytes()].append((row, values))
    shared: list[SharedRow] = []
    earlier: dict[tuple[int, int], Row] = {}
    for row, values in _rows(fewer):
        # In generation, each call has one more token of the same row.
        before = earlier.get((row.call - 1, row.number))
        place = (before.call + 1, before.number) if before else None
        if equal := free.get(values.tobytes()):
            chosen = next((at for at, (other, _) in enumerate(equal) if other[:2] == place), 0)
            found: SharedRow | None = SharedRow(row, equal.pop(chosen)[0])
        else:
            found = _take_padded(row, values, free)
        if found:
            shared.append(found)
            earlier[row[:2]] = found.b
    return shared


def _take_padded(row: Row, values: Array, free: dict[bytes, list[tuple[Row, Array]]]) -> SharedRow | None:
    """Take a free row that equals this one but for padding, which with no mask is a run of one value at an end."""
    for equal in islice(free.values(), _MAX_SEARCHED):
        if not equal or not values.ndim or equal[0][1].shape[1:] != values.shape[1:]:
            continue
        other, others = equal[0]
        if other.positions is None and (inside := _unpadded(others, values)) is not None:
            return SharedRow(row, equal.pop(0)[0]._replace(positions=inside))
        if row.positions is None and (inside := _unpadded(values, others)) is not None:
            return SharedRow(row._replace(positions=inside), equal.pop(0)[0])
    return None


def _unpadded(longer: Array, shorter: Array) -> Array | None:
    extra = len(longer) - len(shorter)
    if extra <= 0 or not len(shorter):
        return None
    for start, padding in ((0, longer[len(shorter) :]), (extra, longer[:extra])):
        is_padding = not padding.any() if is_inexact(longer.dtype.name) else (padding == padding.flat[0]).all()
        if is_padding and np.array_equal(longer[start : start + len(shorter)], shorter):
            return np.arange(start, start + len(shorter))
    return None


class _Axes(NamedTuple):
    """Which axes of a tensor run over the rows of the batch, and over the positions in a row."""

    batch: int | None
    positions: list[int]


def cut_to_shared(a: Array, b: Array, calls: tuple[Call, Call], rows: list[SharedRow]) -> tuple[Array, Array] | None:
    """The values of one tensor in each run that belong to the shared rows. None if its axes are not understood."""
    if not (a.ndim and b.ndim):
        return None
    call_a, call_b = calls
    batches = len(call_a.data), len(call_b.data)
    lengths = call_a.length, call_b.length
    if None not in lengths and (len(a), len(b)) != batches:  # rows and positions may be merged into one axis
        a, b = _unmerged(a, call_a), _unmerged(b, call_b)
    if a.ndim != b.ndim:
        return None
    axes = _find_axes(list(zip(a.shape, b.shape, strict=True)), batches, lengths)
    if axes is None:
        return None
    shared_a = np.concatenate([_cut(a, row.a, axes) for row in rows])
    shared_b = np.concatenate([_cut(b, row.b, axes) for row in rows])
    return (shared_a, shared_b) if shared_a.shape == shared_b.shape else None


def _find_axes(
    sizes: list[tuple[int, int]], batches: tuple[int, int], lengths: tuple[int | None, int | None]
) -> _Axes | None:
    """Recognise the axes by their size in each run. None if any other axis has two sizes."""
    if batches in sizes[:2]:
        batch_axis = sizes.index(batches)
    elif sizes[0] in ((1, 1), lengths):  # all rows have the same values, as with an embedding of positions
        batch_axis = None
    else:
        return None
    position_axes = [axis for axis, size in enumerate(sizes) if size == lengths and axis != batch_axis]
    if lengths[0] == lengths[1]:  # then any axis may have that size by chance
        position_axes = position_axes[:1]
    for axis, (size_a, size_b) in enumerate(sizes):
        if size_a != size_b and axis != batch_axis and axis not in position_axes:
            return None
    return _Axes(batch_axis, position_axes)


def _unmerged(values: Array, call: Call) -> Array:
    rows, length = call.data.shape[:2]
    return values.reshape(rows, length, -1) if values.ndim == 2 and len(values) == rows * length else values


def _cut(values: Array, row: Row, axes: _Axes) -> Array:
    if axes.batch is not None:
        values = values.take([row.number], axes.batch)
    if row.positions is not None:
        for axis in axes.positions:
            values = values.take(row.positions, axis)
    return values.reshape(-1)
