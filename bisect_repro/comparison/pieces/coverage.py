"""What is remembered of each step once its tensors are let go: how much of it could be compared."""

from typing import NamedTuple

from bisect_repro.comparison.pieces.layers import LayerTensors
from bisect_repro.comparison.pieces.overlap import Overlap
from bisect_repro.comparison.pieces.results import Key, ResultTensors


class Coverage(NamedTuple):
    sequences: int | None  # that both runs have. None if the rows were not kept
    is_whole: bool
    covers_one_run: bool
    has_lone_predictions: bool
    left_over: dict[str, int]  # sequences that the other run lacks
    part_ways: bool
    has_outputs: bool
    has_lone_gradients: bool  # that come from other rows in each run
    layers_left_out: set[str]
    compared: set[Key]
    not_compared: set[Key]
    only_in_one: set[Key]


def coverage_of(
    overlap: Overlap | None, layers: LayerTensors, results: ResultTensors, *, has_lone_gradients: bool
) -> Coverage:
    return Coverage(
        sequences=len(overlap.matches) if overlap else None,
        is_whole=overlap is not None and overlap.is_whole,
        covers_one_run=overlap is not None and overlap.covers_one_run,
        has_lone_predictions=overlap is not None and overlap.has_lone_predictions,
        left_over={side: len(each) for side, each in overlap.left_over.items()} if overlap else {},
        part_ways=overlap is not None and any(match.part_ways for match in overlap.matches),
        has_outputs=layers.has_outputs,
        has_lone_gradients=has_lone_gradients,
        layers_left_out=layers.left_out,
        compared={(look, tensor.name) for look, tensors in results.by_look.items() for tensor in tensors},
        not_compared=results.not_compared,
        only_in_one=results.only_in_one,
    )
