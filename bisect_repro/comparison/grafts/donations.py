"""The donor's tensors in the shapes that the host has, wherever the comparison has paired them."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.grafts.points import Roles
from bisect_repro.comparison.measure import loss_scale
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.pieces.rows import locate
from bisect_repro.comparison.pieces.runs import PieceRuns
from bisect_repro.comparison.pieces.tensors import Tensor
from bisect_repro.comparison.refactors import RefactorRuns
from bisect_repro.plan import Point
from bisect_repro.trace.arrays import Array, as_real, is_inexact
from bisect_repro.trace.events import Kind, Note, Operand, Role, Tag, bare_path
from bisect_repro.trace.layout import Form
from bisect_repro.trace.reader import Reader


class Donation(NamedTuple):
    point: Point
    values: Array
    is_apart: bool  # the host hands a tensor on as it is, where the donor does not


def donations(roles: Roles, step: int) -> Iterator[Donation]:
    if isinstance(roles.runs, PieceRuns):
        return _of_pieces(roles, roles.runs, step)
    return _of_pairs(roles, step)


def choices(roles: Roles) -> Iterator[Donation]:
    """The whole numbers that the donor's inner layers give, such as a router's, in every step."""
    for pair, operands in (edge for step in roles.runs.steps for edge in at_the_edges(roles, step)):
        own = roles.hosts(operands)
        is_a_choice = own.slot.role is Role.OUTPUT and not is_inexact(own.slot.dtype) and bare_path(pair.a.site.module)
        if is_a_choice and (values := _in_hosts_shape(roles, [(pair, operands)])) is not None:
            yield Donation(roles.point_of(own), values, is_apart=False)


def at_the_edges(roles: Roles, step: int) -> Iterator[tuple[Pair, Operands]]:
    """The paired inputs, outputs and gradients of the layers that the host runs in Python."""
    calls = Counter(bare_path(layer.site.module) for layer in roles.hosts_run.events(step, Kind.LAYER))
    for pair in roles.runs.pairs(step, Kind.LAYER, Kind.GRADIENT):
        is_compiled = Tag.COMPILED in pair.a.site.tags | pair.b.site.tags
        if is_compiled and calls[bare_path(roles.hosts_event(pair).site.module)] > 1:
            continue  # it is not known which of the layer's calls a kernel has stored
        own = roles.hosts_run.event(roles.hosts_event(pair).index).site
        if own.kind in (Kind.LAYER, Kind.GRADIENT) and Tag.SHADOW not in own.tags:
            yield from ((pair, each) for each in pair.operands if each.a.slot.role in (Role.INPUT, Role.OUTPUT))


def _of_pairs(roles: Roles, step: int) -> Iterator[Donation]:
    edges = sorted(at_the_edges(roles, step), key=lambda edge: _place(roles.hosts(edge[1])))
    handed_on: dict[tuple[int, int], int] = {}  # the donor's digest, for each of the host's outputs so far
    for _, group in groupby(edges, key=lambda edge: _place(roles.hosts(edge[1]))):
        parts = list(group)
        own, given = roles.hosts(parts[0][1]), roles.donors(parts[0][1])
        is_apart = handed_on.get((own.source, own.digest), given.digest) != given.digest
        if own.slot.role is Role.OUTPUT:
            handed_on[own.source, own.digest] = given.digest
        if (values := _in_hosts_shape(roles, parts)) is not None:
            yield Donation(roles.point_of(own), values, is_apart)


def _place(tensor: Operand) -> tuple[int, int]:
    return tensor.event, tensor.position


def _in_hosts_shape(roles: Roles, parts: list[tuple[Pair, Operands]]) -> Array | None:
    """Several parts are the columns of a layer that the host has fused."""
    host, own = roles.hosts_run, roles.hosts(parts[0][1])
    stored = _as_stored(host, own)
    if stored.slot.note is not Note.NONE:
        return None
    if own.part is None or own.part.shape == stored.slot.shape:
        values = _given(roles, parts[0][1])
        if values is not None and own.axes:
            values = values.transpose(np.argsort(own.axes))
        return None if values is None else values.reshape(stored.slot.shape)
    whole = host.value(stored)
    if whole is None or not isinstance(roles.runs, RefactorRuns):
        return None
    whole = _plain(whole).copy()
    for pair, operands in parts:
        match, values = roles.runs.match_of(pair.a, pair.b), _given(roles, operands)
        if match and match.columns and values is not None:
            whole[..., slice(*match.columns)] = values
    return whole


def _given(roles: Roles, operands: Operands) -> Array | None:
    own, given = roles.hosts(operands), roles.donors(operands)
    values = roles.donors_run.value(given)
    if (
        values is None
        or own.slot.shape != given.slot.shape
        or is_inexact(own.slot.dtype) != is_inexact(given.slot.dtype)
    ):
        return None
    factor = loss_scale(roles.hosts_run, own) / loss_scale(roles.donors_run, given)
    return _plain(values) if factor == 1 else _plain(values) * factor


def _of_pieces(roles: Roles, runs: PieceRuns, step: int) -> Iterator[Donation]:
    """The host keeps its own values in the rows and at the padding that the donor lacks."""
    put_together = runs.step(step)
    found: dict[Point, Array] = {}
    for tensor in put_together.layers.tensors:
        if tensor.fit.form is Form.FULL:
            _add_rows(roles, runs, step, tensor, found)
    return (Donation(point, values, is_apart=False) for point, values in found.items())


def _add_rows(roles: Roles, runs: PieceRuns, step: int, tensor: Tensor, found: dict[Point, Array]) -> None:
    overlap, given = runs.step(step).overlap, tensor.fit.side(roles.donor).whole.data
    assert overlap is not None and tensor.numbers is not None, "a layer's tensor is made of shared rows"
    for call in overlap.shared_calls(roles.host):
        for piece in tensor.by_call.get(call, ()):
            shared, own = overlap.by_call[call], piece.run.value(piece.operand)
            located = locate(call, shared, piece.shape)
            if own is None or located is None or piece.shape[len(located.at) :] != given.shape[1:]:
                continue
            values = found.setdefault(roles.point_of(piece.operand), _plain(own).copy())
            _, in_call, in_given = np.intersect1d(shared.numbers[located.has], tensor.numbers, return_indices=True)
            values[tuple(index[in_call] for index in located.at)] = given[in_given]


def _as_stored(run: Reader, tensor: Operand) -> Operand:
    return run.event(tensor.event).operands[tensor.position]


def _plain(values: Array) -> Array:
    """In a type that NumPy can save and any framework can load."""
    is_narrow = is_inexact(values.dtype.name) and values.dtype.itemsize < 4
    return as_real(values).reshape(values.shape) if is_narrow else values
