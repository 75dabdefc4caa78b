"""Results that are still on a device. They are fetched together, just before a commit."""

from collections import defaultdict

import torch
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.device_math import digest_sums, sketch_sums
from bisect_repro.adapters.pytorch.device_streams import Streams, capturing
from bisect_repro.adapters.pytorch.layouts import Layout
from bisect_repro.adapters.pytorch.tensors import capturing_graph, is_huge_broadcast, to_array
from bisect_repro.recording.recorder import Recorder
from bisect_repro.recording.values import Keep
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.layout import Form

_MAX_WAITING = 8192  # each takes 512 bytes of device memory
_MAX_BYTES_FOR_ROWS = 2**22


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
        self._sums: list[torch.Tensor] = []
        self._fetched: list[int] = []
        self._sketches: list[tuple[int, int, torch.Tensor]] = []
        self._copies: list[tuple[int, int, Form, torch.Tensor]] = []
        self._devices: set[torch.device] = set()
        recorder.commits.before.append(self.fetch)
        recorder.commits.blockers.append(self._capturing)

    def digest(self, tensor: torch.Tensor, layout: Layout, as_stored: bool) -> int:
        tensor = private.raw_view(tensor)
        if as_stored:
            tensor = tensor.as_strided((tensor.numel(),), (1,))
        elif is_huge_broadcast(layout):
            tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        with self._recorder.lock:
            if len(self._sums) >= _MAX_WAITING:
                self.fetch()
            with self._streams.reading(tensor):
                self._sums.append(digest_sums(_flat(tensor)))
            self._devices.add(tensor.device)
            return Later(self._fetched, len(self._sums) - 1)  # type: ignore[return-value]

    def keep(self, tensor: torch.Tensor, layout: Layout, event: int, position: int, what: Keep) -> None:
        if layout.numpy_dtype is None or is_huge_broadcast(layout) or capturing_graph(tensor):
            return
        with private.no_torch_function(), private.no_dispatch(), self._streams.reading(tensor):
            self._devices.add(tensor.device)
            for form in self._recorder.values.forms(layout.nbytes, what):
                if form is Form.SKETCH:
                    self._sketches.append((event, position, sketch_sums(_flat(tensor.detach()))))
                elif form is Form.FULL or layout.nbytes <= _MAX_BYTES_FOR_ROWS:
                    copy = tensor.detach().to("cpu", non_blocking=True, copy=True)
                    self._copies.append((event, position, form, copy))
                    self._recorder.writer.pending_bytes += layout.nbytes

    def fetch(self) -> None:
        if not self._devices:
            return
        with private.no_torch_function(), private.no_dispatch():
            self._streams.wait_for_reads()
            for device in self._devices:
                if device.type not in ("cpu", "cuda"):
                    torch.accelerator.synchronize(device)
            self._fetched += [xxh3_64_intdigest(sums.tobytes()) for sums in _to_host(self._sums)]
            sketches = _to_host([sums for _, _, sums in self._sketches])
            for (event, position, _), sketch in zip(self._sketches, sketches, strict=True):
                self._recorder.writer.keep(event, position, Form.SKETCH, sketch.astype("<f8"))
            for event, position, form, copy in self._copies:
                self._recorder.values.store(event, position, to_array(copy), form)
        self._sums, self._fetched, self._sketches, self._copies, self._devices = [], [], [], [], set()

    def _capturing(self) -> bool:
        """Waiting for the device would break a CUDA graph that is being captured."""
        return bool(self._devices) and capturing()


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,))


def _to_host(results: list[torch.Tensor]) -> list[Array]:
    """One copy for each device."""
    places = defaultdict(list)
    for place, result in enumerate(results):
        places[result.device].append(place)
    found: dict[int, Array] = {}
    for group in places.values():
        found.update(zip(group, torch.stack([results[place] for place in group]).cpu().numpy(), strict=True))
    return [found[place] for place in range(len(results))]
