"""Eager tensors. They never change, so each is digested once and remembered with its writer for as long as it lives."""

import weakref
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import tensorflow as tf
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.tensorflow import private, settings
from bisect_repro.adapters.tensorflow.observer import Observer
from bisect_repro.recording.named import leaves
from bisect_repro.recording.recorder import Reading
from bisect_repro.recording.variables import Form, record_entry
from bisect_repro.trace.arrays import Array, digest_array, numpy_dtype
from bisect_repro.trace.events import NO_EVENT, Note, Role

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
def _form(number: int, shape: tuple[int, ...], device: str) -> Form:
    return Form(_dtype_name(number), shape, settings.device_name(device))


def examine(tensor: Any) -> tuple[Form, int, Array | None]:
    number = private.type_number(tensor)
    if number in _OPAQUE:
        return Form(_dtype_name(number), note=Note.IGNORED), 0, None
    array = np.asarray(private.values_of(tensor), object if number == _STRING else None)
    form = _form(number, array.shape, tensor.device)
    if number == _STRING:
        return form, xxh3_64_intdigest(b"".join(b"%d:%b" % (len(text), text) for text in array.flat)), None
    # A tensor is always in row-major order, but only NumPy's own types can lend their memory as it is.
    return form, xxh3_64_intdigest(array.data) if array.dtype.isbuiltin == 1 else digest_array(array), array


def array_of(tensor: Any) -> Array | None:
    readable = numpy_dtype(_dtype_name(private.type_number(tensor))) is not None
    return np.asarray(private.values_of(tensor)) if readable else None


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
        form, digest, _ = examine(tensor)
        held = self.variable_values.get(digest)
        if held and held[0] == form:
            return self.remember(tensor, form, digest, *held[1:])
        values = Reading(form.slot(Role.OUTPUT, ""), digest, array=partial(array_of, tensor))
        source = record_entry(self._observer.recorder, values, self._observer.stack(), self._observer.tags)
        return self.remember(tensor, form, digest, source, False)

    def look(self, name: str, tensor: Any, role: Role = Role.OUTPUT) -> Reading:
        known = self.meet(tensor)
        return Reading(known.form.slot(role, name), known.digest, known.source, partial(array_of, tensor))

    def look_inside(self, name: str, value: Any, role: Role = Role.OUTPUT) -> list[Reading]:
        return [self.look(*part, role) for part in parts(name, value) if isinstance(part[1], private.EagerTensor)]

    def result(self, name: str, tensor: Any, *, ignored: bool = False) -> tuple[Reading, Known]:
        """A tensor that the event about to be recorded made. The caller fills in its source."""
        form, digest, _ = (IGNORED, 0, None) if ignored else examine(tensor)
        reading = Reading(form.slot(Role.OUTPUT, name), digest, NO_EVENT, partial(array_of, tensor))
        return reading, self.remember(tensor, form, digest, NO_EVENT, False)
