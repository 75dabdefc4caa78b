"""HDF5 writes to a bare file descriptor, which the script can close, reuse, or take for a standard stream."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def standard_streams_taken() -> Iterator[None]:
    """A file opened in the place of a closed stderr would get every library's warnings."""
    with contextlib.ExitStack() as taken:
        while taken.enter_context(open(os.devnull, "rb")).fileno() <= 2:
            pass
        yield


class Descriptor:
    def __init__(self, number: int) -> None:
        self._number = number
        self._opened = os.fstat(number)

    def _now(self) -> os.stat_result | None:
        try:
            return os.fstat(self._number)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            return None

    def is_ours(self) -> bool:
        now = self._now()
        return now is not None and os.path.samestat(now, self._opened)

    def check(self) -> None:
        now = self._now()
        if now is None or not os.path.samestat(now, self._opened):
            raise OSError("the script closed the capture's file descriptor")
        if self._opened.st_nlink and not now.st_nlink:
            raise OSError("the capture's file was deleted or replaced")

    def sync(self) -> None:
        os.fsync(self._number)

    def point_nowhere(self) -> None:
        # HDF5 still counts the file as open, and would refuse a new one that is given its inode. So that stays taken.
        with contextlib.suppress(OSError):
            os.dup(self._number)
        with open(os.devnull, "r+b") as nowhere:
            os.dup2(nowhere.fileno(), self._number)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """The number is now the script's. Inside the block it is a scratch file, for HDF5 to write to and close."""
        theirs = (os.dup(self._number), os.get_inheritable(self._number)) if self._now() else None
        with tempfile.TemporaryFile() as file:
            scratch = os.dup(file.fileno())
        if scratch != self._number:
            os.dup2(scratch, self._number)
            os.close(scratch)
        try:
            yield
        finally:
            if theirs:
                os.dup2(theirs[0], self._number, theirs[1])
                os.close(theirs[0])
