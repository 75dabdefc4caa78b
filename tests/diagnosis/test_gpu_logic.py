"""The reasoning about CUDA ops, on captures written by hand, and kernel names on the CPU."""

import _thread
import itertools
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import evidence, fit, only_finding, sources
from torch.torch_version import TorchVersion

import bisect_repro
from bisect_repro.adapters.pytorch import settings
from bisect_repro.adapters.pytorch.advice import ADVICE, DEVICE_GENERATOR, deterministic_mode
from bisect_repro.adapters.pytorch.device import kernel_names
from bisect_repro.adapters.pytorch.device.kernel_names import ProfilerTrace
from bisect_repro.adapters.pytorch.ops.races import may_race
from bisect_repro.trace.events import NO_EVENT, Kind, Phase, Role, Seeding, Site, Slot, Tag
from bisect_repro.trace.layout import Form
from bisect_repro.trace.notes import End, Environment
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.writer import Writer

CUDNN = {"backend": "Cudnn", "cudnn.enabled": True, "cudnn.benchmark": False, "cudnn.deterministic": False}
CONVOLUTION = {"op": "aten.convolution", "tags": {Tag.CONVOLUTION, Tag.CUDNN}, "settings": CUDNN}
BACKWARD = CONVOLUTION | {"op": "aten.convolution_backward", "phase": Phase.BACKWARD}
TIMED = {"settings": CUDNN | {"cudnn.benchmark": True}}


def write(path, output, op, tags=(), settings=None, phase=Phase.FORWARD, kernels=None, gpu="A100", device="cuda:0"):
    slots = tuple(Slot(role, role, "float32", (4,), (1,), device) for role in (Role.INPUT, Role.OUTPUT))
    writer = Writer(Path(path))
    for note in (ADVICE, Environment({"GPU": gpu}), End("complete")):
        writer.note(note)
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


ROW, GRID, IDS = torch.ones(9), torch.ones(3, 3), torch.arange(9)


@pytest.mark.parametrize(
    ("op", "arguments", "device", "mode", "races"),
    [
        ("index_add_", {"self": ROW}, "cuda:0", "off", True),
        ("index_add_", {"self": IDS}, "cuda:0", "off", False),
        ("index_add_", {"self": ROW}, "cuda:0", "warn only", False),
        ("index_add_", {"self": ROW}, "cpu", "off", False),
        ("index_reduce", {"self": ROW, "reduce": "mean"}, "cuda:0", "warn only", True),
        ("index_put_", {"self": ROW, "indices": [IDS]}, "cuda:0", "off", True),
        ("index_put_", {"self": ROW, "indices": [IDS > 2]}, "cuda:0", "off", False),
        ("scatter_", {"self": ROW, "src": ROW}, "cuda:0", "off", True),
        ("scatter_", {"self": ROW, "value": 1}, "cuda:0", "off", False),
        ("scatter_reduce", {"self": ROW, "reduce": "amax"}, "cuda:0", "off", False),
        ("scatter_reduce", {"self": ROW, "reduce": "sum"}, "cuda:0", "warn only", False),
        ("scatter_reduce", {"self": ROW, "reduce": "prod"}, "cuda:0", "warn only", True),
        ("cumsum", {"self": ROW, "dim": -1}, "cuda:0", "off", True),
        ("cumsum", {"self": IDS, "dim": 0}, "cuda:0", "off", False),
        ("cumsum", {"self": GRID, "dim": 0}, "cuda:0", "off", False),
        ("cumprod", {"self": ROW, "dim": 0}, "cuda:0", "warn only", True),
        ("bincount", {"self": IDS}, "cuda:0", "off", False),
        ("nll_loss2d_forward", {"reduction": 0}, "cuda:0", "off", False),
        ("nll_loss2d_forward", {"reduction": 1}, "cuda:0", "off", True),
        ("median", {"self": GRID, "dim": 0}, "cuda:0", "off", True),
        ("upsample_bilinear2d_backward", {}, "cuda:0", "off", True),
        ("upsample_nearest2d_backward", {}, "cuda:0", "off", False),
        ("_scaled_dot_product_efficient_attention_backward", {}, "cuda:0", "warn only", True),
        ("_scaled_dot_product_efficient_attention_backward", {}, "cuda:0", "on", False),
        ("mm", {}, "cuda:0", "off", False),
    ],
)
def test_table_of_races(op, arguments, device, mode, races):
    packet = getattr(torch.ops.aten, op)
    schemas = [getattr(packet, overload)._schema for overload in packet.overloads()]
    assert any(arguments.keys() <= {argument.name for argument in schema.arguments} for schema in schemas)
    assert may_race(op, arguments, device, {"deterministic algorithms": mode, "threads": 2}) == races


def test_every_declared_cuda_setting_can_be_read():
    read = dict(settings.kernel_settings(None, "cuda:0") + settings.kernel_settings(None, "cpu"))
    declared = {influence.fact for influence in ADVICE.influences}
    assert read.keys() <= declared
    assert (read["CUDA matmul precision"], read["cudnn.benchmark"]) == ("ieee", False)
    assert "cudnn.benchmark" not in dict(settings.kernel_settings(frozenset({Tag.CUDNN, Tag.RNN}), "cuda:0"))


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
    assert ProfilerTrace(events).kernels_beneath(op, on_gpu=True) == ["ours"]
    without_cupti = [op, event("cpu_op", "aten::cudnn_convolution", 11, 5)]
    assert ProfilerTrace(without_cupti).kernels_beneath(op, on_gpu=True) == []


def test_on_a_cpu_the_profiler_names_the_ops_beneath(record):
    def work():
        torch.nn.Conv2d(16, 32, 3)(torch.ones(8, 16, 24, 24))

    with Reader(record(work, kernels=True)) as capture:
        (convolution,) = [event for event in capture.events(0) if event.site.op == "aten.convolution"]
        assert "aten::mkldnn_convolution" in capture.kernels(convolution)
        assert convolution.setting("backend") == "Mkldnn"


def test_a_failing_profiler_ends_the_recording_and_not_the_run(record, monkeypatch, capsys):
    monkeypatch.setattr(torch.profiler.profile, "start", lambda _: 1 / 0)
    products = []
    record(lambda: products.append(GRID @ GRID), kernels=True)
    assert products[0].sum() == 27
    assert "recording stopped" in capsys.readouterr().err


def test_a_convolution_in_inference_mode_has_its_back_end(record):
    @torch.inference_mode()
    def work():
        torch.nn.Conv2d(16, 32, 3, padding="same")(torch.ones(8, 16, 24, 24))
        torch.nn.ConvTranspose2d(16, 32, 3)(torch.ones(8, 16, 24, 24))

    with Reader(record(work)) as capture:
        backends = [dict(site.settings).get("backend") for site in capture.sites if site.op.startswith("aten.conv")]
    assert backends == ["Mkldnn", "MkldnnTranspose"]


def test_a_seed_that_waits_for_cuda_to_start_keeps_its_generator_and_line(contrast, monkeypatch):
    def work(other):
        stand_in = torch.Generator()
        torch.cuda.manual_seed_all(1 + other)
        monkeypatch.setattr(torch.cuda, "default_generators", (stand_in,))
        stand_in.manual_seed(1 + other)  # as CUDA does when it starts
        torch.rand(4, generator=stand_in)

    finding = only_finding(contrast(work), "rng")
    assert f"{DEVICE_GENERATOR} was seeded differently" in evidence(finding)
    assert "manual_seed_all" in sources(finding)


def test_a_generator_restored_by_a_device_thread_keeps_its_history(record):
    def backward(hook):
        leaf = torch.ones((), requires_grad=True)
        leaf.register_hook(lambda _: hook())
        leaf.clone().backward()

    def restore():
        torch.set_rng_state(torch.get_rng_state())

    def in_device_thread():
        done = threading.Event()
        _thread.start_new_thread(lambda: (backward(restore), done.set()), ())  # `threading` does not start those
        done.wait()

    with Reader(record(lambda: (torch.manual_seed(0), torch.rand(4), backward(in_device_thread)))) as capture:
        (restored,) = [event for event in capture.events(0) if event.site.op == Seeding.RESTORED]
        (draw,) = [event for event in capture.events(0) if event.site.op == "aten.rand"]
        assert restored.of_role(Role.GENERATOR)[0].source == draw.index


def test_a_buffer_with_gaps_is_not_digested_even_if_it_is_older_than_the_capture(contrast):
    scores, lengths = torch.zeros(9, 2, 5).log_softmax(2), ([9, 4], [3, 1])
    labels = torch.ones(2, 3, dtype=torch.long)
    loss, log_alpha = torch.ops.aten._ctc_loss(scores, labels, *lengths)
    buffers = [log_alpha.clone(), log_alpha.clone()]
    for garbage, buffer in enumerate(buffers):
        buffer[1, 4:] = garbage

    def work(second):
        torch.ops.aten._ctc_loss_backward(torch.ones(2), scores, labels, *lengths, loss, buffers[second], 0)

    assert contrast(work).verdict == "identical"


def test_the_profiler_starts_once_for_a_window(record, monkeypatch):
    started, start = [], kernel_names.profile.start
    monkeypatch.setattr(kernel_names.profile, "start", lambda profiler: started.append(1) or start(profiler))
    with Reader(record(fit, 6, kernels=True, steps="1:3,4:")) as run:
        products = [event for step in (1, 2, 4, 5) for event in run.events(step, "op") if "matmul" in event.site.tags]
        assert (len(started), len(products) > 12) == (2, True)
        assert all(event.site.op.replace(".", "::") in run.kernels(event) for event in products)


def test_the_scripts_own_profiler_takes_over(record):
    def work():
        fit(1)
        with torch.profiler.profile() as theirs:
            fit(1)
        assert "aten::addmm" in {event.name for event in theirs.events()}

    with Reader(record(work, kernels=True)) as run:
        assert run.status == "complete"
        assert any("own profiler" in note for note in run.noted.blind_spots)


@pytest.mark.parametrize(
    ("version", "has_cuda", "needed"),
    [("2.9.1+cu128", True, True), ("2.9.1", False, False), ("2.10.0a0+git1", True, False), ("2.13.0", True, False)],
)
def test_the_workspace_variable_is_advised_only_where_strict_mode_needs_it(version, has_cuda, needed):
    code = deterministic_mode(TorchVersion(version), has_cuda)
    assert ("CUBLAS_WORKSPACE_CONFIG" in " ".join(code), code[-1]) == (
        needed,
        "torch.use_deterministic_algorithms(True)",
    )


@torch.library.custom_op("extension::add_up", mutates_args=())
def add_up(values: torch.Tensor, deterministic: bool) -> torch.Tensor:
    return values * (1 + next(ROUNDINGS) * 2**-23)


ROUNDINGS = itertools.cycle([0, 1])


@pytest.mark.parametrize(("deterministic", "cause"), [(False, "atomic-reduction"), (True, "unexplained")])
def test_an_extension_races_unless_its_own_argument_forbids_it(record, deterministic, cause):
    def work():
        torch.manual_seed(0)
        torch.nn.Linear(8, 8)(add_up(torch.randn(4, 8), deterministic))

    finding = only_finding(bisect_repro.compare(record(work), record(work)), cause)
    assert ("deterministic=True" in finding.fix[0] if finding.fix else False) != deterministic
    assert not finding.remedies
