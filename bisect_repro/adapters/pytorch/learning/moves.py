"""What one recorded call of an op teaches about the next calls at its site."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bisect_repro.adapters.pytorch.memory.layouts import PLAIN, Spec
from bisect_repro.adapters.pytorch.ops.any_op import Visit
from bisect_repro.adapters.pytorch.ops.catalog import Use
from bisect_repro.adapters.pytorch.ops.op_sites import OUTPUTS, is_option
from bisect_repro.trace.events import Note

_NUMBERS = frozenset({int, float})
_RESULTS = PLAIN | _NUMBERS | {type(None)}
_READABLE = (Note.NONE, Note.PERMUTED, Note.IGNORED)


class IrregularError(Exception):
    """A call has an unusual tensor or argument, so that no move can stand for it."""


class Move:
    """An op at one site, with the function that checks and records a call of it."""

    __slots__ = ("follow", "follower", "info", "input_key", "op", "phase", "tracked")

    follow: Callable[..., Any]

    def __init__(self, visit: Visit) -> None:
        self.op, self.info, self.tracked = visit.op, visit.info, visit.tracked
        self.phase = visit.known.site.phase
        self.input_key = visit.key[: visit.key.index(OUTPUTS)]
        self.follower: Move | None = None  # the move that last came after it


class Operand(NamedTuple):
    """A tensor or a number that has a slot in the op's event."""

    number: int  # among the values
    name: str
    spec: Spec | None  # None for a number
    use: Use | None = None  # None for a result


class Lesson:
    """One call, taken apart. Its values are its arguments, then the items of its lists, and then its results."""

    def __init__(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.visit, self.result = visit, result
        self.values = [*args, *kwargs.values()]
        self.positional, self.keywords = len(args), tuple(kwargs)
        self.options: list[int] = []
        self.lists: dict[int, range] = {}  # the numbers of each one's items
        self._pieces = (piece for piece in visit.key[1::2] if type(piece) not in (str, type(None)))
        self.inputs = list(self._inputs(visit.info.named(args, kwargs)))
        self.targets = [each for each in self.inputs if each.spec and each.use in (Use.UPDATE, Use.OVERWRITE)]
        self.is_sequence = type(result) in (tuple, list)
        self.results = self._add(result if self.is_sequence else [result])
        self.outputs = list(self._outputs())

    def _add(self, values: list[Any]) -> range:
        self.values += values
        return range(len(self.values) - len(values), len(self.values))

    def _inputs(self, arguments: dict[str, Any]) -> Iterator[Operand]:
        for number, (name, value) in enumerate(arguments.items()):
            use = self.visit.info.uses[name]
            if is_option(value):
                self.options.append(number)
            elif type(value) is list:
                self.lists[number] = self._add(value)
                for position, item in enumerate(self.lists[number]):
                    if self.values[item] is not None:
                        yield Operand(item, f"{name}.{position}", self._spec_of(item), use)
            else:
                yield Operand(number, name, self._spec_of(number), use)

    def _outputs(self) -> Iterator[Operand]:
        for target in self.targets:
            yield target._replace(spec=self._spec_of(target.number))
        written = {id(self.values[target.number]) for target in self.targets}
        for number in self.results:
            value = self.values[number]
            if type(value) not in _RESULTS:
                raise IrregularError
            if value is not None and id(value) not in written:
                yield Operand(number, "result", self._spec_of(number))

    def _spec_of(self, number: int) -> Spec | None:
        """The next spec in the site's key, which is that of this value if it is an ordinary tensor."""
        kind, spec = type(self.values[number]), next(self._pieces, None)
        if kind in _NUMBERS:
            return None
        if kind not in PLAIN or spec is None or spec[0].strides is None or spec[1] not in _READABLE:
            raise IrregularError
        return spec  # type: ignore[no-any-return]
