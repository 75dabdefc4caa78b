"""Copies what a command prints to where it was going, and to a log. It runs as a program of its own.

So the command can go on printing if we are killed, and so can a daemon that it leaves behind.

Its arguments are the descriptors of the source, the destination and the log, and the most bytes to log. When its
standard input ends, it copies what is waiting, and says so by closing its standard output.
"""

import contextlib
import fcntl
import os
import select
import sys
import time

_CHUNK = 2**20
_TRICKLE = 4000  # bytes; a terminal hands over little more at a time
_PAUSE = 0.002  # seconds
_MOST_WAITING = 64  # chunks; a daemon may never stop printing


class Relay:
    def __init__(self, source: int, destination: int, log: int, room: int) -> None:
        self._source = source
        self._destination = destination
        self._log = log
        self._room = room
        self._trickle = _TRICKLE
        with contextlib.suppress(AttributeError, OSError):  # it is a terminal, or the system allows no larger pipe
            self._trickle = fcntl.fcntl(source, fcntl.F_SETPIPE_SZ, _CHUNK) // 4

    def run(self) -> None:
        while select.select([self._source, 0], [], [])[0] == [self._source]:
            self._copy()
        for _ in range(_MOST_WAITING):
            if select.select([self._source], [], [], 0)[0]:
                self._copy()
        self._room = 0
        os.close(1)
        while True:
            self._copy()

    def _copy(self) -> None:
        """Ends the program once either side is closed. The command then finds its own side closed, as it would have."""
        try:
            data = os.read(self._source, _CHUNK)
            if not data:
                sys.exit()
            self._keep(data)
            is_a_trickle = len(data) < self._trickle
            while data:
                select.select([], [self._destination], [])  # someone else may have made it non-blocking
                data = data[os.write(self._destination, data) :]
        except OSError:
            sys.exit()
        if is_a_trickle:  # waking for every small write would cost more than the printing does
            time.sleep(_PAUSE)

    def _keep(self, data: bytes) -> None:
        if self._room > 0:
            try:
                self._room -= os.write(self._log, data)
            except OSError:  # the disk is full, and then the capture does not take the output either
                self._room = 0


if __name__ == "__main__":
    Relay(*map(int, sys.argv[1:])).run()
