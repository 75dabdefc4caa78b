"""Follows a program's inputs to its results, without running it."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from bisect_repro.adapters.jax import catalog, private
from bisect_repro.adapters.jax.equations import Body, Equation
from bisect_repro.trace.events import Phase

_MAKES_KEYS = (catalog.SEEDING, "jax.random.fold_in", "lax.random_wrap")
_LOOP_ROUNDS = 4


class Flow(NamedTuple):
    """How one value comes about. Sets of inputs are bit masks."""

    depends_on: int = 0
    version_of: int = 0  # the inputs of which it may be an adjusted copy
    has_gradient: bool = False  # a backward pass went into it
    optimized: bool = False  # Optax computed it
    applied: bool = False  # it is a parameter to which Optax added an update
    differentiated: bool = False  # it was computed in the forward pass of `jax.grad`
    backward: bool = False  # it was computed in the backward pass
    gradients: int = 0  # of `Dataflow.gradient_reads`, those that went into it value by value


def _either(flows: Sequence[Flow]) -> Flow:
    return Flow._make(reduce(or_, column) for column in zip(*flows, strict=True)) if flows else Flow()


def members(mask: int) -> list[int]:
    return [position for position, bit in enumerate(reversed(f"{mask:b}")) if bit == "1"]


class Dataflow:
    def __init__(self, body: Body, constants: Sequence[Any]) -> None:
        """The inputs are the arguments, and then the constants."""
        self.differentiated_inputs = 0  # those that a differentiated function reads
        self.key_inputs = 0  # those that are made into keys
        self.effect_inputs = 0  # those that a callback or a write to a reference can see
        # Where values leave the backward pass: an equation and the position of its operand, each with its bit.
        self.gradient_reads: dict[tuple[Equation, int], int] = {}
        arguments = len(body.jaxpr.invars)
        self._constants = {id(value): 1 << (arguments + number) for number, value in enumerate(constants)}
        self.results = self._body(body, [Flow(1 << number, 1 << number) for number in range(arguments)])

    def _body(self, body: Body, operands: Sequence[Flow]) -> list[Flow]:
        known = dict(zip(body.jaxpr.invars, operands, strict=True))
        for variable, value in zip(body.jaxpr.constvars, body.constants, strict=True):
            known[variable] = Flow(self._constants[id(value)])

        def read(atoms: Sequence[Any]) -> list[Flow]:
            return [Flow() if type(atom) is private.Literal else known[atom] for atom in atoms]

        for equation in body.equations:
            known.update(zip(equation.raw.outvars, self._equation(equation, read(equation.raw.invars)), strict=True))
        return read(body.jaxpr.outvars)

    def _equation(self, equation: Equation, operands: list[Flow]) -> list[Flow]:
        bodies, params = equation.bodies, equation.raw.params
        if not bodies:
            return self._single(equation, operands)
        if equation.primitive == "scan":
            return self._loop(bodies[0], operands, params["num_consts"], params["num_carry"])
        if equation.primitive == "while":
            tested, fixed = params["cond_nconsts"], params["body_nconsts"]
            results = self._loop(bodies[1], operands[tested:], fixed, len(equation.raw.outvars))
            return _decided_by(self._body(bodies[0], operands[:tested] + results)[0], results)
        if equation.primitive == "cond":
            branches = [self._body(body, operands[1:]) for body in bodies]
            return _decided_by(operands[0], [_either(flows) for flows in zip(*branches, strict=True)])
        return self._body(bodies[0], operands)

    def _loop(self, body: Body, operands: list[Flow], start: int, carried: int) -> list[Flow]:
        """Goes round until what each carried value depends on stops growing."""
        operands, carry = list(operands), slice(start, start + carried)
        for _ in range(_LOOP_ROUNDS):
            results = self._body(body, operands)
            grown = [_either(flows) for flows in zip(operands[carry], results, strict=False)]
            if grown == operands[carry]:
                return grown + results[carried:]
            operands[carry] = grown
        return _decided_by(_either(operands), operands[carry] + results[carried:])

    def _single(self, equation: Equation, operands: list[Flow]) -> list[Flow]:
        place, merged, raw = equation.place, _either(operands), equation.raw
        if place.differentiated:
            self.differentiated_inputs |= merged.version_of
        if equation.op in _MAKES_KEYS:
            self.key_inputs |= merged.version_of
        if equation.has_effects:
            self.effect_inputs |= merged.depends_on
        backward, name = place.phase is Phase.BACKWARD, catalog.short(equation.op)
        adjusted = Flow()
        if name in catalog.ADJUSTING and not backward:
            size = _size(raw.outvars[0])
            whole = [flow for flow, atom in zip(operands, raw.invars, strict=True) if _size(atom) == size]
            adjusted = _either(whole[:1] if place.applies_update or name.startswith("sub") else whole)
        result = Flow(
            merged.depends_on | (self.effect_inputs if equation.has_effects else 0),
            adjusted.version_of,
            merged.has_gradient or backward,
            place.phase is Phase.OPTIMIZER or adjusted.optimized,
            place.applies_update or (adjusted.applied and name not in ("add", "sub")),
            place.differentiated and not backward,
            backward,
            0 if place.differentiated or backward else self._gradients(equation, operands),
        )
        return [result] * len(raw.outvars)

    def _gradients(self, equation: Equation, operands: list[Flow]) -> int:
        reads, found = self.gradient_reads, 0
        for number, (flow, atom) in enumerate(zip(operands, equation.raw.invars, strict=True)):
            if equation.raw.outvars and _size(atom) == _size(equation.raw.outvars[0]):
                found |= reads.setdefault((equation, number), 1 << len(reads)) if flow.backward else flow.gradients
        return found


def _decided_by(condition: Flow, flows: list[Flow]) -> list[Flow]:
    return [flow._replace(depends_on=flow.depends_on | condition.depends_on) for flow in flows]


def _size(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))
