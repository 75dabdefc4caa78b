"""Where two compiled programs first differ, by the outlines that their captures hold."""

from typing import Any, NamedTuple

from bisect_repro.trace.events import Event, Stack
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.notes import ProgramOutline
from bisect_repro.trace.reader import Reader


class Equation(NamedTuple):
    op: str
    types: list[str]
    numbers: list[str]  # compiled into it
    arguments: dict[str, Any]
    module: str | None
    phase: str | None
    stack: Stack
    random: bool

    @property
    def makes_a_key(self) -> bool:
        """In an outline, the type of a random key is written `key<...>`."""
        return self.random and any(name.startswith("key") for name in self.types)


class ProgramChange(NamedTuple):
    a: Equation | None  # None where that program has ended
    b: Equation | None
    longer: str  # the run whose program has more equations, or ""

    @property
    def shown(self) -> Equation:
        """Where one program has more work, that is the work."""
        found = (self.b or self.a) if self.longer == "B" else (self.a or self.b)
        assert found is not None
        return found

    def changed_arguments(self) -> list[str]:
        """The names of the arguments that differ, where both programs have an equation here."""
        if self.a is None or self.b is None:
            return []
        a, b = self.a.arguments, self.b.arguments
        return [name for name in a | b if a.get(name) != b.get(name)]


def first_change(a: Reader, call_a: Event, b: Reader, call_b: Event) -> ProgramChange | None:
    first, second = _outline(a, call_a), _outline(b, call_b)
    if not first or not second:
        return None
    longer = "" if len(first) == len(second) else "A" if len(first) > len(second) else "B"
    for position in range(max(len(first), len(second))):
        one, other = (outline[position] if position < len(outline) else None for outline in (first, second))
        if one is None or other is None or one[:4] != other[:4]:
            return ProgramChange(one, other, longer)
    return None


def _outline(run: Reader, call: Event) -> list[Equation]:
    """Empty if it is missing or malformed."""
    digest = call.setting(Fact.PROGRAM)
    outline = next((outline for outline in run.noted.of(ProgramOutline) if outline.digest == digest), None)
    if outline is None:
        return []
    stacks = outline.stacks
    try:
        return [
            Equation(str(op), list(types), list(numbers), dict(arguments), module, phase, stacks[stack], bool(random))
            for op, types, numbers, arguments, module, phase, stack, random in outline.equations
        ]
    except (LookupError, TypeError, ValueError):
        return []
