"""The variables in a checkpoint or a module, and their values."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from bisect_repro.adapters.tensorflow import private
from bisect_repro.adapters.tensorflow.tensors import examine
from bisect_repro.adapters.tensorflow.variables import Variables
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.trace.events import NO_EVENT, Role

HOLDERS = (tf.train.Checkpoint, tf.train.CheckpointManager, tf.Module)
_NUMBER_OF_SAVES = "save_counter"


def variables_in(holder: Any) -> Iterator[tuple[str, Any]]:
    """Each by the shortest path to it, as a checkpoint names it."""
    root = holder.checkpoint if isinstance(holder, tf.train.CheckpointManager) else holder
    waiting = deque([("", root)])
    seen = {id(root): root}
    while waiting:
        path, node = waiting.popleft()
        variable = private.value_of(node)
        if isinstance(variable, tf.Variable):
            yield path, variable
            continue
        for name, child in sorted(tf.train.TrackableView.children(node).items()):
            if id(child) not in seen and name != _NUMBER_OF_SAVES:
                seen[id(child)] = child
                waiting.append((f"{path}.{name}" if path else name, child))


def read_quietly(variables: Variables, name: str, value: Any) -> Reading | None:
    """Read a tensor or a variable, and record nothing. None if it has no numbers, or is a generator's state."""
    source = NO_EVENT
    if isinstance(value, tf.Variable):
        handle = private.handle_of(value)
        cell = variables.cells.get(id(handle))
        if not tf.executing_eagerly() or handle is None or (cell and cell.meaning.stream):
            return None
        source = cell.source if cell else NO_EVENT
        try:
            (value,) = private.read_variables([handle], [value.dtype.as_datatype_enum])
        except (tf.errors.OpError, private.KernelError):  # it has no value yet
            return None
    if not isinstance(value, private.EagerTensor):
        return None
    form, digest, array = examine(value)
    return None if array is None else Reading(form.slot(Role.OUTPUT, name), digest, source, lambda: array)
