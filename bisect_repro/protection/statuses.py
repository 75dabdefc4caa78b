"""The fields of a file's status that a view replaces, as Linux lays them out on both kinds of processor."""

import os
import struct
from collections.abc import Callable
from typing import NamedTuple

Fields = dict[int, bytes]  # by their offsets


class Layout(NamedTuple):
    time_at: int
    identity: Callable[[os.stat_result], Fields]  # the device and the inode

    def time(self, nanoseconds: int) -> Fields:
        """The time of the last change to the contents."""
        return {self.time_at: struct.pack("qI", *divmod(nanoseconds, 10**9))}


def _identity_in_stat(status: os.stat_result) -> Fields:
    return {0: struct.pack("QQ", status.st_dev, status.st_ino)}


def _identity_in_statx(status: os.stat_result) -> Fields:
    device = struct.pack("II", os.major(status.st_dev), os.minor(status.st_dev))
    return {32: struct.pack("Q", status.st_ino), 136: device}


STAT = Layout(88, _identity_in_stat)
STATX = Layout(112, _identity_in_statx)
