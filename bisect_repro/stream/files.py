"""The two files of a stream, which may still be growing. They are the only files that an import reads."""

import contextlib
import io
import json
import mmap
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from bisect_repro.stream.fields import LineError

MAX_LINE = 2**24
_POLL = 0.02
_RELEASED_AT_ONCE = 2**24


class MissingBytesError(LineError):
    """In a stream that has no end, these are bytes that the writer did not live to write."""


class Growing(io.RawIOBase):
    """A file whose end counts only once its writer is done."""

    def __init__(self, path: Path, done: threading.Event) -> None:
        self._file = io.FileIO(path)
        self._done = done
        self.start = b""
        while len(self.start) < 4 and (more := self._wait_for(4 - len(self.start))):
            self.start += more
        self._file.seek(0)

    def _wait_for(self, size: int) -> bytes:
        while True:
            last_chance = self._done.is_set()
            if (data := self._file.read(size)) or last_chance:
                return data
            self._done.wait(_POLL)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._wait_for(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()


class Space:
    """Punches a hole where a file has been read, so that a long run does not fill the disk."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._released = 0

    def give_back(self, read: int) -> None:
        end = read - read % _RELEASED_AT_ONCE
        if end > self._released and hasattr(mmap, "MADV_REMOVE"):
            with (
                contextlib.suppress(OSError, ValueError),  # not every file system can
                mmap.mmap(self._file.fileno(), end - self._released, offset=self._released) as view,
            ):
                view.madvise(mmap.MADV_REMOVE)
            self._released = end


class Lines:
    def __init__(self, path: Path, done: threading.Event) -> None:
        self.number = 0
        raw = Growing(path, done)
        # Bytes that are not text become surrogates, so that they are refused on their own line.
        self._text = io.TextIOWrapper(io.BufferedReader(raw), json.detect_encoding(raw.start), "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        while True:
            self.number += 1
            try:
                line = self._text.readline(MAX_LINE + 1)
            except UnicodeError:
                raise LineError("the text here or soon after is damaged. Write the stream as UTF-8") from None
            if len(line) > MAX_LINE:
                raise LineError(f"it is longer than {MAX_LINE:,} characters. Put large tensors in the .bin file")
            if not line:
                return
            if not line.isspace():
                yield line

    def close(self) -> None:
        self._text.close()


class RawBytes:
    """Each line's bytes lie after those of the lines before it, so a small stream cannot ask for endless work."""

    def __init__(self, path: Path, done: threading.Event, *, release: bool) -> None:
        self._path = path
        self._done = done
        self._release = release
        self._file: io.BufferedIOBase | None = None
        self._space: Space | None = None
        self._size = self._used = 0

    def claim(self, ranges: list[tuple[int, int]]) -> None:
        """Take the offsets and sizes of one line's tensors, and wait until their bytes exist."""
        if self._space:
            self._space.give_back(self._used)
        for offset, size in sorted(ranges):
            if offset < self._used:
                raise LineError(f"the offset {offset} overlaps earlier tensors, which reach to {self._used}")
            self._used = offset + size
        while self._size < self._used:
            last_chance = self._done.is_set()
            self._size = self._size_now(last_chance)
            if self._size < self._used:
                if last_chance:
                    raise MissingBytesError(
                        f"it needs {self._used:,} bytes of {self._path.name}, which has {self._size:,}"
                    )
                self._done.wait(_POLL)

    def _size_now(self, last_chance: bool) -> int:
        if self._file is None:
            if not last_chance and not os.path.lexists(self._path):
                return 0
            if self._path.is_symlink() or not self._path.is_file():
                raise LineError(f"its tensors belong in {self._path.name}, which is missing or is not a plain file")
            file = self._path.open("r+b" if self._release else "rb")
            self._file, self._space = file, Space(file) if self._release else None  # type: ignore[assignment]
        assert self._file is not None
        return os.fstat(self._file.fileno()).st_size

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        assert self._file is not None
        data = np.empty(size, np.uint8)
        self._file.seek(offset)
        if self._file.readinto(data.data) != size:
            raise LineError(f"{self._path.name} became shorter while it was read")
        return data

    def close(self) -> None:
        if self._file:
            self._file.close()
