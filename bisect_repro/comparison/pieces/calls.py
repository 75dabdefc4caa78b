"""The calls of a model. Ranks that work on the same rows, side by side or one after another, make one call."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import Event, Kind, Note, Operand, Role, Tag
from bisect_repro.trace.reader import Reader

_EVENTS_UNTIL_READ = 16


@dataclass(eq=False)
class Share:
    """What one rank does of a call."""

    run: Reader
    entry: Event  # the look at its arguments
    argument: Operand
    layers: list[Event] = field(default_factory=list)  # the outermost last
    is_passed_on: bool = False  # its output is another share's input

    def gradients(self) -> Iterator[Event]:
        """Those of its layers' outputs, in the order of the backward pass."""
        own = {layer.index for layer in self.layers}
        return (each for each in self.run.events(self.entry.step, Kind.GRADIENT) if each.link in own)


@dataclass(eq=False)
class Call:
    shares: list[Share]
    data: Array  # its main argument, with axes for rows and positions
    are_tokens: bool
    real: Array | None  # for each row and position, whether it is no padding
    positions: Array | None  # that the model is given
    past: int  # how many earlier positions its mask covers

    @property
    def entry(self) -> Event:
        return self.shares[0].entry

    @property
    def rank(self) -> int:
        return self.shares[0].run.rank

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shares[0].argument.slot.shape

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """For tokens those of every argument, since a mask or a cache can take many forms."""
        arguments = self.entry.of_role(Role.OUTPUT) if self.are_tokens else [self.shares[0].argument]
        return [argument.slot.shape for argument in arguments]

    @property
    def is_learned_from(self) -> bool:
        return next(self.shares[0].gradients(), None) is not None

    def columns_scored(self, number: int) -> Array:
        """The positions of an output that has only so many: those that an argument lists, or else the last."""
        for operand in self.entry.of_role(Role.OUTPUT):
            is_a_list = operand.slot.shape == (number,) and "int" in operand.slot.dtype
            listed = self.shares[0].run.value(operand) if is_a_list and number != self.rows else None
            if listed is not None and (abs(listed) < self.length).all():
                return listed % self.length
        return np.arange(self.length - number, self.length)

    @property
    def rows(self) -> int:
        return len(self.data)

    @property
    def length(self) -> int:
        length: int = self.data.shape[1]
        return length


def main_argument(entry: Event) -> Operand | None:
    """The first tensor that is given by position, or else the first with `input` in its name, or else any."""
    tensors = [each for each in entry.of_role(Role.OUTPUT) if each.slot.shape and "mask" not in each.slot.name]
    return min(tensors, key=lambda each: "input" not in each.slot.name, default=None)


def shares_of_calls(ranks: Sequence[Reader], steps: Sequence[int]) -> list[list[Share]]:
    """The shares of each call in these steps. The first of each is given the rows themselves."""
    shares = [share for run in ranks for share in _shares(run, steps)]
    givers = {
        output.digest: share
        for share in reversed(shares)
        for layer in share.layers[-1:]
        for output in layer.of_role(Role.OUTPUT)
        if "float" in output.slot.dtype and output.digest != share.argument.digest
    }
    calls: dict[tuple[int, int], list[Share]] = {}
    call_of: dict[Share, list[Share]] = {}
    seen: Counter[tuple[Reader, int]] = Counter()
    for share in shares:
        giver = givers.get(share.argument.digest)
        if giver and giver in call_of and _goes_on_with(giver, share):
            call_of[share] = call_of[giver]
            for other in call_of[giver]:
                other.is_passed_on |= other.argument.digest == giver.argument.digest
        else:
            seen[share.run, share.argument.digest] += 1
            call_of[share] = calls.setdefault((share.argument.digest, seen[share.run, share.argument.digest]), [])
        call_of[share].append(share)
    return list(calls.values())


def _goes_on_with(giver: Share, taker: Share) -> bool:
    """As the next stage does, or a head that is called apart. A model that is fed its own output begins a new call."""
    given, taken = giver.layers[-1].site, taker.layers[-1].site
    return giver.run is not taker.run or (given.model == taken.model and given.module != taken.module)


def _shares(run: Reader, steps: Sequence[int]) -> Iterator[Share]:
    shares: list[Share] = []
    share = None
    for event in (event for step in steps for event in run.events(step, Kind.INPUT, Kind.LAYER)):
        if event.site.kind is Kind.LAYER:
            if share:
                share.layers.append(event)
        elif Tag.SHADOW not in event.site.tags:
            argument = _readable_argument(run, event)
            share = Share(run, event, argument) if argument else None
            shares += filter(None, [share])
    return (each for each in shares if each.layers)


def _readable_argument(run: Reader, entry: Event) -> Operand | None:
    """What a stage receives is read only when its first op takes it. What it works out shapes with is never read."""
    argument = main_argument(entry)
    if argument is None or min(argument.slot.shape) <= 0:
        return None
    if argument.slot.note is not Note.IGNORED:
        return None if argument.slot.note else argument
    later = map(run.event, range(entry.index + 1, min(entry.index + _EVENTS_UNTIL_READ, run.count)))
    received = (each.operands[-1] for each in later if Tag.RESULT in each.site.tags)
    return next((each for each in received if each.slot.shape == argument.slot.shape), None)


def read_calls(*sides: list[list[Share]]) -> list[list[Call]] | None:
    """The calls of each run, by their rows' values or else by digests of the rows. None if neither was kept."""
    for read in (_by_values, _by_digests):
        calls = [list(map(read, side)) for side in sides]
        if all(map(all, calls)):
            return [list(filter(None, side)) for side in calls]
    return None


def _by_values(shares: list[Share]) -> Call | None:
    run, entry, data = shares[0].run, shares[0].entry, shares[0].run.value(shares[0].argument)
    if data is None:
        return None
    are_tokens = data.ndim == 2 and data.dtype.kind in "iu"
    data = data.astype(np.int64) if are_tokens else data if data.ndim > 1 else data[:, None]
    real, past = _real_positions(run, entry, data)
    return Call(shares, data, are_tokens, real, _given_positions(run, entry, data) if are_tokens else None, past)


def _by_digests(shares: list[Share]) -> Call | None:
    digests = shares[0].run.row_digests(shares[0].argument)
    if digests is None:
        return None
    rows, length = (*shares[0].argument.slot.shape, 1)[:2]
    return Call(shares, np.broadcast_to(digests[:, None], (rows, length)), False, None, None, 0)


def _real_positions(run: Reader, entry: Event, data: Array) -> tuple[Array | None, int]:
    """Which positions are no padding, by the mask among a call's arguments, and how much longer that mask is."""
    for operand in entry.of_role(Role.OUTPUT):
        shape, name = operand.slot.shape, operand.slot.name
        if "mask" in name and len(shape) == 2 and shape[0] == len(data) and shape[1] >= data.shape[1]:
            past, mask = shape[1] - data.shape[1], run.value(operand)
            if mask is None or not ((mask == 0) | (mask == 1)).all():
                return None, past
            marks_padding = "padding" in name  # as PyTorch's own transformer has it
            return mask[:, past:].astype(bool) != marks_padding, past
    return None, 0


def _given_positions(run: Reader, entry: Event, data: Array) -> Array | None:
    arguments = [each for each in entry.of_role(Role.OUTPUT) if "pos" in each.slot.name and "int" in each.slot.dtype]
    for operand in sorted(arguments, key=lambda each: -len(each.slot.shape)):
        if operand.slot.shape in (data.shape, data.shape[1:], (1, data.shape[1])):
            positions = run.value(operand)
            return None if positions is None else np.broadcast_to(positions, data.shape)
    return None
