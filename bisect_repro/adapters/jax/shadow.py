"""Runs a compiled call's equations one by one, beside the real call, and records each.

Returning intermediate values from the real call would change how XLA fuses it, and with that its bits. The shadow's
results are thrown away, so its own rounding is only ever compared with another shadow's.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp

from bisect_repro.adapters.jax import private
from bisect_repro.adapters.jax.arrays import Seen, examine
from bisect_repro.adapters.jax.equations import Body, Equation
from bisect_repro.adapters.jax.observer import Observer, Value
from bisect_repro.adapters.jax.ops import Ops, operand_name, results_of
from bisect_repro.adapters.jax.places import Place
from bisect_repro.adapters.jax.programs import Program
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.hooking.signals import pass_on_if_theirs
from bisect_repro.trace.events import Holds, Kind, Look, Phase, Tag

MAX_EQUATIONS = 100_000  # in one call; beyond it, each turn of a loop is one event
MAX_TURNS = 100_000  # of a while loop, whose test the shadow's own rounding might never meet

_SHADOW = frozenset({Tag.SHADOW})
_compiled_work: "WeakKeyDictionary[Any, Callable[..., list[Any]]]" = WeakKeyDictionary()


class Held(NamedTuple):
    array: Any
    seen: Seen


Operands = Sequence[Held | None]  # None for what only a side effect could have produced


def run_shadow(observer: Observer, program: Program, inputs: Mapping[int, Held], caller: Place) -> None:
    """Its last event lists its results. `inputs` are by position, and their buffers still live."""
    try:
        with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"), jax.debug_key_reuse(False):
            _Shadow(observer, program, inputs, caller).run()
    except Exception as error:  # the real call may yet succeed, or raise the error that the user should see
        pass_on_if_theirs(error)
        reason = str(error).partition("\n")[0][:200]
        observer.recorder.gaps.blind_spot(
            f"Running {program.name} again op by op failed ({type(error).__name__}: {reason})."
        )


class _Shadow:
    def __init__(self, observer: Observer, program: Program, inputs: Mapping[int, Held], caller: Place) -> None:
        self._observer = observer
        self._program = program
        self._caller = caller
        self._ops = Ops(observer, _SHADOW, caller.phase)
        self._left = MAX_EQUATIONS
        self._gradient_names = program.roles.gradient_names()
        count = len(program.body.jaxpr.invars)
        self._arguments = [inputs.get(position) for position in range(count)]
        self._constants = {id(value): inputs.get(count + number) for number, value in enumerate(program.constants)}

    def run(self) -> None:
        observer, roles = self._observer, self._program.roles
        results = self._body(self._program.body, self._arguments)
        pairs = [(port, results[port.position]) for port in roles.results]
        values = [Value(port.name, held.seen, held.array, port.holds) for port, held in pairs if held]
        self._ops.note_crossings([value for value in values if not value.holds], self._caller)
        site = observer.site(Kind.OP, f"the shadow of {self._program.name}", self._caller)
        observer.emit(site._replace(tags=_SHADOW | {Tag.VIEW}), values, ())

    def _body(self, body: Body, operands: Operands) -> list[Held | None]:
        known = dict(zip(body.jaxpr.invars, operands, strict=True))
        known.update(zip(body.jaxpr.constvars, [self._constants[id(value)] for value in body.constants], strict=True))

        def read(atoms: Sequence[Any]) -> list[Held | None]:
            return [
                Held(atom.val, examine(atom.val)) if type(atom) is private.Literal else known[atom] for atom in atoms
            ]

        for equation, finished in zip(body.equations, body.last_reads, strict=True):
            known.update(zip(equation.raw.outvars, self._equation(equation, read(equation.raw.invars)), strict=True))
            for variable in finished:
                del known[variable]
        return read(body.jaxpr.outvars)

    def _equation(self, equation: Equation, operands: Operands) -> list[Held | None]:
        unknown: list[Held | None] = [None] * len(equation.raw.outvars)
        if equation.bodies and equation.primitive != "shard_map":
            control = {"scan": self._scan, "while": self._while, "cond": self._cond}.get(equation.primitive)
            return (control(equation, operands) or unknown) if control else self._body(equation.bodies[0], operands)
        if equation.has_effects:
            if unknown:
                self._observer.recorder.gaps.blind_spot(
                    f"The rerun op by op leaves out {equation.op}, which may have side effects, and what depends on it."
                )
            return unknown
        if equation.bodies:
            self._observer.recorder.gaps.blind_spot("In the rerun op by op, a whole pmap or shard_map is one op.")
        work: Callable[..., Any] = partial(private.evaluate, equation.raw)
        if equation.bodies or equation.primitive == "device_put":  # which, run by itself, may donate its operand
            work = _compiled(equation, work)
        self._note_gradients(equation, operands)
        return self._op(equation.op, equation.place, work, operands, equation) or unknown

    def _op(
        self, op: str, place: Place, work: Callable[..., Any], operands: Operands, equation: Equation | None = None
    ) -> list[Held | None]:
        """Empty if an operand is unknown."""
        inputs = [Value(operand_name(number), held.seen, held.array) for number, held in enumerate(operands) if held]
        if len(inputs) < len(operands):
            return []
        self._left -= 1
        place = place._replace(stack=(*place.stack, *self._caller.stack))
        if not op.endswith(" results"):  # what a loop stacks is mostly saved for the backward pass
            self._ops.note_crossings(inputs, place)
        arrays = work(*[value.array for value in inputs])
        outputs = results_of(self._observer, arrays)
        arguments, scatters = (equation.arguments, equation.races_on_gpus) if equation else ((), False)
        event, derived = self._ops.record(op, place, inputs, outputs, arguments, scatters=scatters)
        for value in outputs:
            value.seen.source, value.seen.derived, value.seen.place = event, derived, place
        return [Held(value.array, value.seen) for value in outputs]

    def _note_gradients(self, equation: Equation, operands: Operands) -> None:
        """A parameter's gradient never leaves a compiled step, but it does leave the backward pass."""
        for number, held in enumerate(operands):
            name = self._gradient_names.get((equation, number))
            if name and held:
                place = self._caller._replace(phase=Phase.BACKWARD)
                site = self._observer.site(Kind.STATE, Look.GRADIENTS, place)._replace(tags=_SHADOW)
                self._observer.look(site, [Value(name, held.seen, held.array, Holds.GRADIENT)], Keep.VALUES)

    def _turn(self, equation: Equation, body: Body, operands: Operands) -> list[Held | None]:
        if self._left > 0 or equation.has_effects or None in operands:
            return self._body(body, operands)
        self._observer.recorder.gaps.blind_spot(
            f"After {MAX_EQUATIONS:,} equations of one call, its rerun records each turn of a loop as one op."
        )
        work = _compiled(body, partial(private.evaluate_jaxpr, body.closed))
        return self._op(f"a turn of {equation.op}", equation.place, work, operands)

    def _scan(self, equation: Equation, operands: Operands) -> list[Held | None]:
        params, place = equation.raw.params, equation.place
        fixed, carried, length = params["num_consts"], params["num_carry"], params["length"]
        carry, sequences = list(operands[fixed : fixed + carried]), operands[fixed + carried :]
        rows = []
        turns = reversed(range(length)) if params["reverse"] else range(length)
        for index in turns:
            position = Held(index, examine(index))
            items = self._op("lax.scan slice", place, _items_at, [position, *sequences]) if sequences else []
            results = self._turn(
                equation, equation.bodies[0], [*operands[:fixed], *carry, *(items or [None] * len(sequences))]
            )
            carry = results[:carried]
            rows.append(results[carried:])
        columns = zip(*(reversed(rows) if params["reverse"] else rows), strict=True)
        stacked = [(self._op("lax.scan results", place, _stacked, column) or [None])[0] for column in columns]
        return carry + stacked if length else []

    def _while(self, equation: Equation, operands: Operands) -> list[Held | None]:
        tested, fixed = equation.raw.params["cond_nconsts"], equation.raw.params["body_nconsts"]
        test, body = equation.bodies
        carry = list(operands[tested + fixed :])
        if test.jaxpr.outvars[0].aval.shape:  # under vmap, each row stops at its own turn
            work = partial(private.evaluate, equation.raw)
            return [] if equation.has_effects else self._op(equation.op, equation.place, work, operands)
        for _ in range(MAX_TURNS):
            goes_on = self._turn(equation, test, [*operands[:tested], *carry])[0]
            if goes_on is None:
                return []
            if not goes_on.array:
                return carry
            carry = self._turn(equation, body, [*operands[tested : tested + fixed], *carry])
        self._observer.recorder.gaps.blind_spot(
            f"The rerun op by op gave up on a while loop after {MAX_TURNS:,} turns."
        )
        return []

    def _cond(self, equation: Equation, operands: Operands) -> list[Held | None]:
        index, *rest = operands
        if index is None:
            return []
        # The choice is no operand of the branch's ops, so this event is what ties their results to it.
        chosen = self._body(equation.bodies[min(max(int(index.array), 0), len(equation.bodies) - 1)], rest)
        return self._op("lax.cond results", equation.place, lambda _, *results: results, [index, *chosen]) or chosen


def _compiled(owner: Equation | Body, work: Callable[..., Any]) -> Callable[..., Any]:
    if owner not in _compiled_work:
        _compiled_work[owner] = jax.jit(lambda *operands: work(*operands))
    return _compiled_work[owner]


@jax.jit
def _items_at(index: int, *sequences: Any) -> list[Any]:
    return [jax.lax.dynamic_index_in_dim(sequence, index, keepdims=False) for sequence in sequences]


def _stacked(*items: Any) -> list[Any]:
    return [jnp.stack(items)]
