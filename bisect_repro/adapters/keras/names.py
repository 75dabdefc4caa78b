"""What each layer and variable is to its model. A name is given at first use, and then kept."""

import re
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras

from bisect_repro.adapters.keras import paths, private
from bisect_repro.adapters.keras.advice import SEED_DRAW
from bisect_repro.adapters.keras.census import Census
from bisect_repro.recording.chance.draws import Stream
from bisect_repro.recording.compiled.variables import Meaning, Optimizer, UniqueNames
from bisect_repro.recording.objects.inert import ByIdentity
from bisect_repro.trace.events import Holds, Setting, Settings


class LayerPath(NamedTuple):
    model: str
    path: str


class Names:
    def __init__(self, census: Census, stream_of: Callable[[Any], Stream]) -> None:
        self.meanings: ByIdentity[Meaning] = ByIdentity()
        self._by_value: ByIdentity[Meaning | None] = ByIdentity()
        self._wraps_variables = keras.config.backend() == "tensorflow"
        self.on_named: Callable[[Any, Meaning], None] = lambda *_: None
        self._census = census
        self._stream_of = stream_of
        self._places: ByIdentity[LayerPath] = ByIdentity()
        self._optimizers: ByIdentity[Optimizer] = ByIdentity()
        self._first_model: str | None = None
        self._labels, self._names = UniqueNames(), UniqueNames()

    def place_of(self, layer: Any) -> LayerPath:
        if self._places.get(layer) is None:
            self.register(self._root_of(layer))
        place = self._places.get(layer)
        assert place is not None
        return place

    def is_placed(self, layer: Any) -> bool:
        return self._places.get(layer) is not None

    def _root_of(self, layer: Any) -> Any:
        """Layers do not know their parents, and a training step can call a model's parts without calling the model."""
        layers = self._census.of_kind(keras.layers.Layer)
        inner = {id(child) for parent in layers for child in private.sublayers(parent)}
        families = (paths.family(root) for root in layers if id(root) not in inner)
        holders = [family for family in families if any(member is layer for member in family)]
        return max(holders, key=len)[0] if holders else layer

    def register(self, root: Any) -> None:
        known = self._places.get(root)
        if known is None:
            known = LayerPath(self._labels(type(root).__name__ if private.serial_number(root) else root.name), "")
            self._first_model = self._first_model or known.model
        for path, layer in paths.layer_paths(root):
            if self._places.get(layer) is None:
                self._places.set(layer, LayerPath(known.model, paths.join(known.path, path) if path else known.path))

    def meaning_of(self, variable: Any) -> Meaning:
        return self.meanings.get(variable) or self._find(lambda each: each is variable) or self._loose(variable)

    def meaning_of_value(self, value: Any) -> Meaning | None:
        return self._by_value.get(value) or self._find(lambda each: private.value_of(each) is value)

    def _find(self, is_wanted: Callable[[Any], bool]) -> Meaning | None:
        """Name a variable, and those that belong to the same layer or optimizer."""
        owners: list[tuple[type, Callable[[Any], list[Any]], Callable[[Any], object]]] = [
            (keras.layers.Layer, _variables_of_layer, self._name_layer),
            (private.Optimizer, lambda optimizer: list(optimizer.variables), self._name_outermost),
            (keras.random.SeedGenerator, lambda generator: [generator.state], self._name_generator),
        ]
        for kind, variables_of, name in owners:
            for owner in self._census.of_kind(kind):
                for found in filter(is_wanted, variables_of(owner)):
                    name(owner)
                    return self.meanings.get(found)
        return None

    def _loose(self, variable: Any) -> Meaning:
        """A metric's total, or a variable that belongs to no layer."""
        name = re.sub(r"_[0-9]+(?=/|$)", "", variable.path).replace("/", ".")
        meaning = self.meanings.set(variable, Meaning(self._names(name), Holds.ATTRIBUTE))
        self.on_named(variable, meaning)
        return meaning

    def _give(self, variable: Any, meaning: Meaning) -> None:
        if self.meanings.get(variable) is None:
            self.on_named(variable, self.meanings.set(variable, meaning._replace(name=self._names(meaning.name))))
        if self._wraps_variables and (value := private.value_of(variable)) is not None:
            self._by_value.set(value, self.meanings.get(variable))

    def _name_layer(self, layer: Any) -> None:
        model, path = self.place_of(layer)
        prefix = path if model == self._first_model else paths.join(model, path).rstrip(".")
        attributes = paths.attribute_names(layer)
        for variable, trainable in private.own_variables(layer):
            name = attributes.get(id(variable)) or re.sub(r"^(variable)_[0-9]+$", r"\1", variable.name)
            self._give(
                variable, Meaning(paths.join(prefix, name), Holds.PARAMETER if trainable else Holds.BUFFER, model, path)
            )
        for generator in private.own_seed_generators(layer):
            self._name_generator(generator, paths.join(prefix, "seed_generator"), model, path)

    def _name_generator(
        self, generator: Any, name: str = "seed_generator", model: str | None = None, path: str | None = None
    ) -> None:
        stream = self._stream_of(generator)
        self._give(generator.state, Meaning(name, Holds.ATTRIBUTE, model, path, stream=stream, drawn_by=SEED_DRAW))

    def _name_outermost(self, optimizer: Any) -> None:
        """Name the optimizer that wraps this one, or else this one. A wrapper makes one update of all that it wraps."""
        others = self._census.of_kind(private.Optimizer)
        wrappers = [each for each in others if id(optimizer) in map(id, private.inner_optimizers(each))]
        self.name_optimizer(max(wrappers, key=lambda each: len(each.variables), default=optimizer))

    def name_optimizer(self, optimizer: Any) -> Optimizer:
        known = self._optimizers.get(optimizer) or self._optimizers.set(
            optimizer, Optimizer(self._labels("optimizer"), partial(_hyperparameters, weakref.ref(optimizer)))
        )
        unnamed = [variable for variable in optimizer.variables if self.meanings.get(variable) is None]
        owners = [optimizer, *private.inner_optimizers(optimizer)] if unnamed else []
        weights = (each for owner in owners for each in private.trained_by(owner))
        trained = {each.path.replace("/", "_"): each for each in weights if hasattr(each, "path")}
        for variable in unnamed:
            if any(variable is private.learning_rate_of(owner) for owner in owners):
                name = "learning_rate" if known.label == "optimizer" else f"{known.label}.learning_rate"
                self._give(variable, Meaning(name, Holds.HYPERPARAMETER, optimizer=known))
            else:
                counts = variable is private.counter_of(optimizer)
                name = f"{known.label}.{self._slot_name(variable.name, trained)}"
                self._give(variable, Meaning(name, Holds.OPTIMIZER, optimizer=known, counts_updates=counts))
        return known

    def _slot_name(self, name: str, trained: dict[str, Any]) -> str:
        """The name of an optimizer's variable, by the weight that it belongs to.

        Keras names a moment after its variable's path, which holds serial numbers.
        """
        for cut in reversed([match.start() for match in re.finditer("_", name)]):
            if name[:cut] in trained:
                return f"{self.meaning_of(trained[name[:cut]]).name}.{name[cut + 1 :]}"
        return name


def _variables_of_layer(layer: Any) -> list[Any]:
    states = [generator.state for generator in private.own_seed_generators(layer)]
    return [*(variable for variable, _ in private.own_variables(layer)), *states]


def _hyperparameters(reference: "weakref.ref[Any]") -> Settings:
    outer = reference()
    found: list[tuple[str, Setting]] = []
    for number, optimizer in enumerate([] if outer is None else private.inner_optimizers(outer) or [outer]):
        prefix, schedule = f"{number}." if number else "", private.learning_rate_of(optimizer)
        found += [(f"{prefix}optimizer", type(optimizer).__name__), *_plain_attributes(optimizer, prefix)]
        if isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
            found += [
                (f"{prefix}schedule", type(schedule).__name__),
                *_plain_attributes(schedule, f"{prefix}schedule."),
            ]
    return tuple(found)


def _plain_attributes(thing: Any, prefix: str) -> Settings:
    return tuple(
        (prefix + name, value)
        for name, value in vars(thing).items()
        if type(value) in (int, float, bool, str) and name[0] != "_" and name not in ("name", "built")
    )
