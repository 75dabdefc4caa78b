"""Eager tensors. They never change, so each is digested once and remembered with its writer for as long as it lives."""

import math
import weakref
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import tensorflow as tf
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.tensorflow import device, private, settings
from bisect_repro.adapters.tensorflow.observer import Observer
from bisect_repro.recording.compiled.variables import Form, record_entry
from bisect_repro.recording.compiled.xla_math import DIGEST_NAME
from bisect_repro.recording.compiled.xla_queue import XlaQueue
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.objects.named import leaves
from bisect_repro.trace.arrays import Array, digest_array, numpy_dtype
from bisect_repro.trace.events import NO_EVENT, Note, Role, Slot

RESOURCE = tf.resource.as_datatype_enum
_OPAQUE = (RESOURCE, tf.variant.as_datatype_enum)
_STRING = tf.string.as_datatype_enum
_COMPOSITES = (tf.IndexedSlices, tf.SparseTensor, tf.RaggedTensor)
IGNORED = Form(note=Note.IGNORED)
UNSEEN = Form(note=Note.UNSEEN)


def is_tensor(value: Any) -> bool:
    return isinstance(value, (tf.Tensor, *_COMPOSITES))


def parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The plain tensors in a nest. A sparse or ragged tensor is several."""
    for path, leaf in leaves(value, name, is_tensor):
        if isinstance(leaf, tf.Tensor):
            yield path, leaf
        elif isinstance(leaf, tf.RaggedTensor):
            yield from ((path, leaf.flat_values), (f"{path}.row_splits", leaf.row_splits))
        else:
            yield from ((path, leaf.values), (f"{path}.indices", leaf.indices))


@cache
def _dtype_name(number: int) -> str:
    return str(tf.as_dtype(number).name)


@lru_cache(maxsize=4096)
def _form(number: int, shape: tuple[int, ...], where: str) -> Form:
    return Form(_dtype_name(number), shape, settings.device_name(where))


@lru_cache(maxsize=4096)
def _form_on_device(number: int, shape: tuple[int, ...], where: str) -> Form | None:
    form = _form(number, shape, where)
    return form._replace(digest=DIGEST_NAME) if device.can_digest(form.dtype, shape) else None


def examine(tensor: Any, queue: XlaQueue | None = None) -> tuple[Form, int, Array | None]:
    """A tensor's form and digest, and its values if they were read. With no queue they always are."""
    number = private.type_number(tensor)
    if number in _OPAQUE:
        return Form(_dtype_name(number), note=Note.IGNORED), 0, None
    where = tensor.device
    if queue and queue.takes(settings.device_name(where)):
        on_device = _form_on_device(number, private.shape_of(tensor), where)
        if on_device:
            return on_device, queue.digest([device.whole(tensor)]), None
    array = np.asarray(private.values_of(tensor), object if number == _STRING else None)
    form = _form(number, array.shape, where)
    if number == _STRING:
        return form, xxh3_64_intdigest(b"".join(b"%d:%b" % (len(text), text) for text in array.flat)), None
    # A tensor is always in row-major order, but only NumPy's own types can lend their memory as it is.
    return form, xxh3_64_intdigest(array.data) if array.dtype.isbuiltin == 1 else digest_array(array), array


def array_of(tensor: Any) -> Array | None:
    readable = numpy_dtype(_dtype_name(private.type_number(tensor))) is not None
    return np.asarray(private.values_of(tensor)) if readable else None


def keep_from_device(queue: XlaQueue, tensor: Any, event: int, position: int, what: Keep) -> None:
    """Store the values or a sketch of a tensor that was digested on its device."""
    size = math.prod(private.shape_of(tensor)) * tensor.dtype.size
    queue.keep(device.whole(tensor), size, event, position, what)


class Known(weakref.ref[Any]):
    __slots__ = ("derived", "digest", "form", "key", "source")

    key: int
    form: Form
    digest: int
    source: int
    derived: bool


class Tensors:
    def __init__(self, observer: Observer) -> None:
        self.known: dict[int, Known] = {}
        # Some kernels' wrappers read a variable with no op that we see. Its value then shows where it came from.
        self.variable_values: dict[int, tuple[Form, int, bool]] = {}
        self._observer = observer
        self._queue = observer.queue

    def remember(self, tensor: Any, form: Form, digest: int, source: int, derived: bool) -> Known:
        known = self.known[id(tensor)] = Known(tensor, self._died)
        known.key, known.form, known.digest, known.source, known.derived = id(tensor), form, digest, source, derived
        return known

    def _died(self, known: Known) -> None:
        self.known.pop(known.key, None)

    def meet(self, tensor: Any) -> Known:
        """What is known of a tensor. One that no recorded work wrote enters here."""
        known = self.known.get(id(tensor))
        if known is not None:
            return known
        form, digest, _ = examine(tensor, self._queue)
        if form.device.startswith("cuda"):
            self._observer.gpu_used()
        held = self._variable_holding(form, digest)
        if held and held[0] == form:
            return self.remember(tensor, form, digest, *held[1:])
        values = self._reading(form.slot(Role.OUTPUT, ""), digest, NO_EVENT, tensor)
        source = record_entry(self._observer.recorder, values, self._observer.stack(), self._observer.tags)
        return self.remember(tensor, form, digest, source, False)

    def _variable_holding(self, form: Form, digest: int) -> tuple[Form, int, bool] | None:
        """What is known of the variable that has these values, if one has.

        This waits for a device only if a variable there has the same shape and type.
        """
        if not form.digest:
            return self.variable_values.get(digest)
        for other, held in reversed(list(self.variable_values.items())):
            if held[0] == form and int(other) == int(digest):
                return held
        return None

    def _reading(self, slot: Slot, digest: int, source: int, tensor: Any) -> Reading:
        keep = partial(keep_from_device, self._queue, tensor) if slot.digest else None
        return Reading(slot, digest, source, partial(array_of, tensor), keep)

    def look(self, name: str, tensor: Any, role: Role = Role.OUTPUT) -> Reading:
        known = self.meet(tensor)
        return self._reading(known.form.slot(role, name), known.digest, known.source, tensor)

    def look_inside(self, name: str, value: Any, role: Role = Role.OUTPUT) -> list[Reading]:
        return [self.look(*part, role) for part in parts(name, value) if isinstance(part[1], private.EagerTensor)]

    def result(self, name: str, tensor: Any, *, ignored: bool = False) -> tuple[Reading, Known]:
        """A tensor that the event about to be recorded made. The caller fills in its source."""
        form, digest, _ = (IGNORED, 0, None) if ignored else examine(tensor, self._queue)
        reading = self._reading(form.slot(Role.OUTPUT, name), digest, NO_EVENT, tensor)
        return reading, self.remember(tensor, form, digest, NO_EVENT, False)
