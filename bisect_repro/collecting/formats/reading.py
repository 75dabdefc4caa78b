"""Tells a file's format by its first bytes, and opens archives and compressed files down to what they hold."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, cast

from bisect_repro.collecting.formats import arrays, pickles, tensorboard
from bisect_repro.collecting.formats.members import Members, joined

_MOST_UNPACKED = 2**30  # bytes
_LARGEST_JSON = 2**24
_SAMPLE = 4096
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def is_text(name: str, data: memoryview) -> bool:
    """Whether a file is best compared line by line."""
    start = bytes(data[:_SAMPLE])
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return b"\0" not in start and not start.startswith(b"%PDF") and _as_json(name, data) is None


def read(name: str, data: memoryview, members: Members, path: str = "", file: Path | None = None) -> None:
    """Add what some bytes hold. Those of no known format, and those that do not fit theirs, are added as bytes.

    `name` is their file's name, `path` their place in an archive, and `file` where they lie, if they are a whole file.
    """
    known = len(members.kept)
    try:
        _read_by_format(name, data, members, path, file)
    except Exception:  # each reader has errors of its own, and a pickle can raise any
        del members.kept[known:]
        members.add_bytes(path, data)


def _read_by_format(name: str, data: memoryview, members: Members, path: str, file: Path | None) -> None:
    start = bytes(data[:_SAMPLE])
    if (unpacked := _unpacked(start, data)) is not None:
        read(name.rpartition(".")[0] or name, memoryview(unpacked), members, path)
    elif start.startswith(b"PK\x03\x04"):
        _read_zip(data, members, path)
    elif start[257:262] == b"ustar":
        _read_tar(data, members, path)
    elif start.startswith(b"\x93NUMPY"):
        arrays.read_npy(data, path, members)
    elif start.startswith(b"\x89HDF"):
        arrays.read_hdf5(file or io.BytesIO(data), path, members)
    elif start.startswith((b"PAR1", b"ARROW1")):
        arrays.read_arrow(data, path, members)
    elif start.startswith(b"SQLite format 3") and file:
        arrays.read_sqlite(file, path, members)
    elif start[5:10] == b'\0\0\0{"':
        arrays.read_safetensors(data, path, members)
    elif "tfevents" in name:
        tensorboard.read_events(data, path, members)
    elif start[:1] == b"\x80":
        members.add(path, pickles.load_all(_stream(data), len(data)))
    elif (value := _as_json(name, data)) is not None:
        members.add(path, value)
    elif is_text(name, data):
        members.add_text(path, str(data, errors="backslashreplace"))
    else:
        members.add_bytes(path, data)


def _as_json(name: str, data: memoryview) -> Any:
    if len(data) > _LARGEST_JSON or bytes(data[:_SAMPLE]).lstrip()[:1] not in (b"{", b"[") or name.endswith(".jsonl"):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(bytes(data))
    return None


def _unpacked(start: bytes, data: memoryview) -> bytes | None:
    """None if the bytes are not compressed. Raises ValueError if they unpack to too much."""
    openers: dict[bytes, Callable[[BinaryIO], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
    opener = next((opener for magic, opener in openers.items() if start.startswith(magic)), None)
    if opener:
        unpacked: bytes = opener(_stream(data)).read(_MOST_UNPACKED)
    elif start[:2] in (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"):  # zlib, as joblib uses it
        unpacked = zlib.decompressobj().decompress(data, _MOST_UNPACKED)
    else:
        return None
    if len(unpacked) == _MOST_UNPACKED:
        raise ValueError("it unpacks to too much")
    return unpacked


def _read_zip(data: memoryview, members: Members, path: str) -> None:
    archive = zipfile.ZipFile(_stream(data))

    def contents(name: str) -> memoryview:
        entry = archive.getinfo(name)
        if entry.compress_type != zipfile.ZIP_STORED:
            return memoryview(archive.read(entry))
        start = entry.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(data, entry.header_offset))
        return data[start : start + entry.file_size]

    names = sorted(name for name in archive.namelist() if not name.endswith("/"))
    folder = names[0].partition("/")[0]
    if f"{folder}/data.pkl" in names:  # PyTorch's. The rest is its storages, and facts about the format
        unpickler = pickles.Unpickler(
            _stream(contents(f"{folder}/data.pkl")), lambda key: contents(f"{folder}/data/{key}")
        )
        members.add(path, pickles.plain(unpickler.load()))
        return
    for name in names:
        read(name, contents(name), members, joined(path, name.removesuffix(".npy")))


def _read_tar(data: memoryview, members: Members, path: str) -> None:
    with tarfile.open(fileobj=_stream(data)) as archive:
        for entry in sorted(filter(tarfile.TarInfo.isfile, archive), key=lambda entry: entry.name):
            read(
                entry.name, data[entry.offset_data : entry.offset_data + entry.size], members, joined(path, entry.name)
            )


class _View(io.RawIOBase):
    """Reads from memory without first copying all of it, as BytesIO would."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, len(self._data))[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = self._data[self._position : self._position + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


def _stream(data: memoryview) -> BinaryIO:
    return cast(BinaryIO, io.BufferedReader(_View(data)))
