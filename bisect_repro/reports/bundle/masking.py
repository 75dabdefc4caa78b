"""What a trimmed capture keeps of the tensors: their values, or only what says nothing of the data."""

import math
import secrets
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from hashlib import blake2b
from itertools import islice

import numpy as np

from bisect_repro.comparison.measure import Gap, measure
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import LOOKS
from bisect_repro.reports.bundle.excerpts import Excerpt
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import Event, Holds, Kind, Operand, Phase, Role
from bisect_repro.trace.layout import Form
from bisect_repro.trace.sketch import BUCKETS
from bisect_repro.trace.trim import Stored

_MAX_BYTES = 7 * 2**20  # for each run
_MAX_VALUE_BYTES = 6 * 2**20
_MAX_MEASURED = 5_000
_DATA = (Kind.ENTRY, Kind.BATCH, Kind.INPUT, Kind.RECORD)
_WITH_VALUES = (*_DATA, *LOOKS, Kind.STATE)


class Values:
    """Keeps digests as they are, and the values nearest to the finding."""

    def __init__(self, runs: Runs, excerpt: Excerpt) -> None:
        self.label: str | None = None
        self._runs = runs
        self._excerpt = excerpt

    def digest(self, digest: int) -> int:
        return digest

    def event(self, side: str, event: Event) -> Event:
        return event

    def stored(self, side: str) -> Iterator[Stored]:
        yield from self._kernels(side)
        left = _MAX_BYTES
        for item in self._tensors(side):
            if item.data.nbytes > left:
                return
            left -= item.data.nbytes
            yield item

    def _tensors(self, side: str) -> Iterator[Stored]:
        run, room = self._runs.side(side), _MAX_VALUE_BYTES
        for event in self._nearest_first(side, *_WITH_VALUES):
            for operand in event.of_role(Role.OUTPUT):
                value = run.value(operand)
                if value is not None and value.nbytes <= room:
                    room -= value.nbytes
                    yield Stored(event.index, operand.position, Form.FULL, value)
                    continue
                rows = run.row_digests(operand) if event.site.kind in _DATA else None
                for form, data in ((Form.SKETCH, run.sketch(operand)), (Form.ROWS, rows)):
                    if data is not None:
                        yield Stored(event.index, operand.position, form, data)

    def _kernels(self, side: str) -> Iterator[Stored]:
        run = self._runs.side(side)
        if not run.has_kernel_names:
            return
        for index in sorted(self._excerpt.events[side]):
            if (names := run.stored(index, 0, Form.KERNELS)) is not None:
                yield Stored(index, 0, Form.KERNELS, names)

    def _nearest_first(self, side: str, *kinds: Kind) -> Iterator[Event]:
        run, focus = self._runs.side(side), self._excerpt.focus.get(side, 0)
        wanted = run.sites_of(*kinds)
        indices = [index for index in sorted(self._excerpt.events[side]) if wanted[run.rows(index, index + 1).sites[0]]]
        # A difference is measured downstream of where it begins.
        return map(run.event, sorted(indices, key=lambda index: max(index - focus, 8 * (focus - index))))


class Masked(Values):
    """Keeps which tensors are equal and how far apart the others are, and nothing else of them.

    The digest of a label or a token can be found by trying them all, and a sketch of a few values is those values.
    So digests are hashed again under a key that is thrown away, and sketches are made up.
    """

    def __init__(self, runs: Runs, excerpt: Excerpt, absolute: bool) -> None:
        super().__init__(runs, excerpt)
        self.label = secrets.token_hex(6)
        self._absolute = absolute
        self._key = secrets.token_bytes(32)
        self._hash = lru_cache(maxsize=2**16)(self._keyed_hash)
        seedings = (event for side in "AB" for event in self._nearest_first(side, Kind.SEED))
        self._seeds = {operand.digest for event in seedings for operand in event.of_role(Role.SCALAR)}
        self._gaps = list(islice(self._measure(), _MAX_MEASURED))

    def digest(self, digest: int) -> int:
        return self._hash(digest)

    def _keyed_hash(self, digest: int) -> int:
        hashed = blake2b(digest.to_bytes(8, "little"), key=self._key, digest_size=8).digest()
        return int.from_bytes(hashed, "little") >> 2  # finite, if it is read as a float

    def event(self, side: str, event: Event) -> Event:
        site = event.site
        prepares_data = site.kind is Kind.OP and site.phase in (Phase.SETUP, Phase.DATA)
        keeps_numbers = not prepares_data or (side, event.index) in self._excerpt.blamed
        return replace(event, operands=tuple(self._operand(operand, keeps_numbers) for operand in event.operands))

    def _operand(self, operand: Operand, keeps_numbers: bool) -> Operand:
        # A drawn seed is recognised by its value. Small numbers are no such seeds, and may be labels.
        is_drawn_seed = operand.digest in self._seeds and operand.digest >= 2**16
        if is_drawn_seed or (keeps_numbers and operand.slot.role is Role.SCALAR):
            return operand
        return Operand(operand.event, operand.position, operand.slot, self._hash(operand.digest), operand.source)

    def _measure(self) -> Iterator[tuple[dict[str, Operand], Gap]]:
        for event in self._nearest_first("A", *_WITH_VALUES):
            partner = self._runs.partner("A", event.index)
            if partner is None or partner not in self._excerpt.events["B"]:
                continue
            pair = self._runs.pair(event.index, partner)
            outputs = pair.of_role(Role.OUTPUT) if pair.differing(Role.OUTPUT) else []
            for operands in outputs:
                # A gradient's error is judged against the largest gradient, whether or not that one differs.
                wanted = operands.differ or operands.a.slot.holds is Holds.GRADIENT
                if wanted and (gap := measure(self._runs, operands)):
                    yield {"A": operands.a, "B": operands.b}, gap

    def _tensors(self, side: str) -> Iterator[Stored]:
        for operands, gap in self._gaps:
            own = operands[side]
            to_scale = self._absolute or own.slot.holds is Holds.GRADIENT
            yield Stored(own.event, own.position, Form.SKETCH, _stand_in(gap, side, to_scale))
        if not self._excerpt.rows:
            return
        for event in self._nearest_first(side, *_DATA):
            for operand in event.of_role(Role.OUTPUT):
                if (rows := self._runs.side(side).row_digests(operand)) is not None:
                    masked = np.array([self._hash(row) for row in rows.tolist()], np.uint64).astype("<u4")
                    yield Stored(event.index, operand.position, Form.ROWS, masked)


def _stand_in(gap: Gap, side: str, to_scale: bool) -> Array:
    """One of two sketches that are as far apart as the real tensors."""
    sketch = np.zeros(BUCKETS, "<f8")
    sketch[0] = (gap.norm if to_scale else 1.0) * (1.0 if side == "A" else 1.0 - gap.relative)
    sketch[1] = math.nan if gap.not_finite == side else 0.0
    return sketch
