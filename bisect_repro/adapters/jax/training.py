"""Steps, and the looks at parameters, gradients and the loss. JAX has no model object, only trees of arrays."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from bisect_repro.adapters.jax.arrays import is_array
from bisect_repro.adapters.jax.observer import Observer, Value
from bisect_repro.adapters.jax.places import Place
from bisect_repro.adapters.jax.roles import Known, dotted, state_name, unique
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.events import Holds, Kind, Look, Phase

Named = list[tuple[str, Any]]


def named_leaves(tree: Any, root: str) -> Named:
    leaves = [(dotted(root + jax.tree_util.keystr(path)), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]
    paths = unique([path for path, _ in leaves], [f"{root} {number}" for number in range(len(leaves))])
    names = unique([state_name(path) for path in paths], paths)
    return [(name, leaf) for name, (_, leaf) in zip(names, leaves, strict=True)]


class Training:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self.differentiating = False  # inside an eager `jax.grad`
        self.on_trained_objects: Callable[[Sequence[Any]], None] = lambda _: None  # NNX's, in a jitted step
        self._gradient_seen = False
        self._update_due = False
        self._looked_at: set[object] = set()
        self._parameters: Named = []  # the latest, kept for the look at the end
        self._waiting: dict[int, str] = {}  # by id, those that have a gradient and have not been updated since
        self._updated: Named = []

    def known(self, leaves: Sequence[Any]) -> dict[int, Known]:
        names = {id(array): name for name, array in self._parameters}
        return {
            position: Known(names[id(leaf)], Holds.PARAMETER, id(leaf) in self._waiting)
            for position, leaf in enumerate(leaves)
            if id(leaf) in names
        }

    def values(self, named: Iterable[tuple[str, Any]], place: Place, holds: Holds = Holds.NOTHING) -> list[Value]:
        arrays = [(name, leaf) for name, leaf in named if is_array(leaf) or hasattr(leaf, "__array_interface__")]
        with self._observer.queue:
            return [Value(name, self._observer.see(leaf, place), leaf, holds) for name, leaf in arrays]

    def look_at_model(self, state: Sequence[Value], place: Place, reader: object) -> None:
        """At the first use by each reader, and whenever parameters come from anywhere but the model itself."""
        parameters = [value.seen for value in state if value.holds is Holds.PARAMETER]
        if reader not in self._looked_at or not all(seen.derived for seen in parameters):
            keep = Keep.NOTHING if reader in self._looked_at else Keep.SKETCH
            self._looked_at.add(reader)
            self.look(Kind.STATE, Look.MODEL, state, place, keep)
            for seen in parameters:
                seen.derived = True

    def look(self, kind: Kind, op: str, values: Sequence[Value], place: Place, keep: Keep = Keep.NOTHING) -> None:
        if values:
            site = self._observer.site(kind, op, place)
            self._observer.look(site._replace(module="" if kind is Kind.LAYER else None), values, keep)

    def gradients_computed(self, parameters: Named) -> None:
        """With no update to be seen, each gradient is a step."""
        self._gradient_seen = self._update_due = True
        self._parameters, self._updated = parameters, []
        self._waiting = {id(array): name for name, array in parameters if is_array(array)}
        self._recorder.steps.model_call_finished()

    def model_called(self) -> None:
        if not (self._gradient_seen or self.differentiating):
            self._recorder.steps.model_call_finished()

    def optimizer_found(self) -> None:
        self._recorder.steps.optimizer_found()

    def update_began(self) -> None:
        self._waiting = {}  # so that its own additions do not end the step first

    def awaits_update(self, array: Any) -> bool:
        return id(array) in self._waiting

    def works_on_weights(self, leaves: Sequence[Any], place: Place) -> bool:
        """Whether an eager op outside the model and the optimizer reads weights, as averaging or pruning does."""
        if place.scopes or place.differentiated or self.differentiating:
            return False
        # Optax has functions for averages too.
        if place.phase is not None and (place.phase is not Phase.OPTIMIZER or self._update_due):
            return False
        return any(map(self.is_made_from_weights, leaves))

    def is_made_from_weights(self, array: Any) -> bool:
        seen = self._observer.known(array)
        if seen is None or not seen.derived or seen.is_gradient:
            return False
        return seen.spec.shape in self._recorder.weight_shapes.all

    def parameter_adjusted(self, before: Any, after: Any, place: Place) -> None:
        """An eager `p - lr * g`. The update is over when every parameter has had one."""
        self._updated.append((self._waiting.pop(id(before)), after))
        if not self._waiting:
            self.updated(self._updated, place)

    def updated(self, parameters: Named, place: Place, values: Sequence[Value] | None = None) -> None:
        self._parameters, self._waiting, self._updated = parameters, {}, []
        self._update_due = False
        with self._observer.guard:
            self._recorder.training.begin()
            if self._recorder.active:
                place = place._replace(phase=Phase.OPTIMIZER)
                values = self.values(parameters, place, Holds.PARAMETER) if values is None else values
                self.look(Kind.STATE, Look.UPDATE, values, place)
                for value in values:
                    value.seen.derived, value.seen.is_gradient = True, False
        self._recorder.steps.update_finished()

    def finish(self) -> None:
        living = [(name, array) for name, array in self._parameters if is_array(array) and not array.is_deleted()]
        self.look(Kind.STATE, Look.FINAL, self.values(living, Place(), Holds.PARAMETER), Place(), Keep.SKETCH)

    def forget(self) -> None:
        self._parameters, self._waiting, self._updated = [], {}, []
