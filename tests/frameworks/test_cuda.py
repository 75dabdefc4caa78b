"""Real faults on a real GPU. Skipped without one."""

import pytest
import torch
from check_support import check, verdicts
from support import FIXTURES, capture, compare_json, fit, mlp, script
from torch import nn

import bisect_repro
from bisect_repro.trace.reader import Reader

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ATTEMPTS = 5


def first_finding(record, work, **options):
    """A race does not show every time."""
    reference = record(work, **options)
    for _ in range(ATTEMPTS):
        report = bisect_repro.compare(reference, record(work, **options))
        if report.findings:
            return report.findings[0]
    return pytest.skip(f"this GPU gave the same bits in {ATTEMPTS + 1} runs")


def test_recording_is_neutral_and_equal_runs_are_identical(record):
    weights = []

    def train():
        torch.manual_seed(0)
        model = mlp().cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            model(torch.randn(12, 8, device="cuda")).square().mean().backward()
            optimizer.step()
        weights.append(torch.cat([model[0].weight.flatten().cpu(), torch.cuda.get_rng_state()]))

    train()
    assert bisect_repro.compare(record(train), record(train)).verdict == "identical"
    assert torch.equal(weights[0], weights[1])


def copy_to_host():
    product = torch.randn(4096, 4096, device="cuda")
    host = (product @ product).to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    host.sum()


def view_before_waiting():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        product = torch.randn(4096, 4096, device="cuda")
        product = product @ product
    rows = product[1:]
    torch.cuda.current_stream().wait_stream(side)
    rows.sum().item()


def opaque_buffers():
    inputs = torch.randn(5, 2, 16, device="cuda")
    nn.LSTM(16, 16, num_layers=2, dropout=0.1).cuda()(inputs)
    nn.MultiheadAttention(16, 2, dropout=0.1).cuda()(inputs, inputs, inputs, need_weights=False)


def ctc_with_lengths_on_the_host():
    scores = torch.randn(9, 2, 5, device="cuda").log_softmax(2)
    labels = torch.ones(2, 3, dtype=torch.long, device="cuda")
    nn.functional.ctc_loss(scores, labels, torch.tensor([9, 7]), torch.tensor([3, 2]))


def graph():
    values, captured = torch.randn(100, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        result = values + torch.rand_like(values)
    captured.replay()
    result.sum().item()


@pytest.mark.parametrize(
    "work", [copy_to_host, view_before_waiting, opaque_buffers, ctc_with_lengths_on_the_host, graph]
)
def test_equal_runs_agree(record, work):
    def seeded():
        torch.manual_seed(0)
        work()

    seeded()  # the first graph and the first RNN set up more than later ones
    assert bisect_repro.compare(record(seeded), record(seeded)).verdict == "identical"


def test_a_seed_given_before_cuda_starts():
    path = script("""
        import sys, torch
        torch.cuda.manual_seed_all(int(sys.argv[1]))
        torch.rand(4, device="cuda")
    """)
    capture("a.h5", path, "1")
    capture("b.h5", path, "2")
    finding = compare_json("a.h5", "b.h5")[1]["findings"][0]
    assert (finding["cause"], finding["origin"][0]["line"]) == ("rng", 3)


def test_benchmark_mode():
    for output in ("a.h5", "b.h5"):
        capture(output, FIXTURES / "cudnn_algorithm.py", options=["--kernels"])
    findings = compare_json("a.h5", "b.h5")[1]["findings"]
    if not findings:
        pytest.skip("cuDNN chose the same deterministic algorithms twice")
    assert (findings[0]["cause"], "convolution" in findings[0]["op"]) == ("cudnn-algorithm", True)


def test_convolution_backward(record):
    def work():
        torch.manual_seed(0)
        nn.Conv2d(3, 8, 5).cuda()(
            torch.randn(64, 3, 96, 96, device="cuda", requires_grad=True)
        ).square().sum().backward()

    finding = first_finding(record, work, kernels=True)
    assert (finding.cause, finding.op) == ("cudnn-algorithm", "aten.convolution_backward")


def test_index_add(record):
    def work():
        torch.manual_seed(0)
        rows = torch.randint(8, (500_000,), device="cuda")
        torch.zeros(8, 16, device="cuda").index_add_(0, rows, torch.randn(500_000, 16, device="cuda"))

    finding = first_finding(record, work)
    assert (finding.cause, finding.op) == ("atomic-reduction", "aten.index_add_")
    assert "cuDNN did not run this op." in finding.evidence


def test_bilinear_upsampling(record):
    def work():
        torch.manual_seed(0)
        images = torch.randn(8, 16, 16, 16, device="cuda", requires_grad=True)
        nn.functional.interpolate(images, scale_factor=8, mode="bilinear").square().sum().backward()

    finding = first_finding(record, work)
    assert (finding.cause, finding.op) == ("atomic-reduction", "aten.upsample_bilinear2d_backward")


def test_tf32(contrast, monkeypatch):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or later")

    def work(short):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32" if short else "ieee")
        torch.manual_seed(0)
        nn.Linear(512, 512).cuda()(torch.randn(512, 512, device="cuda"))

    assert contrast(work).findings[0].cause == "precision"
    assert contrast(work, compare={"tolerant": True}).verdict == "equivalent"


def test_cpu_against_gpu_within_tolerance(contrast):
    def train(on_gpu):
        device = "cuda" if on_gpu else "cpu"
        model = fit(0, build=lambda: mlp(0)).to(device)
        model(torch.randn(12, 8).to(device)).square().mean().backward()

    assert contrast(train, compare={"tolerant": True}).verdict == "equivalent"


def test_digests_on_the_gpu_are_those_of_the_cpu(record):
    def work(device):
        for size in (3, 2**16, 2**24 + 5):
            torch.arange(size).to(device).clone()

    def digests(device):
        with Reader(record(work, device, digest="device")) as run:
            return [event.operands[-1].digest for event in run.events(0, "op") if event.site.op == "aten.clone"]

    assert digests("cuda") == digests("cpu")


def test_replays_of_a_whole_step_in_a_graph(contrast):
    def train(faulty):
        torch.manual_seed(0)
        model, batch = nn.Linear(8, 8).cuda(), torch.randn(4, 8, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step():
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        with torch.cuda.stream(torch.cuda.Stream()):
            step()
        torch.cuda.synchronize()
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            step()
        for replay in range(3):
            batch.mul_(1.5 if faulty and replay == 1 else 1.0)
            captured.replay()

    report = contrast(train)
    assert (report.findings[0].step, report.to_dict()["runs"][0]["steps"]) == (3, 5)


def test_atomics_in_a_triton_kernel():
    pytest.importorskip("triton")
    path = script("""
        import torch, triton, triton.language as tl

        @triton.jit
        def add_up(source, target):
            places = tl.arange(0, 64)
            tl.atomic_add(target + places, tl.load(source + tl.program_id(0) * 64 + places))

        torch.manual_seed(0)
        rows, total = torch.randn(50_000, 64, device="cuda"), torch.zeros(64, device="cuda")
        add_up[(len(rows),)](rows, total)
        print(total.sum().item())
    """)
    capture("a.h5", path)
    capture("b.h5", path)
    finding = compare_json("a.h5", "b.h5")[1]["findings"][0]
    assert (finding["cause"], finding["op"]) == ("atomic-reduction", "add_up")


def test_check_proves_a_race():
    path = script("""
        import torch
        torch.manual_seed(0)
        rows = torch.randint(8, (500_000,), device="cuda")
        summed = torch.zeros(8, 16, device="cuda").index_add_(0, rows, torch.randn(500_000, 16, device="cuda"))
        torch.nn.Linear(16, 16).cuda()(summed)
    """)
    assert verdicts(check(path)[1]) == [("atomic-reduction", "proven")]
