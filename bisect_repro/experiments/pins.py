"""What the runs of one investigation are all given when a source of chance or a result is pinned."""

import os
import secrets
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from bisect_repro.diagnosis.remedy import PinnedSource, Remedy
from bisect_repro.plan import Source
from bisect_repro.protection.pinning import Pins
from bisect_repro.trace.facts import Fact

_ENTROPY = 2**22  # bytes that a run can read from /dev/urandom while that is pinned
ZEROS, GARBAGE = 0x00, 0x41  # to fill new memory with. The second reads as about 12 in float32


def pinned_sources(remedies: Sequence[Remedy]) -> set[Source]:
    return {remedy.change.source for remedy in remedies if isinstance(remedy.change, PinnedSource)}


def variables_for(sources: set[Source], filling: int | None) -> dict[str, str]:
    """The environment variables that go with these pins, and with a byte for new memory unless that is pinned."""
    variables: dict[str, str] = {}
    # Python takes its hash seed from the entropy, and that is a source of its own.
    if Source.ENTROPY in sources and os.environ.get(Fact.HASH_SEED, "random") == "random":
        variables[Fact.HASH_SEED] = str(secrets.randbits(32))
    filling = ZEROS if Source.UNFILLED in sources else filling
    if filling is not None:  # glibc's cache would pass the filling by. Other C libraries ignore all this
        variables["GLIBC_TUNABLES"] = f"glibc.malloc.perturb={filling ^ 0xFF}:glibc.malloc.tcache_count=0"
    return variables


class PinnedValues:
    def __init__(self, parent: Path, held: ExitStack) -> None:
        self.time_of_day = time.time()
        self._parent = parent
        self._held = held

    @cached_property
    def folder(self) -> Path:
        """It holds the user's data, and goes when the check ends."""
        return Path(self._held.enter_context(tempfile.TemporaryDirectory(dir=self._parent))).absolute()

    def for_native_code(self, sources: set[Source]) -> Pins:
        return Pins(
            entropy=str(self._entropy) if Source.ENTROPY in sources else None,
            addresses=Source.ADDRESSES in sources,
            clock=self.time_of_day if Source.CLOCK in sources else None,
            one_processor=str(self._one_processor) if Source.PROCESSORS in sources else None,
        )

    @cached_property
    def _one_processor(self) -> Path:
        file = self.folder / "processors"
        file.write_text("0\n")
        return file

    @cached_property
    def _entropy(self) -> Path:
        file = self.folder / "entropy"
        file.write_bytes(os.urandom(_ENTROPY))
        return file
