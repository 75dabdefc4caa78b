"""Works out which of a program's inputs and results are parameters, state, keys, gradients and the loss."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from bisect_repro.adapters.jax import private
from bisect_repro.adapters.jax.dataflow import Dataflow, Flow, members
from bisect_repro.adapters.jax.equations import Body, Equation
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import Holds

STATE = (Holds.PARAMETER, Holds.BUFFER, Holds.OPTIMIZER, Holds.ATTRIBUTE)

_COLLECTIONS = {"params": Holds.PARAMETER, "batch_stats": Holds.BUFFER}


class Known(NamedTuple):
    """What something other than the program says about an argument."""

    name: str
    holds: Holds
    awaits_update: bool = False  # its gradient has just been computed


@dataclass
class Port:
    """One input or result of a program."""

    position: int
    path: str
    aval: Any
    name: str
    holds: Holds = Holds.NOTHING
    of_model: bool = False  # it feeds the model, or is computed from it
    is_constant: bool = False


def dotted(path: str) -> str:
    """`params['Dense_0'][1].kernel` as `params.Dense_0.1.kernel`."""
    return ".".join(re.findall(r"[^\[\]'.]+", path.replace("<flat index ", "").replace(">", ""))).removesuffix(".value")


def state_name(path: str) -> str:
    """A parameter's name starts at the model, wherever the script keeps the tree."""
    parts = path.split(".")
    starts = [depth + 1 for depth, part in enumerate(parts[:-1]) if part in _COLLECTIONS]
    name = ".".join(parts[max(starts, default=0) :])
    return path if name[:1].isdigit() else name


def unique(names: Sequence[str], fallbacks: Sequence[str]) -> list[str]:
    counts = Counter(names)
    return [name if name and counts[name] == 1 else other for name, other in zip(names, fallbacks, strict=True)]


class Roles:
    def __init__(self, body: Body, constants: Sequence[Any], known: Mapping[int, Known], paths: Sequence[str]) -> None:
        jaxpr, self._known = body.jaxpr, known
        self._dataflow = Dataflow(body, constants)
        self._flows = self._dataflow.results
        argument_paths, result_paths = private.paths_of(body.closed, paths)
        self._inputs = _ports(argument_paths, jaxpr.invars, "argument") + _constant_ports(constants, len(jaxpr.invars))
        positions = {variable: position for position, variable in enumerate(jaxpr.invars)}
        self.passed_through = {
            number: positions[atom]
            for number, atom in enumerate(jaxpr.outvars)
            if type(atom) is not private.Literal and atom in positions
        }
        ports = _ports(result_paths, jaxpr.outvars, "result")
        self.results = [port for port in ports if port.position not in self.passed_through]
        self._taken: set[int] = set()
        self._renewed: list[tuple[Port, Port]] = []
        # An input that no result depends on can differ freely, and must not be blamed.
        used = self._sources_of(self.results) | self._dataflow.effect_inputs
        self.inputs = [self._inputs[position] for position in members(used)]
        self._used = used
        self._find_parameters()
        self.updates = bool(self._renewed)
        self.differentiates = any(flow.has_gradient for flow in self._flows)
        self._find_gradients()
        has_layers = any(equation.place.model for equation in body.walk())
        self.has_forward = has_layers or self.differentiates or not self.updates
        self._take_known(has_layers)
        self.runs_model = any(port.holds is Holds.PARAMETER for port in self.inputs)
        self._find_keys()
        if self.runs_model:
            self._find_other_state()
            self._mark_model()
        self._name()
        self.loss = self._find_loss()

    def _sources_of(self, results: Sequence[Port]) -> int:
        return reduce(or_, (self._flows[port.position].depends_on for port in results), 0)

    def _match(self, result: Port, candidates: int) -> Port | None:
        """Of the inputs that could be this result's earlier value, the one whose path ends most like its own."""
        free = [self._inputs[position] for position in members(candidates & self._used) if position not in self._taken]
        alike = [port for port in free if _form(port) == _form(result)]
        best = max(alike, key=lambda port: _common_ending(port.path, result.path), default=None)
        if best:
            self._taken.add(best.position)
        return best

    def _renew(self, candidates: Callable[[Flow], int], holds: Callable[[Port, Flow], Holds]) -> None:
        for result in self.results:
            flow = self._flows[result.position]
            if not result.holds and (before := self._match(result, flow.version_of & candidates(flow))):
                before.holds = result.holds = before.holds or holds(result, flow)
                self._renewed.append((before, result))

    def _find_parameters(self) -> None:
        """Optax says what it updates. By hand, a parameter is differentiated and then adjusted by its gradient."""
        waiting = sum(1 << position for position, known in self._known.items() if known.awaits_update)
        differentiated = self._dataflow.differentiated_inputs
        if any(flow.applied for flow in self._flows):
            self._renew(lambda flow: -flow.applied, lambda *_: Holds.PARAMETER)
        elif any(flow.has_gradient for flow in self._flows):
            self._renew(lambda flow: differentiated * (flow.has_gradient and not flow.optimized), _parameter)
        elif not any(flow.optimized for flow in self._flows):
            self._renew(lambda flow: waiting * (flow.depends_on.bit_count() > 1), _parameter)

    def _find_gradients(self) -> None:
        if not self.differentiates or self.updates:
            return
        for result in self.results:
            flow = self._flows[result.position]
            if flow.has_gradient and not flow.optimized and is_inexact(_form(result)[0]):
                parameter = self._match(result, self._dataflow.differentiated_inputs)
                if parameter:
                    parameter.holds, result.holds = Holds.PARAMETER, Holds.GRADIENT
                    self._renewed.append((parameter, result))

    def _take_known(self, has_layers: bool) -> None:
        for port in self._inputs:
            named = [_COLLECTIONS[part] for part in port.path.split(".") if part in _COLLECTIONS]
            if known := self._known.get(port.position):
                port.name, port.holds = known.name, port.holds or known.holds
            elif named and has_layers and not port.holds and not self._is_renewed_by_optimizer(port):
                port.holds = named[-1]

    def _is_renewed_by_optimizer(self, port: Port) -> bool:
        """Moments have the paths of their parameters."""
        return self.differentiates and not self._dataflow.differentiated_inputs >> port.position & 1

    def _find_keys(self) -> None:
        for position in members(self._dataflow.key_inputs):
            self._inputs[position].holds = self._inputs[position].holds or Holds.KEY

    def _find_other_state(self) -> None:
        state = sum(1 << port.position for port in self.inputs if port.holds is not Holds.PARAMETER)
        self._renew(lambda flow: state, _other_state)

    def _mark_model(self) -> None:
        parameters = sum(1 << port.position for port in self.inputs if port.holds is Holds.PARAMETER)
        for port in self.results:
            port.of_model = bool(self._flows[port.position].depends_on & parameters)
        for position in members(self._sources_of([port for port in self.results if port.of_model])):
            self._inputs[position].of_model = True

    def _name(self) -> None:
        for port in self.inputs:
            if port.holds in (Holds.PARAMETER, Holds.BUFFER) and port.position not in self._known:
                port.name = state_name(port.path)
        _make_unique(self.inputs)
        for before, result in self._renewed:
            result.name = before.name
        _make_unique(self.results)

    def gradient_names(self) -> dict[tuple[Equation, int], str]:
        """The operands at which each updated parameter's gradient is first read."""
        reads = list(self._dataflow.gradient_reads)
        found = [(port, self._flows[port.position].gradients) for port in self.results if port.holds is Holds.PARAMETER]
        return {reads[members(gradients)[0]]: port.name for port, gradients in found if gradients}

    def _find_loss(self) -> Port | None:
        numbers = [
            port
            for port in self.results
            if port.of_model and not port.holds and is_inexact(_form(port)[0]) and not _form(port)[1]
        ]
        named = [port for port in numbers if "loss" in port.name.lower()]
        computed = [port for port in numbers if self._flows[port.position].differentiated]
        return next(iter(named + computed), None) if self.differentiates else None


def _parameter(*_: object) -> Holds:
    return Holds.PARAMETER


def _other_state(result: Port, flow: Flow) -> Holds:
    if flow.optimized or flow.has_gradient:
        return Holds.OPTIMIZER
    return Holds.BUFFER if _form(result)[1] else Holds.ATTRIBUTE


def _ports(paths: Sequence[str], atoms: Sequence[Any], what: str) -> list[Port]:
    names = unique([dotted(path) for path in paths], [f"{what} {number}" for number in range(len(paths))])
    return [Port(number, name, atom.aval, name) for number, (name, atom) in enumerate(zip(names, atoms, strict=True))]


def _constant_ports(constants: Sequence[Any], start: int) -> list[Port]:
    """Named by their type, so that one more constant in one run does not rename the others."""
    ports, counts = [], Counter[str]()
    for position, value in enumerate(constants, start):
        kind = f"{getattr(value, 'dtype', type(value).__name__)}{list(getattr(value, 'shape', ()))}"
        counts[kind] += 1
        name = f"closed-over {kind}" + (f" number {counts[kind]}" if counts[kind] > 1 else "")
        ports.append(Port(position, name, value, name, is_constant=True))
    return ports


def _make_unique(ports: list[Port]) -> None:
    for port, name in zip(ports, unique([port.name for port in ports], [port.path for port in ports]), strict=True):
        port.name = name


def _form(port: Port) -> tuple[str, tuple[int, ...]]:
    return str(getattr(port.aval, "dtype", "")), tuple(getattr(port.aval, "shape", ()))


def _common_ending(first: str, second: str) -> int:
    pairs = zip(reversed(first.split(".")), reversed(second.split(".")), strict=False)
    return next((length for length, (one, other) in enumerate(pairs) if one != other), first.count(".") + 1)
