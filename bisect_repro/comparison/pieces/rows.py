"""Takes the shared rows and tokens out of the tensors that the calls of each run gave."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.pieces.calls import Call
from bisect_repro.comparison.pieces.overlap import InCall, Overlap
from bisect_repro.comparison.pieces.parts import Part, Piece, as_numbers, in_one_form
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.fold import PERIOD, fold, kept_axes
from bisect_repro.trace.layout import Form


class Taken(NamedTuple):
    """What a tensor has for some of the shared positions."""

    numbers: Array
    parts: list[Part]  # one for each rank that holds them
    pieces: Sequence[Piece]


class Located(NamedTuple):
    """Where a tensor has those of a call's shared positions that it has at all."""

    has: Array  # for each of them
    at: tuple[Array, ...]  # an index into its first axes


def at_shared_places(overlap: Overlap, by_call: Mapping[Call, Sequence[Piece]]) -> Iterator[tuple[Taken, Taken]]:
    """The same positions of one tensor in each run, in as few blocks as its shapes allow."""
    blocks_a, blocks_b = (_blocks(overlap, overlap.calls[side], by_call) for side in "AB")
    for own in blocks_a:
        for other in blocks_b:
            numbers, in_own, in_other = np.intersect1d(own.numbers, other.numbers, True, return_indices=True)
            if len(numbers):
                parts = in_one_form([*_some_rows(own.parts, in_own), *_some_rows(other.parts, in_other)])
                yield (
                    Taken(numbers, parts[: len(own.parts)], own.pieces),
                    Taken(numbers, parts[len(own.parts) :], other.pieces),
                )


def _some_rows(parts: list[Part], rows: Array) -> list[Part]:
    return [Part(part.shape, part.data[rows], part.form) for part in parts]


def _blocks(overlap: Overlap, calls: list[Call], by_call: Mapping[Call, Sequence[Piece]]) -> list[Taken]:
    alike = defaultdict(list)
    for call in calls:
        if call in by_call and call in overlap.by_call:
            for taken in _taken(call, overlap.by_call[call], by_call[call]):
                alike[tuple(part.shape for part in taken.parts)].append(taken)
    return [_joined(each) for each in alike.values()]


def _joined(blocks: list[Taken]) -> Taken:
    parts = []
    for of_one_rank in zip(*(block.parts for block in blocks), strict=True):
        same = in_one_form(of_one_rank)
        parts.append(Part(same[0].shape, np.concatenate([part.data for part in same]), same[0].form))
    return Taken(np.concatenate([block.numbers for block in blocks]), parts, blocks[0].pieces)


def _taken(call: Call, shared: InCall, pieces: Sequence[Piece]) -> Iterator[Taken]:
    """Under sequence parallelism each rank has positions of its own. Otherwise all have the same."""
    if (axis := _axis_of_split_positions(call, pieces)) is not None:
        start = 0
        for piece in pieces:
            columns, start = shared.columns - start, start + piece.shape[axis]
            has = (columns >= 0) & (columns < piece.shape[axis])
            index = (shared.rows[has], columns[has]) if axis else (columns[has], shared.rows[has])
            if part := _part(piece, index):
                yield Taken(shared.numbers[has], [part], [piece])
        return
    located = locate(call, shared, pieces[0].shape)
    if located is None or any(piece.shape[: len(located.at)] != pieces[0].shape[: len(located.at)] for piece in pieces):
        return
    parts = [_part(piece, located.at) for piece in pieces]
    if located.has.any() and None not in parts:
        yield Taken(shared.numbers[located.has], list(filter(None, parts)), pieces)


def _axis_of_split_positions(call: Call, pieces: Sequence[Piece]) -> int | None:
    for axis in (1, 0) if len(pieces) > 1 and all(len(piece.shape) == 3 for piece in pieces) else ():
        has_the_rows = all(piece.shape[1 - axis] == call.rows for piece in pieces)
        if has_the_rows and sum(piece.shape[axis] for piece in pieces) == call.length:
            return axis
    return None


def locate(call: Call, shared: InCall, shape: tuple[int, ...]) -> Located | None:
    """Recognise the axes of rows and positions by their sizes. None for a tensor that has neither."""
    rows, length, every = call.rows, call.length, np.ones(len(shared.rows), bool)
    has_features = len(shape) > 2
    if shape[:2] == (rows, length) and (has_features or call.are_tokens or call.real is not None):
        return Located(every, (shared.rows, shared.columns))
    if has_features and shape[:2] == (length, rows):
        return Located(every, (shared.columns, shared.rows))
    if has_features and shape[:2] == (1, length):  # all rows have the same, as of an embedding of positions
        return Located(every, (np.zeros_like(shared.rows), shared.columns))
    if call.are_tokens and len(shape) == 3 and shape[0] == rows and shape[1] < length:
        places = np.full(length, -1)
        places[call.columns_scored(shape[1])] = np.arange(shape[1])
        columns = places[shared.columns]
        return Located(columns >= 0, (shared.rows[columns >= 0], columns[columns >= 0]))
    if shape[:1] == (rows,):  # one result for a whole row, which goes with its last position
        is_last = np.append(shared.rows[1:] != shared.rows[:-1], True)
        return Located(is_last, (shared.rows[is_last],))
    if len(shape) == 2 and shape[0] == rows * length:
        return Located(every, (shared.rows * length + shared.columns,))
    return Located(every, (shared.columns,)) if len(shape) == 2 and shape[0] == length else None


def _part(piece: Piece, index: tuple[Array, ...]) -> Part | None:
    shape, kept = piece.shape[len(index) :], kept_axes(piece.operand.slot)
    if (values := piece.run.value(piece.operand)) is not None:
        return Part(shape, as_numbers(values[index]), Form.FULL)
    folded = piece.run.fold(piece.operand) if len(index) <= kept else None
    if folded is None:
        return None
    if len(index) == kept:
        return Part(shape, folded[index], Form.FOLD)
    # What was taken for positions when it was recorded is an axis like any other.
    by_bucket = fold(folded[index][..., 0].swapaxes(1, 2), 2)
    return Part(shape, by_bucket.reshape(-1, PERIOD, PERIOD).swapaxes(1, 2), Form.FOLD)
