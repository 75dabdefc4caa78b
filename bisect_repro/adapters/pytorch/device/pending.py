"""Results that are still on a device. They are fetched together, just before a commit."""

import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.device.formulas import fold_sums, sketch_sums
from bisect_repro.adapters.pytorch.device.streams import Stream, Streams, capturing
from bisect_repro.adapters.pytorch.device.tray import Bytes, Tray, bytes_of
from bisect_repro.adapters.pytorch.memory.layouts import Geometry, Layout
from bisect_repro.adapters.pytorch.memory.tensors import capturing_graph, is_huge_broadcast, to_array
from bisect_repro.recording.core.memo import Memo
from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import Slot
from bisect_repro.trace.fold import kept_axes
from bisect_repro.trace.layout import Form

_MAX_WAITING = 2**15  # each takes up to 2 kB of device memory, and most take 32 bytes
_MAX_BYTES_FOR_ROWS = 2**22
_MAX_BYTES_SKETCHED_ON_HOST = 2**18  # one copy costs less than the launches of a sketch


class Later:
    """Stands in for a digest until it is fetched. The writer reads it as an integer."""

    __slots__ = ("_fetched", "_mark", "_position")

    def __init__(self, fetched: list[int], position: int, mark: int = 0) -> None:
        self._fetched, self._position, self._mark = fetched, position, mark

    def __index__(self) -> int:
        return self._fetched[self._position] ^ self._mark

    def __xor__(self, mark: int) -> "Later":
        return Later(self._fetched, self._position, self._mark ^ mark)


class DeviceQueue:
    """Autograd runs a thread for each device, so the recorder's lock guards the queue."""

    def __init__(self, recorder: Recorder, streams: Streams) -> None:
        self._recorder = recorder
        self._streams = streams
        self.unsettled: set[Tray] = set()  # those that have yet to copy a tensor
        self._trays: Memo[tuple[str, Stream], Tray] = Memo(lambda place: Tray(torch.device(place[0])), sys.maxsize)
        self._waiting = 0
        self._fetched: list[int] = []
        self._sketches: list[tuple[int, int, torch.Tensor]] = []
        self._copies: list[tuple[int, int, Form, torch.Tensor]] = []
        self._devices: set[str] = set()
        recorder.commits.before.append(self.fetch)
        recorder.commits.blockers.append(capturing)  # waiting for the device would break that CUDA graph

    def digest(self, tensor: torch.Tensor, storage: torch.UntypedStorage, geometry: Geometry, as_stored: bool) -> int:
        offset, layout = geometry
        if as_stored or layout.mark == 0:
            return self._digest(layout, [(storage, offset, layout.nbytes)])
        tensor = private.raw_view(tensor)
        if is_huge_broadcast(layout):
            tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        return self._digest(layout, [bytes_of(tensor)])

    def digest_together(self, layout: Layout, tensors: Sequence[torch.Tensor]) -> int:
        """One digest of the tensors that make up one of this layout."""
        return self._digest(layout, list(map(bytes_of, tensors)))

    def _digest(self, layout: Layout, parts: list[Bytes]) -> int:
        """Call `settle` before any of the bytes can change."""
        with self._recorder.lock:
            if self._waiting >= _MAX_WAITING:
                self.fetch()
            tray = self._trays[layout.device, self._streams.use(layout)]
            tray.add(self._waiting, parts)
            self.unsettled.add(tray)
            self._waiting += 1
            self._devices.add(layout.device)
            return Later(self._fetched, self._waiting - 1)  # type: ignore[return-value]

    def settle(self) -> None:
        """Copy all the tensors that were given since the last call, in one launch."""
        with self._recorder.lock:
            while self.unsettled:
                self.unsettled.pop().copy()

    def keep(self, tensor: torch.Tensor, layout: Layout, slot: Slot, event: int, position: int, what: Keep) -> None:
        if layout.numpy_dtype is None or layout.strides is None:
            return
        if is_huge_broadcast(layout) or capturing_graph(tensor):
            return
        with private.no_torch_function(), private.no_dispatch():
            self._streams.use(layout)
            self._devices.add(layout.device)
            for form in self._recorder.values.forms(layout.nbytes, what):
                if form is Form.SKETCH and self._recorder.folds.wants(slot, what):
                    sums = fold_sums(tensor.detach(), kept_axes(slot)).to("cpu", non_blocking=True)
                    self._copies.append((event, position, Form.FOLD, sums))
                if form is Form.SKETCH and layout.nbytes > _MAX_BYTES_SKETCHED_ON_HOST:
                    self._sketches.append((event, position, sketch_sums(_flat(tensor.detach()))))
                elif form is Form.FULL or layout.nbytes <= _MAX_BYTES_FOR_ROWS:
                    copy = tensor.detach().to("cpu", non_blocking=True, copy=True)
                    self._copies.append((event, position, form, copy))
                    self._recorder.writer.pending_bytes += layout.nbytes

    def fetch(self) -> None:
        if not self._devices:
            return
        with private.no_torch_function(), private.no_dispatch():
            self.settle()
            self._streams.wait_for_reads()
            for device in map(torch.device, self._devices):
                if device.type not in ("cpu", "cuda"):
                    torch.accelerator.synchronize(device)
            self._fetch_digests()
            sketches = _to_host([sums for _, _, sums in self._sketches])
            for (event, position, _), sketch in zip(self._sketches, sketches, strict=True):
                self._recorder.writer.keep(event, position, Form.SKETCH, sketch.astype("<f8"))
            for event, position, form, copy in self._copies:
                self._recorder.values.store(event, position, to_array(copy), form)
        self._waiting, self._fetched, self._sketches, self._copies, self._devices = 0, [], [], [], set()

    def _fetch_digests(self) -> None:
        done = [each for tray in self._trays.values() for each in tray.take()]
        self._fetched += [0] * self._waiting
        for sums, (_, places) in zip(_to_host([sums for sums, _ in done]), done, strict=True):
            for digest, start, stop in places:
                self._fetched[digest] = xxh3_64_intdigest(sums[start:stop].tobytes())


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,))


def _to_host(results: list[torch.Tensor]) -> list[Array]:
    """One copy for each device."""
    places = defaultdict(list)
    for place, result in enumerate(results):
        places[result.device].append(place)
    found: dict[int, Array] = {}
    for group in places.values():
        together = torch.cat([results[place] for place in group]).cpu().numpy()
        ends = np.cumsum([len(results[place]) for place in group])
        found.update(zip(group, np.split(together, ends[:-1]), strict=True))
    return [found[place] for place in range(len(results))]
