"""Every private Keras name that we use. tests/frameworks/test_keras*.py exercise each of them."""

import re
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.initializers import random_initializers
from keras.src.optimizers import base_optimizer
from keras.src.utils import jax_utils
from keras.src.utils.naming import to_snake_case

Optimizer = base_optimizer.BaseOptimizer
RandomInitializer = random_initializers.RandomInitializer
Variable = keras.src.backend.Variable
INITIALIZE = Variable, "_initialize_with_initializer"
OPEN_SCOPE = keras.layers.Layer, "_open_name_scope"


def is_rehearsal() -> bool:
    """Whether Keras is calling layers only to learn their shapes, or with stand-ins for their variables."""
    return bool(in_symbolic_scope() or in_stateless_scope())


def is_stateless() -> bool:
    return bool(in_stateless_scope())


def sublayers(layer: Any) -> list[Any]:
    return [each for each in getattr(layer, "_layers", ()) if not isinstance(each, keras.layers.InputLayer)]


def own_variables(layer: Any) -> Iterator[tuple[Any, bool]]:
    """Each with whether it was made trainable, which freezing the layer does not change."""
    yield from ((variable, True) for variable in getattr(layer, "_trainable_variables", ()))
    yield from ((variable, False) for variable in getattr(layer, "_non_trainable_variables", ()))
    yield from ((variable, False) for variable in recurrent_state(layer))


def recurrent_state(layer: Any) -> list[Any]:
    """A stateful RNN leaves it out of its weights."""
    states = getattr(layer, "states", None) if isinstance(layer, keras.layers.RNN) else None
    return [state for state in keras.tree.flatten(states) if isinstance(state, Variable)] if states else []


def own_seed_generators(layer: Any) -> list[Any]:
    return list(getattr(layer, "_seed_generators", ()))


def value_of(variable: Any) -> Any:
    """A variable's value as it is stored: with no cast, and no initializer run if it has no value yet."""
    return getattr(variable, "_value", None)


def inner_optimizers(optimizer: Any) -> list[Any]:
    """Those that a LossScaleOptimizer or a MultiOptimizer leaves the work to, at any depth."""
    scaled = getattr(optimizer, "inner_optimizer", None)
    direct = [scaled] if scaled else getattr(optimizer, "_inner_optimizers", [])
    return [each for inner in direct for each in (inner, *inner_optimizers(inner))]


def counter_of(optimizer: Any) -> Any:
    """A LossScaleOptimizer never advances its own."""
    return getattr(optimizer, "inner_optimizer", optimizer)._iterations


def learning_rate_of(optimizer: Any) -> Any:
    return getattr(optimizer, "_learning_rate", None)


def serial_number(thing: Any) -> tuple[str, int] | None:
    """The parts of a name such as dense_7, if Keras made it up. The number counts all such layers of the process."""
    prefix = to_snake_case(type(thing).__name__)
    made_up = re.fullmatch(rf"{re.escape(prefix)}(?:_([0-9]+))?", thing.name)
    handed_out = global_state.get_global_attribute("object_name_uids", default={}).get(prefix, 0)
    return (prefix, int(made_up[1] or 0)) if made_up and int(made_up[1] or 0) < handed_out else None


def trained_by(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def is_traced_by_jax() -> bool:
    return bool(jax_utils.is_in_jax_tracing_scope())


def replace_jax_scope(scope: Any, replacement: Any) -> None:
    scope._jax_name_scope = replacement


def is_list_of_batches(batch: Any) -> bool:
    """Whether these are an epoch's last batches, which with steps_per_execution come as a list and not stacked."""
    return type(batch).__name__ == "PartialBatchList"


def layers_within(model: Any) -> list[Any]:
    """The model, and its layers at any depth."""
    return list(model._flatten_layers())
