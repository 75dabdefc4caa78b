"""The digests and sketches meant for accelerators, run on the CPU."""

import itertools
import random

import numpy as np
import pytest
import torch
from support import batch, evidence, fit, mlp, only_finding, update

import bisect_repro
from bisect_repro.adapters.pytorch.device import formulas, pending
from bisect_repro.adapters.pytorch.device.formulas import ROW, multiply_in_floats, row_sums, sketch_sums
from bisect_repro.adapters.pytorch.device.tray import Tray, bytes_of
from bisect_repro.adapters.pytorch.memory.tensors import to_array
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.sketch import BLOCK, sketch

TRAY = Tray(torch.device("cpu"))
SIZES = [2, 7, 1000, 2**15 + 5, 2**20 + 2**16 + 3]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]


def digest(tensor):
    return digests([tensor])[0]


def digests(tensors):
    for number, tensor in enumerate(tensors):
        TRAY.add(number, [bytes_of(tensor)])
    return [sums[start:stop].numpy().tobytes() for sums, places in TRAY.take() for _, start, stop in places]


def sample(size, dtype):
    return torch.randn(size, generator=torch.Generator().manual_seed(size)).to(dtype)


def flipped(tensor, *places):
    """Each place is an element and one of its bits."""
    data = tensor.clone().view(torch.uint8).reshape(len(tensor), -1)
    for element, bit in places:
        data[element, bit // 8] ^= 1 << bit % 8
    return data.reshape(-1).view(tensor.dtype)


@pytest.mark.parametrize(("size", "dtype"), list(itertools.product(SIZES, DTYPES)))
def test_reordering_sign_flips_and_paired_bit_flips_change_the_digest(size, dtype):
    values, chance, top = sample(size, dtype), random.Random(size), 8 * dtype.itemsize - 1
    raw = values.view(torch.uint8).reshape(size, -1)
    changed = [raw.flip(0), raw.roll(1, 0), raw.roll(2**15, 0)]
    changed = [other.reshape(-1).view(dtype) for other in changed if not torch.equal(other, raw)]
    for _ in range(3 if size > 10**5 else 30):
        first, second, bit = *chance.sample(range(size), 2), chance.randrange(top)
        changed += [flipped(values, (first, top)), flipped(values, (first, top), (second, top))]
        changed.append(flipped(values, (first, bit), (second, bit)))
    if size > 2**15:  # the same key meets both of these
        changed.append(flipped(values, (0, top), (2**15, top)))
    own = digest(values)
    assert own == digest(values.clone())
    assert own not in digests(changed)


def test_masks_with_equally_many_ones_all_differ():
    generator = torch.Generator().manual_seed(0)
    masks = [(torch.randperm(4096, generator=generator) < 2048).float() for _ in range(200)]
    assert len(set(map(digest, masks))) == 200


def test_a_digest_does_not_depend_on_the_tensors_beside_it():
    tensors = [sample(size, torch.float32) for size in (3, 60_000, 2**16, 5) * 40]
    assert digests(tensors) == list(map(digest, tensors))


def test_a_device_with_no_product_of_bytes_gets_the_same_sums():
    rows = torch.randint(-128, 128, (64, ROW), dtype=torch.int8)
    rows[0] = -128
    keys, _ = formulas._keys_on(rows.device)
    with torch.autocast("cpu"):
        assert torch.equal(multiply_in_floats(rows, keys), row_sums(rows))
    assert torch.equal(row_sums(rows).long(), rows.long() @ keys.long())


def test_the_digest_ignores_where_the_memory_starts():
    values = sample(9, torch.bfloat16)
    assert digest(values[1:]) == digest(values[1:].clone())


def assert_same_sketch_as_on_the_host(values):
    on_host = sketch(to_array(values))
    assert np.abs(sketch_sums(values).numpy() - on_host).max() <= 1e-6 * np.abs(on_host).max()


@pytest.mark.parametrize("size", [5, 4000, BLOCK, 33 * BLOCK + 17])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16, torch.int64, torch.bool])
def test_sketches_match_the_hosts(size, dtype, monkeypatch):
    monkeypatch.setattr(formulas, "_BLOCKS_AT_ONCE", 8)
    assert_same_sketch_as_on_the_host((sample(size, torch.float32) * 100).to(dtype))


@pytest.mark.parametrize(("value", "dtype"), [(3e38, torch.float32), (3e38, torch.bfloat16), (6e-8, torch.float16)])
def test_sketches_of_extreme_values_and_of_more_blocks_than_have_signs(value, dtype):
    assert_same_sketch_as_on_the_host(torch.full((258 * BLOCK,), value, dtype=dtype))


@pytest.mark.parametrize("level", ["ops", "layers", "steps"])
def test_a_run_is_left_alone_and_agrees_with_itself(record, level):
    trained = []
    paths = [record(lambda: trained.append(fit()), digest="device", level=level) for _ in range(2)]
    assert bisect_repro.compare(*paths).verdict == "identical"
    assert all(map(torch.equal, trained[0].parameters(), fit().parameters()))
    with Reader(paths[0]) as run:
        sites = [site for site in run.sites if site.op != "final state"]  # which is read on the host, once
        assert {slot.digest for site in sites for slot in site.slots if slot.device} == {"row-sums-64"}


def test_the_same_values_are_kept_as_on_the_host(record):
    with bisect_repro.load(record(fit, digest="device")) as device, bisect_repro.load(record(fit)) as host:
        assert list(device.activations(1)) == list(host.activations(1)) == ["0", "1", "2", "3", ""]
        assert all(np.array_equal(device.activation(1, name), host.activation(1, name)) for name in host.layers(1))


def nudged(faulty):
    fit(prepare=lambda step, inputs: inputs * (1.001 if faulty and step == 2 else 1.0))


def test_a_fault_is_found_and_measured_from_device_sketches(contrast):
    finding = only_finding(contrast(nudged, digest="device", budget=0), "config", step=2)
    assert 3e-4 < finding.difference["relative_error"] < 3e-3


def test_a_change_with_no_op_is_still_corruption(contrast):
    def train(faulty):
        def damage(step, model):
            if faulty and step == 2:
                stray[0][0, 0] += 1

        stray = []

        def build():
            model = mlp()
            stray.append(model[0].weight.detach().numpy())
            return model

        fit(build=build, before=damage)

    assert "0.weight" in evidence(only_finding(contrast(train, digest="device"), "corruption", step=2))


@pytest.mark.parametrize("budget", [0, "1MB"])
def test_a_host_capture_compares_with_a_device_one(record, budget):
    host, device, faulty = (
        record(nudged, fault, digest=digest, budget=budget)
        for fault, digest in ((False, "host"), (False, "device"), (True, "device"))
    )
    report = bisect_repro.compare(host, device)
    assert (report.verdict, report.to_dict()["harmless"]) == ("equivalent", [])
    assert "--digest device" in str(report)
    for options in ({}, {"tolerant": True}):
        assert bisect_repro.compare(host, faulty, **options).findings[0].step == 2


def test_results_are_fetched_once_for_each_commit_and_never_during_graph_capture(tmp_path, monkeypatch):
    fetches, capturing, to_host = [], [False], pending._to_host
    monkeypatch.setattr(pending, "_to_host", lambda results: fetches.append(len(results)) or to_host(results))
    monkeypatch.setattr(pending, "capturing", lambda: capturing[0])
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with bisect_repro.capture("a.h5", digest="device"):
        update(model, optimizer, *batch(0))
        fetches.clear()
        update(model, optimizer, *batch(1))
        assert len(fetches) == 2  # the digests and the sketches
        capturing[0] = True
        update(model, optimizer, *batch(2))
        assert len(fetches) == 2
        capturing[0] = False
    with bisect_repro.load("a.h5") as trace:
        assert trace.activation(2, "3").shape == (12, 2)
