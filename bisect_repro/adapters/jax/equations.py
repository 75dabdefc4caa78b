"""A jaxpr as a tree of equations, each with its name, layer and source line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bisect_repro.adapters.jax import catalog, places, private
from bisect_repro.adapters.jax.places import Place
from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.trace.events import Settings

# For each primitive that runs other jaxprs, the parameters that hold them.
_BODIES = {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}


@dataclass(eq=False)
class Equation:
    raw: Any
    op: str
    place: Place
    bodies: list["Body"]

    @property
    def primitive(self) -> str:
        return str(self.raw.primitive.name)

    @cached_property
    def arguments(self) -> Settings:
        return catalog.arguments_of(sorted(self.raw.params.items()))

    @cached_property
    def has_effects(self) -> bool:
        return private.has_effects(self.raw)

    @cached_property
    def parts(self) -> list[Any]:
        """Its own raw equation, and those beneath it if it is taken as one op, as `jnp.take` is."""
        return [self.raw, *(() if self.bodies else private.equations_within(self.raw))]

    @cached_property
    def races_on_gpus(self) -> bool:
        return any(catalog.races_on_gpus(part.primitive.name) for part in self.parts)


@dataclass(eq=False)
class Body:
    closed: Any
    jaxpr: Any
    constants: Sequence[Any]
    equations: list[Equation]

    def walk(self) -> Iterator[Equation]:
        for equation in self.equations:
            yield equation
            for body in equation.bodies:
                yield from body.walk()

    @cached_property
    def last_reads(self) -> list[list[Any]]:
        """For each equation, the variables that nothing after it needs."""
        last = {}
        for number, equation in enumerate(self.equations):
            atoms = (*equation.raw.invars, *equation.raw.outvars)
            last.update({atom: number for atom in atoms if type(atom) is not private.Literal})
        kept = {atom for atom in self.jaxpr.outvars if type(atom) is not private.Literal}
        finished: list[list[Any]] = [[] for _ in self.equations]
        for variable in last.keys() - kept:
            finished[last[variable]].append(variable)
        return finished

    def all_constants(self) -> list[Any]:
        bodies = [self, *(body for equation in self.walk() for body in equation.bodies)]
        return list({id(value): value for body in bodies for value in body.constants}.values())


def read_body(closed: Any, outer: Place, stacks: Stacks) -> Body:
    jaxpr, constants = private.opened(closed)
    return Body(closed, jaxpr, constants, [_read(raw, outer, stacks) for raw in jaxpr.eqns])


def _read(raw: Any, outer: Place, stacks: Stacks) -> Equation:
    name, place = raw.primitive.name, places.of_equation(raw, outer, stacks)
    held = [raw.params[key] for key in _BODIES.get(name, ())]
    jaxprs = [jaxpr for entry in held for jaxpr in (entry if isinstance(entry, tuple) else [entry])]
    if name in ("jit", "custom_jvp_call"):
        source = private.source_of_jaxpr(jaxprs[0])
        # JAX's own functions are traced once and shared, so the lines inside them are those of another call.
        if catalog.is_part_of_jax(source):
            return Equation(raw, catalog.function_name(raw.params.get("name") or source.split()[0], source), place, [])
    bodies = [read_body(jaxpr, place, stacks) for jaxpr in jaxprs]
    return Equation(raw, catalog.primitive_name(name), place, bodies)
