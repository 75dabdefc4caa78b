"""How much memory this process has reserved, and how much the machine lets it use."""

import os
import re
from pathlib import Path


def most_reserved() -> int:
    """In bytes. 0 where the system does not say."""
    return 1024 * (_number_in("/proc/self/status", rb"VmPeak:\s*(\d+) kB") or 0)


def usable_memory() -> int:
    """In bytes, within a container's limit."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    return min(installed, *(_number_in(file, rb"(\d+)") or installed for file in limits))


def _number_in(file: str, pattern: bytes) -> int | None:
    try:
        found = re.search(pattern, Path(file).read_bytes())
    except OSError:
        return None
    return int(found[1]) if found else None
