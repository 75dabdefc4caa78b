"""One event of each run, and the ways in which they differ."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import Event, Kind, Note, Operand, Role, Setting, Tag, bare_path

_READABLE = (Note.NONE, Note.PERMUTED)


class Operands(NamedTuple):
    a: Operand
    b: Operand

    @property
    def comparable(self) -> bool:
        a, b = self.a.slot, self.b.slot
        same_order = a.note is not Note.PERMUTED or a.strides == b.strides
        return a.note is b.note and a.note in _READABLE and a.digest == b.digest and same_order

    @property
    def differ(self) -> bool:
        """True only where the captures show it. Unread memory differs from nothing."""
        if (self.a.slot.shape, self.a.slot.dtype) != (self.b.slot.shape, self.b.slot.dtype):
            return self.a.slot.role is not Role.SCALAR or self.a.number != self.b.number
        is_in_other_order = bool(self.a.axes or self.b.axes)  # than was digested, so equal digests show nothing
        return self.comparable and (is_in_other_order or self.a.digest != self.b.digest)

    @property
    def name(self) -> str:
        return self.a.slot.name


@dataclass(frozen=True)
class Pair:
    a: Event
    b: Event

    @property
    def kind(self) -> Kind:
        return self.a.site.kind

    @property
    def only_locates(self) -> bool:
        """Whether a difference here counts only if the results show one too, as inside a compiled call."""
        return Tag.SHADOW in self.a.site.tags or Tag.SHADOW in self.b.site.tags

    @cached_property
    def operands(self) -> list[Operands]:
        others = {_key(operand): operand for operand in self.b.operands}
        return [Operands(own, others[_key(own)]) for own in self.a.operands if _key(own) in others]

    def of_role(self, role: Role) -> list[Operands]:
        return [operands for operands in self.operands if operands.a.slot.role is role]

    def differing(self, role: Role) -> list[Operands]:
        return [operands for operands in self.of_role(role) if operands.differ]

    @property
    def draws_differ(self) -> bool:
        """A generator's state differs, or was found to have moved by different amounts."""
        return bool(self.differing(Role.GENERATOR) or (Tag.POLLED in self.a.site.tags and self.differing(Role.SCALAR)))

    def unmatched(self, role: Role) -> list[tuple[str, Operand]]:
        """The operands that only one run has, each with that run's letter."""
        shared = {_key(operands.a) for operands in self.operands}
        sides = (("A", self.a), ("B", self.b))
        return [
            (side, operand) for side, event in sides for operand in event.of_role(role) if _key(operand) not in shared
        ]

    def differing_arguments(self) -> list[tuple[str, Setting, Setting]]:
        """Arguments other than tensors, as name and both values. An argument that was left out reads None."""
        a, b = _arguments(self.a), _arguments(self.b)
        return [(name, a.get(name), b.get(name)) for name in a | b if not _same(a.get(name), b.get(name))]

    def differing_setting(self, name: str) -> tuple[Setting, Setting] | None:
        values = self.a.setting(name), self.b.setting(name)
        return values if values[0] != values[1] and None not in values else None


def part_of(operand: Operand, values: Array) -> Operand:
    """Some of a tensor's values, as a tensor. Two parts have one digest only if they have the same bits."""
    slot = operand.slot._replace(shape=values.shape, strides=(), digest="")
    return replace(operand, slot=slot, digest=xxh3_64_intdigest(values.tobytes()), axes=(), part=values)


def locating(pair: Pair) -> Pair:
    """The same pair, for which a difference counts only if one in the results follows it."""
    site = pair.a.site
    return Pair(replace(pair.a, site=site._replace(tags=site.tags | {Tag.SHADOW})), pair.b)


def deciding(pair: Pair) -> Pair:
    """The same pair, for which a difference counts though it was seen in a shadow run."""
    a, b = (replace(each, site=each.site._replace(tags=each.site.tags - {Tag.SHADOW})) for each in (pair.a, pair.b))
    return Pair(a, b)


def _key(operand: Operand) -> tuple[Role, str | None]:
    return operand.slot.role, "" if operand.slot.role is Role.GENERATOR else bare_path(operand.slot.name)


def _arguments(event: Event) -> dict[str, Setting]:
    return dict(event.site.arguments) | {operand.slot.name: operand.number for operand in event.of_role(Role.SCALAR)}


def _same(a: Setting, b: Setting) -> bool:
    return a == b or (a != a and b != b)
