"""Attaches the TensorFlow hooks to a recording, and takes them off again."""

from functools import partial
from typing import Any

import tensorflow as tf

from bisect_repro.adapters.tensorflow import checkpoints, private
from bisect_repro.adapters.tensorflow.datasets import Datasets
from bisect_repro.adapters.tensorflow.functions import Functions
from bisect_repro.adapters.tensorflow.generators import Generators
from bisect_repro.adapters.tensorflow.last_writes import LastWrites
from bisect_repro.adapters.tensorflow.observer import Observer
from bisect_repro.adapters.tensorflow.ops import Ops
from bisect_repro.adapters.tensorflow.shadow import Shadow
from bisect_repro.adapters.tensorflow.tapes import Tapes
from bisect_repro.adapters.tensorflow.tensors import Tensors
from bisect_repro.adapters.tensorflow.updates import Updates
from bisect_repro.adapters.tensorflow.variables import Variables
from bisect_repro.errors import UsageError
from bisect_repro.recording.context import Context
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.objects.inert import is_a
from bisect_repro.recording.objects.walking import Parts
from bisect_repro.recording.results.weight_shapes import Shape
from bisect_repro.trace.events import Role


class FrameworkAdapter:
    """It runs no op until the script has, since TensorFlow's thread settings are fixed by the first."""

    def __init__(self, context: Context) -> None:
        observer = self.observer = Observer(context)
        tensors = self.tensors = Tensors(observer)
        variables = self.variables = Variables(observer, tensors)
        generators, updates = Generators(observer, variables), Updates(observer, variables)
        datasets = Datasets(observer, tensors, variables, generators)
        self._ops = Ops(observer, tensors, variables, generators, datasets, updates)
        self.tapes = Tapes(observer, tensors, variables, self._ops, updates)
        shadow = Shadow(observer, tensors, variables, self._ops, self.tapes)
        functions = Functions(observer, tensors, variables, generators, updates, shadow)
        self._last_writes = LastWrites(observer, variables, updates)
        self._ops.on_write = self._last_writes.wrote
        functions.on_write = self._last_writes.call_wrote
        self._parts = variables, generators, datasets, self.tapes, functions

    def attach(self) -> None:
        self.observer.recorder.stacks.original_line = private.original_line
        for wrapper in self.observer.context.generators.wrappers:
            private.hide_from_autograph(wrapper)
        for part in self._parts:
            part.install()
        self.observer.in_own_thread(partial(private.add_op_callback, self._ops.callback))
        self.observer.task.on_end.append(partial(private.remove_op_callback, self._ops.callback))

    def owns(self, value: Any) -> bool:
        return is_a(value, (tf.Tensor, tf.Variable))

    def reading(self, name: str, tensor: Any) -> Reading:
        if not tf.executing_eagerly():
            raise UsageError(f"Cannot record {name!r} inside a tf.function. Return it, and record the result.")
        if isinstance(tensor, tf.Variable):
            cell = self.variables.of_variable(tensor)
            if cell is None:  # distributed
                return self.tensors.look(name, tf.convert_to_tensor(tensor))
            self.variables.freshen([cell])
            return cell.reading(Role.OUTPUT)._replace(slot=cell.form.slot(Role.OUTPUT, name))
        return self.tensors.look(name, tensor)

    def result_reading(self, name: str, tensor: Any) -> Reading | None:
        return checkpoints.read_quietly(self.variables, name, tensor)

    def parts_of(self, value: Any) -> Parts | None:
        return checkpoints.variables_in(value) if is_a(value, checkpoints.HOLDERS) else None

    def shape_if_copy(self, tensor: Any) -> Shape | None:
        """Variables have a last look of their own."""
        if not isinstance(tensor, private.EagerTensor):
            return None
        known = self.tensors.known.get(id(tensor))
        return None if known and self.observer.tracks_ops and not known.derived else tuple(tensor.shape)

    def name_model(self, model: Any) -> bool:
        if not isinstance(model, tf.Module):
            return False
        for path, variable in private.variables_by_path(model):
            if cell := self.variables.of_variable(variable):
                cell.label = path
        return True

    def finish(self) -> None:
        if self.observer.listening():
            with self.observer.guard:
                self._last_writes.finish()

    def detach(self) -> None:
        self.observer.remove()
        private.remove_op_callback(self._ops.callback)
        self.tapes.remove()
        self.tensors.known.clear()
