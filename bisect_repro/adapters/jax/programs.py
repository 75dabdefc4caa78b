"""One compiled program, and the outline by which a reader can tell how two programs differ."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from bisect_repro.adapters.jax import catalog, private
from bisect_repro.adapters.jax.arrays import Seen
from bisect_repro.adapters.jax.equations import Equation, read_body
from bisect_repro.adapters.jax.places import Place
from bisect_repro.adapters.jax.roles import Known, Roles
from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.trace.events import Settings, Stack, Tag
from bisect_repro.trace.notes import ProgramOutline

_MAX_OUTLINE = 20_000

# An op, the type of its result, the numbers compiled into it, and its other arguments.
Description = tuple[str, list[str], list[str], dict[str, Any]]


class Program:
    def __init__(
        self,
        name: str,
        traced: private.Traced,
        place: Place,
        stacks: Stacks,
        known: Mapping[int, Known],
        static: Settings = (),
    ) -> None:
        self.name = name
        self.static = static
        self.donates: bool | None = None  # known after its first call
        self.hoisted = list(traced.hoisted)
        self.body = read_body(traced.jaxpr, place._replace(stack=()), stacks)
        self.constants = self.body.all_constants()
        self.seen_constants: dict[int, Seen] = {}  # NumPy arrays are compiled in as they were at the first call
        shifted = {position + len(self.hoisted): entry for position, entry in known.items()}
        self.roles = Roles(self.body, self.constants, shifted, traced.argument_paths)
        equations = list(self.body.walk())
        self.model = next((equation.place.model for equation in equations if equation.place.model), None)
        self.draws = any(Tag.RANDOM in catalog.tags_of(equation.op) for equation in equations)
        self.races_on_gpus = any(equation.races_on_gpus for equation in equations)
        self._parts = [(equation, part) for equation in equations for part in equation.parts]
        self.holds = frozenset().union(*(catalog.tags_of(part.primitive.name) for _, part in self._parts))
        self.calls_back = any(part.primitive.name.endswith("callback") and part.outvars for _, part in self._parts)

    @cached_property
    def _descriptions(self) -> list[Description]:
        return [_describe(equation, part) for equation, part in self._parts]

    @cached_property
    def digest(self) -> str:
        return xxh3_64_hexdigest(json.dumps(self._descriptions).encode())

    def outline(self) -> ProgramOutline:
        stacks: dict[Stack, int] = {}
        rows = [
            [
                *description,
                equation.place.module,
                equation.place.phase,
                stacks.setdefault(equation.place.stack, len(stacks)),
                Tag.RANDOM in catalog.tags_of(equation.op),
            ]
            for description, (equation, _) in zip(self._descriptions[:_MAX_OUTLINE], self._parts, strict=False)
        ]
        return ProgramOutline(self.digest, list(stacks), rows)


def _describe(equation: Equation, part: Any) -> Description:
    types = [str(getattr(variable.aval, "dtype", "")) for variable in part.outvars[:1]]
    numbers = [_number(atom) for atom in part.invars if type(atom) is private.Literal]
    beneath = {} if part is equation.raw else {"primitive": part.primitive.name}
    return equation.op, types, numbers, beneath | dict(catalog.arguments_of(sorted(part.params.items())))


def _number(literal: Any) -> str:
    """In the fewest digits that its type needs, which are those that the user wrote."""
    return "an array" if literal.aval.shape else str(np.asarray(literal.val).astype(literal.aval.dtype)[()])
