"""Reading JAX's arrays, and what is remembered of each."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.jax import device, private
from bisect_repro.adapters.jax.places import Place
from bisect_repro.recording.compiled.xla_math import DIGEST_NAME
from bisect_repro.recording.compiled.xla_queue import XlaQueue
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.arrays import Array, digest_array, numpy_dtype
from bisect_repro.trace.events import NO_EVENT, Holds, Note, Role, Slot, scalar_digest

_NUMBERS = (bool, int, float)
_MAX_FORMS = 4096


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int, ...] = ()
    device: str = ""  # empty for a plain number
    note: Note = Note.NONE
    digest: str = ""  # the name of its digest, if that is made on the device


_INT, _FLOAT, _UNREADABLE = Spec("int"), Spec("float"), Spec("unknown", (), "cpu", Note.UNSEEN)


class Seen:
    """What is known of one value. Arrays never change, so each is digested once."""

    __slots__ = ("derived", "digest", "is_gradient", "is_key", "owner", "place", "shown", "source", "spec")

    def __init__(self, digest: int, spec: Spec, is_key: bool = False) -> None:
        self.digest = digest
        self.spec = spec
        self.is_key = is_key
        self.source = NO_EVENT
        self.derived = False
        self.is_gradient = False  # or made from one, on the way to an update
        self.owner: object = None  # the recording whose events `source` counts
        self.place: Place | None = None  # of the op that wrote it
        self.shown: tuple[str, ...] = ()  # the layers as whose output or gradient it has been recorded


@lru_cache(maxsize=2**16)
def slot_of(role: Role, name: str, spec: Spec, holds: Holds, is_key: bool) -> Slot:
    holds = holds or (Holds.KEY if is_key else Holds.NOTHING)
    if not spec.device:
        return Slot(Role.SCALAR, name, spec.dtype, holds=holds)
    return Slot(role, name, spec.dtype, spec.shape, (), spec.device, spec.note, holds, spec.digest)


def storage_of(value: Any) -> Any:
    """Typed and raw keys are wrapped and unwrapped without an op, so a key is known by the array beneath it."""
    return private.key_data(value) if type(value) is private.KeyArray else value


def is_array(value: Any) -> bool:
    return type(storage_of(value)) is private.Array


def examine(value: Any, queue: XlaQueue | None = None) -> Seen:
    """Digest a value. With no queue, that is done on the host."""
    value = private.array_of_literal(value)
    stored = storage_of(value)
    if type(stored) is private.Array:
        return _examine_array(stored, stored is not value, queue)
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        value = value.item() if isinstance(value.item(), _NUMBERS) else value
    if isinstance(value, _NUMBERS):
        return Seen(scalar_digest(value), _FLOAT if isinstance(value, float) else _INT)
    array = to_numpy(value)
    if array is None:
        return Seen(0, _UNREADABLE)
    return Seen(digest_array(array), Spec(_name_of(array.dtype), array.shape, "cpu"), _looks_like_key(array))


def _examine_array(array: Any, is_key: bool, queue: XlaQueue | None) -> Seen:
    if array.is_deleted():
        return Seen(0, _UNREADABLE)
    spec, on_device, in_place, raw_key, _, _ = _form_of(array)
    if queue and on_device and queue.takes(spec.device):
        return Seen(queue.digest(device.parts_of(array)), on_device, is_key or raw_key)
    if in_place:
        try:
            return Seen(xxh3_64_intdigest(array), spec, is_key or raw_key)
        except (BufferError, TypeError):  # it is not stored in row-major order
            pass
    values = to_numpy(array)
    if values is None:
        return Seen(0, spec._replace(note=Note.UNSEEN))
    return Seen(digest_array(values), spec._replace(shape=values.shape), is_key or raw_key)


def spec_of(value: Any) -> Spec | None:
    """None for anything but a plain array."""
    return _form_of(value).spec if type(value) is private.Array else None


def keep_from_device(queue: XlaQueue, value: Any, event: int, position: int, what: Keep) -> None:
    """Store the values or a sketch of an array that was digested on its device."""
    stored = storage_of(value)
    if stored.is_deleted():
        return
    first, *_ = device.parts_of(stored)
    if first.array.shape == stored.shape:
        queue.keep(first, stored.nbytes, event, position, what)
    else:  # a sketch follows the order of the whole, which no device holds
        queue.keep_from_host(partial(to_numpy, stored), stored.nbytes, event, position, what)


class _Form(NamedTuple):
    spec: Spec
    on_device: Spec | None  # if it can be digested there
    in_place: bool  # its memory can be digested where it lies
    raw_key: bool
    aval: Any  # held with the sharding, so that no other object gets the ids by which this is found
    sharding: Any


_forms: dict[tuple[int, int], _Form] = {}


def _form_of(array: Any) -> _Form:
    """A compiled call gives its results the same two objects every time, and hashing them is slow."""
    aval, sharding = array.aval, array.sharding
    form = _forms.get((id(aval), id(sharding)))
    if form is None:
        if len(_forms) >= _MAX_FORMS:
            _forms.clear()
        where = device_name(sharding)
        in_place = where == "cpu" and len(sharding.device_set) == 1 and aval.dtype.isbuiltin == 1
        spec = Spec(_name_of(aval.dtype), tuple(aval.shape), where)
        on_device = spec._replace(digest=DIGEST_NAME) if device.can_digest(aval, sharding) else None
        form = _Form(spec, on_device, in_place, _looks_like_key(aval), aval, sharding)
        _forms[id(aval), id(sharding)] = form
    return form


def device_name(sharding: Any) -> str:
    """The first of its devices, as other adapters spell it."""
    first = min(sharding.addressable_devices, key=lambda device: device.id, default=None)
    if first is None or first.platform == "cpu":
        return "cpu"
    return f"{'cuda' if first.platform == 'gpu' else first.platform}:{first.id}"


def _looks_like_key(array: Any) -> bool:
    """`jax.random.PRNGKey` gives plain pairs of numbers, which have no type of their own."""
    return bool(array.dtype == np.uint32 and array.shape[-1:] == (2,))


def to_numpy(value: Any) -> Array | None:
    """On a CPU this is a view, and JAX will not donate a buffer while a view of it lives. So never keep one."""
    stored = storage_of(private.array_of_literal(value))
    if type(stored) is private.Array:
        if stored.is_deleted():
            return None
        if not (stored.is_fully_addressable or stored.is_fully_replicated):
            shards = [np.ravel(jax.device_get(shard.data)) for shard in stored.addressable_shards]
            return np.concatenate(shards) if shards else None
        array = np.asarray(stored) if _form_of(stored).in_place else jax.device_get(stored)
    elif isinstance(stored, (np.ndarray, np.generic, *_NUMBERS, complex)):
        array = np.asarray(stored)
    else:
        return None  # a mutable reference or a token
    return array if numpy_dtype(_name_of(array.dtype)) is not None and array.dtype.kind not in "OSU" else None


@lru_cache(maxsize=256)
def _name_of(dtype: Any) -> str:
    return str(dtype.name)  # which NumPy works out anew each time
