"""A model against its port: tensors pair by name."""

import zipfile

import numpy as np
import pytest
import torch
from support import FIXTURES, capture, compare_json, evidence, only_finding, run
from torch import nn

import bisect_repro
from bisect_repro.comparison.names import NameMap
from bisect_repro.errors import BisectReproError

MAP = ["--map=first=Dense_0", "--map=norm=LayerNorm_0", "--map=last=Dense_1"]


def test_the_wrong_constant_of_a_jax_port_is_found_at_its_layer():
    capture("a.h5", FIXTURES / "port/original.py")
    capture("b.h5", FIXTURES / "port/in_jax.py", options=["--inside"])
    capture("mended.h5", FIXTURES / "port/in_jax.py", "--mended", options=["--inside"])

    status, report = compare_json("a.h5", "b.h5", *MAP, "--bundle", "ticket.zip")

    (finding,) = report["findings"]
    assert (status, finding["module"], report["tolerance"]["pattern"]) == (1, "norm", "jump")
    assert "In run B it is LayerNorm_0, at" in finding["evidence"][1] and "in_jax.py:15" in finding["evidence"][1]
    assert "Runs agree within tolerance" in run("compare", "a.h5", "mended.h5", *MAP).stdout
    assert "Compare them with --tolerant" in run("compare", "a.h5", "b.h5").stderr
    with zipfile.ZipFile("ticket.zip") as bundle:
        bundle.extractall("ticket")
        assert " ".join(MAP) in bundle.read("README.txt").decode()
    assert compare_json("ticket/a.h5", "ticket/b.h5", *MAP)[1]["findings"][0]["module"] == "norm"


IMAGES = np.random.default_rng(0).normal(size=(2, 3, 4, 4)).astype("float32")


def record_pair(slope, *, warm_up=False, budget="1MB"):
    """A PyTorch model with channels first, and a NumPy port with channels last that does its work in another order."""
    model = nn.ModuleDict({"blocks": nn.Sequential(nn.PReLU(init=0.2), nn.PReLU(init=0.1))})
    with bisect_repro.capture("a.h5", model=model, budget=budget) as recording:
        model["blocks"](torch.tensor(IMAGES))
        recording.step()
    with bisect_repro.capture("b.h5", budget=budget) as recording:
        first = np.maximum(IMAGES, 0.2 * IMAGES).transpose(0, 2, 3, 1)
        if warm_up:
            recording.record("block0", first * 0)
        recording.record("block1", np.maximum(first, slope * first))
        recording.record("block0", first)
        recording.step()


@pytest.mark.parametrize("warm_up", [False, True])
def test_axes_order_and_extra_calls_do_not_matter(warm_up):
    record_pair(0.1, warm_up=warm_up)
    report = bisect_repro.compare("a.h5", "b.h5", names={"blocks.*": "block*"})
    assert (report.verdict, report.to_dict()["compared"]["layers"]) == ("equivalent", 2)
    assert "In run A, 'blocks' had no partner" in str(report)


def test_a_layer_pairs_with_a_recorded_tensor():
    record_pair(0.11)
    report = bisect_repro.compare("a.h5", "b.h5", names={"blocks.*": "block*"})
    report.save("report.html")
    finding = only_finding(report, "unexplained", 0)
    assert (finding.module, "In run B it is block1" in evidence(finding)) == ("blocks.1", True)


@pytest.mark.parametrize(
    ("names", "budget", "message"),
    [
        ({}, "1MB", "share no named tensor.*'blocks.0'.*'block1'.*--map"),
        ({"blokcs.0": "block0"}, "1MB", "'blokcs.0' in the mapping matches nothing"),
        ({"blocks.0": "blokc0"}, "1MB", "'blokc0' in the mapping matches nothing"),
        ({"blocks.*": "block0"}, "1MB", r"as many \* on each side"),
        (["blocks.0=block0"], "1MB", "must be a dict"),
        ({"blocks.*": "block*"}, 0, "larger --budget"),
    ],
)
def test_agreement_never_rests_on_nothing(names, budget, message):
    record_pair(0.11, budget=budget)
    with pytest.raises(BisectReproError, match=message):
        bisect_repro.compare("a.h5", "b.h5", names=names)


def test_a_mapping_prefers_whole_names_and_takes_other_characters_as_they_are():
    names = NameMap({"h.*.fc*": "Block_*/Dense_*", "h.0.fc1": "stem", "a[0]": r"\1"})
    assert [*map(names.translate, ["h.12.fc2", "h.0.fc1", "a[0]", "hx0.fc1"])] == [
        "Block_12/Dense_2",
        "stem",
        r"\1",
        "hx0.fc1",
    ]
