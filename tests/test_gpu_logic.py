"""The reasoning about CUDA ops, on captures written by hand, and kernel names on the CPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import evidence, only_finding

import bisect_repro
from bisect_repro.adapters.pytorch import settings
from bisect_repro.adapters.pytorch.advice import ADVICE
from bisect_repro.adapters.pytorch.kernels import kernels_beneath
from bisect_repro.adapters.pytorch.races import may_race
from bisect_repro.trace.events import NO_EVENT, Kind, Phase, Role, Site, Slot, Tag
from bisect_repro.trace.layout import Form
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.writer import Writer

CUDNN = {"backend": "Cudnn", "cudnn.enabled": True, "cudnn.benchmark": False, "cudnn.deterministic": False}
CONVOLUTION = {"op": "aten.convolution", "tags": {Tag.CONVOLUTION, Tag.CUDNN}, "settings": CUDNN}
BACKWARD = CONVOLUTION | {"op": "aten.convolution_backward", "phase": Phase.BACKWARD}
TIMED = {"settings": CUDNN | {"cudnn.benchmark": True}}


def write(path, output, op, tags=(), settings=None, phase=Phase.FORWARD, kernels=None, gpu="A100", device="cuda:0"):
    slots = tuple(Slot(role, role, "float32", (4,), (1,), device) for role in (Role.INPUT, Role.OUTPUT))
    writer = Writer(Path(path))
    for name, note in {"advice": ADVICE, "environment": {"GPU": gpu}, "end": {"status": "complete"}}.items():
        writer.note(name, note)
    site = Site(Kind.OP, op, phase, slots, settings=tuple((settings or {}).items()), tags=frozenset(tags), derived=True)
    event = writer.add(writer.define(site), [1, output], [NO_EVENT] * 2, NO_EVENT)
    if kernels:
        writer.keep(event, 0, Form.KERNELS, np.frombuffer(kernels.encode(), np.uint8))
    writer.commit()
    writer.close()


@pytest.mark.parametrize(
    ("a", "b", "cause", "says"),
    [
        (
            CONVOLUTION | TIMED | {"kernels": "winograd"},
            {"kernels": "fft"},
            "cudnn-algorithm",
            "chose different algorithms",
        ),
        (CONVOLUTION | TIMED, {}, "cudnn-algorithm", "free to choose"),
        (BACKWARD | {"kernels": "wgrad_alg0"}, {}, "cudnn-algorithm", "algorithm is nondeterministic"),
        (BACKWARD, {}, "cudnn-algorithm", "cudnn.deterministic is off"),
        (CONVOLUTION, {}, "unexplained", "No recorded setting"),
        (CONVOLUTION | TIMED | {"kernels": "fft"}, {}, "unexplained", "No recorded setting"),
        (BACKWARD | {"settings": CUDNN | {"cudnn.deterministic": True}}, {}, "unexplained", "No recorded setting"),
        ({"op": "aten.index_add_", "tags": {Tag.RACING}} | TIMED, {}, "atomic-reduction", "cuDNN did not run this op"),
        ({"op": "vendor.fused"} | TIMED, {}, "unexplained", "cuDNN did not run this op"),
        (
            CONVOLUTION,
            {"settings": CUDNN | {"backend": "Slow2d", "cudnn.enabled": False}, "tags": {Tag.CONVOLUTION}},
            "kernel-choice",
            "cudnn.enabled",
        ),
        (
            {"op": "aten.mm", "tags": {Tag.MATMUL}, "settings": {"CUDA matmul precision": "ieee"}},
            {"settings": {"CUDA matmul precision": "tf32"}},
            "precision",
            "tf32",
        ),
        (
            {"op": "aten.sum", "settings": {"threads": 1}},
            {"settings": {"threads": 8}},
            "unexplained",
            "No recorded setting",
        ),
        (CONVOLUTION, {"gpu": "V100"}, "platform", "V100"),
        (CONVOLUTION, {"device": "cpu"}, "platform", "cuda in run A and cpu in run B"),
    ],
)
def test_cause_on_a_gpu(a, b, cause, says):
    write("a.h5", 2, **a)
    write("b.h5", 3, **a | b)
    finding = only_finding(bisect_repro.compare("a.h5", "b.h5"), cause)
    assert says in evidence(finding)
    assert not finding.alternatives


def test_two_causes_that_both_fit_are_both_named():
    write("a.h5", 2, **BACKWARD)
    write("b.h5", 3, **BACKWARD, gpu="V100")
    finding = bisect_repro.compare("a.h5", "b.h5").findings[0]
    assert (finding.confidence, {finding.cause, *finding.alternatives}) == ("possible", {"platform", "cudnn-algorithm"})


@pytest.mark.parametrize(
    ("op", "device", "mode", "races"),
    [
        ("index_add_", "cuda:0", "off", True),
        ("index_add_", "cuda:0", "warn only", False),
        ("index_add_", "cpu", "off", False),
        ("upsample_bilinear2d_backward", "cuda:0", "off", True),
        ("upsample_nearest2d_backward", "cuda:0", "off", False),
        ("_scaled_dot_product_efficient_attention_backward", "cuda:0", "warn only", True),
        ("_scaled_dot_product_efficient_attention_backward", "cuda:0", "on", False),
        ("mm", "cuda:0", "off", False),
    ],
)
def test_table_of_races(op, device, mode, races):
    assert hasattr(torch.ops.aten, op)
    assert may_race(op, {}, device, {"deterministic algorithms": mode, "threads": 2}) == races


def test_every_declared_cuda_setting_can_be_read():
    read = dict(settings.kernel_settings(None, "cuda:0") + settings.kernel_settings(None, "cpu"))
    declared = {entry["fact"] for entry in ADVICE["influences"]}
    assert read.keys() <= declared
    assert (read["CUDA matmul precision"], read["cudnn.benchmark"]) == ("ieee", False)


def test_kernels_are_joined_through_the_launch_and_not_by_time():
    def event(category, name, start, length, correlation=None, thread=1):
        return {
            "ph": "X",
            "cat": category,
            "name": name,
            "ts": start,
            "dur": length,
            "pid": 0,
            "tid": thread,
            "args": {"correlation": correlation},
        }

    op = event("cpu_op", "aten::convolution", 10, 10)
    events = [
        op,
        event("cuda_runtime", "cudaLaunchKernel", 5, 1, 1),
        event("cuda_runtime", "cudaLaunchKernel", 12, 1, 2),
        event("cuda_runtime", "cudaLaunchKernel", 13, 1, 3, thread=2),
        event("kernel", "earlier", 11, 2, 1, thread=7),
        event("kernel", "ours", 50, 2, 2, thread=7),
        event("kernel", "another thread's", 15, 2, 3, thread=7),
    ]
    assert kernels_beneath(events, op) == ["ours"]


def test_on_a_cpu_the_profiler_names_the_ops_beneath(record):
    def work():
        torch.nn.Conv2d(16, 32, 3)(torch.ones(8, 16, 24, 24))

    with Reader(record(work, kernels=True)) as capture:
        (convolution,) = [event for event in capture.events(0) if event.site.op == "aten.convolution"]
        assert "aten::mkldnn_convolution" in capture.kernels(convolution)
        assert convolution.setting("backend") == "Mkldnn"
