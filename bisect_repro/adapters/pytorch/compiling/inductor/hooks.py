"""Draws a chart of each graph as it is compiled, and listens to its kernels when it runs in a recorded call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType, ModuleType
from typing import Any, NamedTuple
from weakref import ref

from xxhash import xxh3_64_hexdigest

from bisect_repro.adapters.pytorch import private as torch_private
from bisect_repro.adapters.pytorch.compiling.inductor import chart, private
from bisect_repro.adapters.pytorch.compiling.inductor.graph_breaks import EagerOps
from bisect_repro.adapters.pytorch.compiling.inductor.graphs import Graph, Placing
from bisect_repro.adapters.pytorch.compiling.inductor.kernels import GraphRun, memory_for_kernels
from bisect_repro.adapters.pytorch.compiling.inductor.launches import Wrapper, listening
from bisect_repro.adapters.pytorch.compiling.inductor.saver import KernelSaver
from bisect_repro.adapters.pytorch.model.models import Models
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.ops.inner_ops import run_op
from bisect_repro.adapters.pytorch.ops.op_events import OpEvents
from bisect_repro.recording.core.stacks import Node
from bisect_repro.trace.events import Settings, Site, Stack, Tag
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.notes import ProgramOutline

# Attributes that we add to the compiler's objects. They hold plain data, since those objects go into its cache.
_CHART, _KERNELS, _PLACES = "bisect_repro_chart", "bisect_repro_kernels", "bisect_repro_places"
_MAX_OUTLINE = 20_000
_MAX_REMEMBERED = 4_096
_AS_A_WHOLE = "Only the inputs and outputs of a torch.compile call were observed, since {}."
_BETWEEN_GRAPHS = "Inside torch.compile, only kernels were observed. Ops that run eagerly at a graph break were not."

GraphsRun = list[tuple[Graph, Placing]]


class _Call(NamedTuple):
    caller: Node
    graphs: GraphsRun


class Inductor:
    def __init__(self, observer: Observer, models: Models, ops: OpEvents) -> None:
        self._ops = ops
        self.saver: KernelSaver | None = None
        self._observer = observer
        self._models = models
        self._memory = memory_for_kernels(observer)
        self._eager = EagerOps(observer, self._memory)
        self._call: _Call | None = None
        self._is_busy = False  # with a graph, or with compiling one
        self._opened: dict[int, tuple[ref[Any], Graph | str]] = {}  # by the identity of the compiler's object
        self._placings: dict[int, Placing] = {}  # of forward graphs, by the number of their autograd node
        self._outlined: set[str] = set()

    def install(self) -> None:
        hooks: list[tuple[tuple[str, str], str, Callable[..., Any]]] = [
            (private.GRAPH, "__init__", self._compiled),
            (private.GRAPH, "__call__", self._run),
            (private.CACHE_KEY, "__init__", self._key),
            *((owner, "define_kernel", self._generated) for owner in private.GENERATORS),
        ]
        for (module, owner), name, hook in hooks:
            self._observer.context.imports.when_imported(module, partial(self._watch, owner, name, hook))

    def _watch(self, owner: str, name: str, hook: Callable[..., Any], module: ModuleType) -> None:
        if self._observer.attached and hasattr(module, owner) and name in vars(getattr(module, owner)):
            self._observer.intercept(getattr(module, owner), name, hook, lasting=True)

    # A release whose internals have changed leaves the graph with no chart, and so it is recorded as a whole.

    def _key(self, original: Callable[..., None], details: Any, /, *args: Any, **kwargs: Any) -> None:
        """A graph from the cache must have a chart, and one with today's line numbers."""
        original(details, *args, **kwargs)
        with suppress(Exception):
            setattr(details, _PLACES, (chart.FORMAT, xxh3_64_hexdigest(private.places_in(args[0]).encode())))

    def _generated(self, original: Callable[..., str], scheduling: Any, /, *args: Any, **kwargs: Any) -> str:
        name = original(scheduling, *args, **kwargs)
        with suppress(Exception):
            kernel = chart.Kernel(name, private.buffers_of_scheduled(args[1]))
            vars(private.graph_being_compiled()).setdefault(_KERNELS, []).append(kernel)
        return name

    def _compiled(self, original: Callable[..., None], graph: Any, /, *args: Any, **kwargs: Any) -> None:
        original(graph, *args, **kwargs)
        with suppress(Exception):
            setattr(graph, _CHART, private.draw_chart(args[1], getattr(args[1], _KERNELS, [])).encode())

    def begin_call(self, caller: Node) -> None:
        self._memory.epoch += 1  # anything may have run since the last call
        self._call = _Call(caller, []) if self._observer.tracks_ops else None

    def end_call(self) -> GraphsRun:
        """Stop listening, and give the graphs that ran."""
        call, self._call = self._call, None
        return call.graphs if call else []

    def describe_call(self, site: Site, graphs: GraphsRun) -> Site:
        """The site of a call, with the digest of its graphs. Their outline is noted."""
        if not graphs:
            return site
        digest = xxh3_64_hexdigest(" ".join(graph.digest for graph, _ in graphs).encode())
        if digest not in self._outlined:
            self._outlined.add(digest)
            stacks: dict[Stack, int] = {}
            rows = [row for graph, placing in graphs for row in graph.equations(placing, stacks)]
            self._observer.recorder.note(ProgramOutline(digest, list(stacks), rows[:_MAX_OUTLINE]))
        facts: Settings = ((Fact.PROGRAM, digest),)
        if any(graph.draws_its_own_way for graph, _ in graphs):
            facts += ((Fact.OWN_DRAWS, True),)
        return site._replace(settings=site.settings + facts, tags=site.tags | {Tag.OPENED})

    def _run(self, original: Callable[..., Any], compiled: Any, inputs: Sequence[Any]) -> Any:
        observer, run = self._observer, None
        if self._call and observer.recorder.active and (observer.on_own_thread() or observer.on_device_thread()):
            with observer.guard:
                run = self._begin_run(self._call, compiled, inputs)
        outer, listening.listener = listening.listener, run.launch if run else None
        try:
            with self.busy():
                return original(compiled, inputs)
        finally:
            listening.listener = outer

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Ops in this block are the compiler's, and not the user's."""
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def run_in_call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None) -> Any:
        """Run an op that the mode does not record. If it comes at a graph break, record it as part of the call."""
        observer, info, inputs = self._observer, None, None
        if self._call and not self._is_busy and observer.recorder.active and not private.runs_a_graph(caller):
            with observer.guard:
                info = self._ops.info_of(op)
                if info and info.needs_values:
                    inputs = self._eager.read_inputs(info, args, kwargs)
        result = run_op(op, *args, **kwargs)
        if info and inputs is not None:
            with observer.guard:
                self._eager.record(info, info.named(args, kwargs), inputs, result, caller)
        return result

    def _begin_run(self, call: _Call, compiled: Any, inputs: Sequence[Any]) -> GraphRun | None:
        known = self._opened.get(id(compiled))
        if known is None or known[0]() is not compiled:
            known = self._opened[id(compiled)] = ref(compiled), self._open(compiled)
        graph = known[1]
        if isinstance(graph, str):
            self._observer.recorder.gaps.blind_spot(_AS_A_WHOLE.format(graph))
            return None
        if not graph.chart.backward and torch_private.top_mode() is None:  # older releases need the mode off
            self._observer.recorder.gaps.blind_spot(_BETWEEN_GRAPHS)
        placing = self._place(graph, inputs, call.caller)
        call.graphs.append((graph, placing))
        if self.saver:
            self.saver.begin(graph, inputs)
        return GraphRun(self._observer, self._memory, graph, placing, self.saver)

    def _open(self, compiled: Any) -> Graph | str:
        """Or the reason why a graph stays closed."""
        if not hasattr(compiled, _CHART):
            return "it was compiled before the capture began, or by a release of PyTorch with other internals"
        try:
            if private.runs_as_cuda_graph(compiled):
                return "it runs as a CUDA graph"
            wrapper, namespace = Wrapper(private.source_of(compiled)), private.namespace_of(compiled)
            if any("c10d" in launch.name for launch in wrapper.launches):
                return "it holds collectives, which may still be writing when they return"
            if namespace is None:
                return "its kernels are not launched from Python"
            graph = Graph(chart.decode(getattr(compiled, _CHART)), wrapper.launches, self._observer.stacks)
            wrapper.apply_to(namespace)
        except Exception:
            return "this release of PyTorch has other internals"
        return graph

    def _place(self, graph: Graph, inputs: Sequence[Any], caller: Node) -> Placing:
        """A backward graph is given few weights, so it takes its place from the forward run that it belongs to."""
        node = torch_private.running_node() if graph.chart.backward else None
        if node is not None and (known := self._placings.get(torch_private.sequence_number(node))):
            return known
        placing = Placing(graph.anchors(inputs, self._models), caller)
        if len(self._placings) >= _MAX_REMEMBERED:
            del self._placings[next(iter(self._placings))]
        self._placings.setdefault(torch_private.next_sequence_number() - 1, placing)
        return placing

    def forget(self) -> None:
        self._memory.forget()


torch_private.hide_from_dynamo(Inductor.run_in_call, with_what_it_calls=True)
