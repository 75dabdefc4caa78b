"""Which tensors keep their values, and which only a sketch."""

from enum import Enum, auto

from bisect_repro.recording.core.sketches import Sketches
from bisect_repro.trace.arrays import Array, row_digests
from bisect_repro.trace.layout import Form
from bisect_repro.trace.sketch import BUCKETS
from bisect_repro.trace.writer import Writer

_SKETCH_BYTES = BUCKETS * 8
_MAX_ENTRY_BYTES = 2**22
_MAX_SPARED_BYTES = 2**18


class Keep(Enum):
    NOTHING = auto()
    SKETCH = auto()
    VALUES = auto()  # within the budget, else a sketch
    INNER = auto()  # as VALUES, for a tensor inside a model. In a long run most steps keep nothing of it
    BATCH = auto()  # as VALUES, and beyond the budget a digest of each row too
    GRAFT = auto()  # as VALUES, but first from the budget for grafts
    ENTRY = auto()  # may be data or may be a checkpoint, which must not use up the budget


class ValueKeeper:
    def __init__(self, writer: Writer, budget: int, budget_for_grafts: int = 0) -> None:
        self._writer = writer
        self.sketches = Sketches(writer)
        self.is_spent = False  # values have been refused
        self._left = budget
        self._left_for_grafts = budget_for_grafts
        self._left_for_entries = budget // 8
        self._spare_for_batches = budget // 16  # tokens and masks say which rows two runs share

    def forms(self, size: int, what: Keep) -> tuple[Form, ...]:
        """What to store of a tensor of this size. Its values are charged to the budget."""
        if what is Keep.GRAFT and size <= self._left_for_grafts:
            self._left_for_grafts -= size
            return (Form.FULL,)
        if size <= _SKETCH_BYTES or (size <= self._left and self._spend(size, what)):
            return (Form.FULL,)
        self.is_spent |= what is Keep.VALUES
        if what is Keep.BATCH and size <= min(self._spare_for_batches, _MAX_SPARED_BYTES):
            self._spare_for_batches -= size
            return (Form.FULL,)
        if what is Keep.ENTRY:
            return (Form.ROWS,) if size <= _MAX_ENTRY_BYTES else ()
        return (Form.SKETCH, Form.ROWS) if what is Keep.BATCH else (Form.SKETCH,)

    def keep(self, event: int, position: int, array: Array, what: Keep, digest: int) -> tuple[Form, ...]:
        forms = self.forms(array.nbytes, what)
        for form in forms:
            self.store(event, position, array, form, digest)
        return forms

    def store(self, event: int, position: int, array: Array | None, form: Form, digest: int = 0) -> None:
        if array is None:
            return
        if form is Form.SKETCH:
            self.sketches.add(event, position, array, digest)
        elif form in (Form.FULL, Form.FOLD):  # a fold comes ready-made
            self._writer.keep(event, position, form, array)
        elif (digests := row_digests(array)) is not None:
            self._writer.keep(event, position, form, digests)

    def _spend(self, size: int, what: Keep) -> bool:
        if what is Keep.SKETCH:
            return False
        if what is Keep.ENTRY:
            if size > min(self._left_for_entries, _MAX_ENTRY_BYTES):
                return False
            self._left_for_entries -= size
        self._left -= size
        return True
