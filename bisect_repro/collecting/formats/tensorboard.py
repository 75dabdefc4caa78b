"""TensorBoard's event files: the numbers under each tag, without the times at which they were logged."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from bisect_repro.collecting.formats.members import Members, joined

# The numbers of fields in TensorFlow's Event, Summary, Summary.Value and TensorProto.
_SUMMARY, _VALUE = 5, 1
_TAG, _SIMPLE_VALUE, _TENSOR, _METADATA = 1, 2, 8, 9
_DTYPE, _CONTENT, _FLOATS = 1, 4, 5
_FLOAT32 = 1
_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def read_events(data: memoryview, path: str, members: Members) -> None:
    by_tag: dict[str, list[Any]] = defaultdict(list)
    for record in _records(data):
        for number, value in _fields(dict(_fields(record)).get(_SUMMARY, b"")):
            if number == _VALUE:
                fields = dict(_fields(value))
                by_tag[fields.pop(_TAG, b"").decode(errors="replace")].append(_logged(fields))
    for tag, values in sorted(by_tag.items()):
        members.add(joined(path, tag), values)


def _logged(fields: dict[int, Any]) -> float | bytes:
    tensor = dict(_fields(fields.get(_TENSOR, b"")))
    number = fields.get(_SIMPLE_VALUE)
    if tensor.get(_DTYPE) == _FLOAT32:
        number = tensor.get(_CONTENT) or tensor.get(_FLOATS)
    if number and len(number) == 4:
        return float(struct.unpack("<f", number)[0])
    return b"".join(value for field, value in fields.items() if field != _METADATA and isinstance(value, bytes))


def _records(data: memoryview) -> Iterator[bytes]:
    """Each has its length and a checksum before it, and another checksum after it."""
    position = 0
    while position < len(data):
        (length,) = struct.unpack_from("<Q", data, position)
        yield bytes(data[position + 12 : position + 12 + length])
        position += length + 16


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The fields of a protocol buffer, each with its number."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        number, form = divmod(key, 8)
        if form == _VARINT:
            value, position = _varint(message, position)
            yield number, value
            continue
        size, position = _varint(message, position) if form == _SIZED else (_FIXED_SIZES[form], position)
        yield number, message[position : position + size]
        position += size


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte, position = message[position], position + 1
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, position
