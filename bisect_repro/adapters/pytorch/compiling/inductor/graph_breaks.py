"""Records the ops that run eagerly between the graphs of a compiled call, each as one more kernel of that call."""

from types import FrameType
from typing import Any

import torch

from bisect_repro.adapters.pytorch import settings
from bisect_repro.adapters.pytorch.chance.generators import generator_of, state_of
from bisect_repro.adapters.pytorch.compiling.inductor.graphs import INSIDE
from bisect_repro.adapters.pytorch.memory.blocks import Touched, written_by
from bisect_repro.adapters.pytorch.memory.layouts import PLAIN
from bisect_repro.adapters.pytorch.memory.writers import Memory
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.ops.catalog import OpInfo, Use
from bisect_repro.adapters.pytorch.ops.op_events import named_results
from bisect_repro.adapters.pytorch.ops.op_sites import is_option
from bisect_repro.adapters.pytorch.ops.races import race_in
from bisect_repro.recording.core.recorder import Reading, scalar_reading
from bisect_repro.recording.objects.named import leaves
from bisect_repro.trace.events import Kind, Phase, Role, Site, Slot, Tag
from bisect_repro.trace.facts import Fact


class EagerOps:
    """Like kernels, they locate a difference within the call, and never decide one."""

    def __init__(self, observer: Observer, memory: Memory) -> None:
        self._observer = observer
        self._memory = memory

    def read_inputs(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Reading]:
        readings = []
        if generator := info.random and generator_of(args, kwargs):
            readings.append(Reading(Slot(Role.INPUT, "generator"), state_of(generator)))
        for name, value in info.named(args, kwargs).items():
            if type(value) in (int, float):
                readings.append(scalar_reading(name, value))
            elif info.uses[name] not in (Use.SHAPE, Use.OVERWRITE):
                for path, tensor in leaves(value, name, _is_plain):
                    view = self._memory.read(tensor, info.uses[name] is Use.GLANCE)
                    slot = self._observer.digests.slot(Role.INPUT, path, view.spec)
                    readings.append(Reading(slot, view.digest, view.source))
        return readings

    def record(
        self, info: OpInfo, arguments: dict[str, Any], inputs: list[Reading], result: Any, caller: FrameType | None
    ) -> None:
        outputs = self._outputs(info, arguments, result)
        slot = self._observer.digests.slot
        readings = [Reading(slot(Role.OUTPUT, name, view.spec), view.digest) for name, (view, _) in outputs.items()]
        site = self._site(info, arguments, readings[0].slot.device if readings else "cpu", caller)
        written_by(self._observer.recorder.emit(site, [*inputs, *readings]), list(outputs.values()))

    def _outputs(self, info: OpInfo, arguments: dict[str, Any], result: Any) -> dict[str, Touched]:
        written = [name for name in arguments if info.uses[name] in (Use.UPDATE, Use.OVERWRITE)]
        targets = {path: tensor for name in written for path, tensor in leaves(arguments[name], name, _is_plain)}
        outputs = {path: self._memory.wrote(tensor, True) for path, tensor in targets.items()}
        for position, (name, value) in enumerate(named_results(result)):
            if not _is_plain(value) or any(value is target for target in targets.values()):
                continue
            if info.allocates:
                outputs[name] = self._memory.allocated(value)
            elif position in info.scratch_outputs:
                outputs[name] = self._memory.scratch(value)
            else:
                outputs[name] = self._memory.produced(value, True, False)
        return outputs

    def _site(self, info: OpInfo, arguments: dict[str, Any], device: str, caller: FrameType | None) -> Site:
        node = self._observer.stacks.at(caller)
        in_force = dict(settings.common_settings(settings.common_state()) + settings.kernel_settings(info.tags, device))
        race = race_in(info.base, arguments, device, in_force)
        tags = INSIDE | info.tags | (set() if race is None else {Tag.RACING})
        in_force |= (race or {}) | {Fact.AT_A_GRAPH_BREAK: True}
        site = Site(Kind.CALL, info.name, Phase.FORWARD, stack=node.frames, library=node.library)
        options = tuple(
            (name, str(value)) for name, value in arguments.items() if value is not None and is_option(value)
        )
        return site._replace(arguments=options, settings=tuple(in_force.items()), tags=tags)


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN and value.layout is torch.strided
