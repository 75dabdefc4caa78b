"""Findings name the library beneath the user's line."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import capture, compare_json, evidence, fit, only_finding, run, script

import bisect_repro


def from_gymnasium(code):
    import gymnasium

    env = gymnasium.make("CartPole-v1")
    exec(code)
    return [*env.reset()[0], *(env.action_space.sample() for _ in range(4))]


def from_webdataset(_):
    import webdataset

    with webdataset.TarWriter("shard.tar") as shard:
        for number in range(100):
            shard.write({"__key__": f"{number:03}", "cls": number})
    data = webdataset.WebDataset("shard.tar", shardshuffle=False).decode()
    return [sample["cls"] for sample in data.shuffle(100)][:8]


def from_albumentations(_):
    import albumentations as A

    transforms = [A.GaussNoise(p=1)]
    return A.Compose(transforms)(image=np.full((8, 8), 0.5, "float32"))["image"][0]


def from_optuna(_):
    import optuna

    study = optuna.create_study()
    return [study.ask().suggest_float("rate", 0, 1) for _ in range(8)]


USES = {
    "albumentations": from_albumentations,
    "gymnasium": from_gymnasium,
    "optuna": from_optuna,
    "webdataset": from_webdataset,
}


@pytest.fixture(autouse=True)
def no_look_for_updates(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")


def train_on(use, code=""):
    def train(_):
        row = torch.from_numpy(np.array(use(code), "float32"))
        fit(1, prepare=lambda _, inputs: inputs + row)

    return train


def test_the_advised_way_to_seed_an_environment_works(contrast):
    code = only_finding(contrast(train_on(from_gymnasium)), "rng").fix[-1]
    assert contrast(train_on(from_gymnasium, code)).verdict in ("identical", "equivalent")


@pytest.mark.parametrize("package", ["albumentations", "gymnasium", "optuna", "webdataset"])
def test_a_generator_made_in_a_library_is_named_with_it(contrast, package):
    report = contrast(train_on(USES[package]))
    finding = only_finding(report, "rng", 0)
    release = f"{package} {importlib.metadata.version(package)}"
    assert f"inside {release}, at {package}/" in evidence(finding)
    assert finding.origin[0].file.endswith("test_libraries.py")
    for suffix in ("txt", "md", "html", "json"):
        report.save(f"report.{suffix}")
        assert finding.origin_library.frame.function in Path(f"report.{suffix}").read_text().replace("\\", "")


def install(version, activation):
    site = Path(f"env-{version}/site-packages").resolve()
    script("acme_nets.py,,\n", site / f"acme_tools-{version}.dist-info/RECORD")
    script(f"import torch\ndef activate(x):\n    return {activation}\n", site / "acme_nets.py")
    return {"PYTHONPATH": str(site)}


def test_an_upgraded_library_is_named_with_its_changed_line():
    path = script("""
        import torch, acme_nets
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        acme_nets.activate(model(torch.randn(8, 4))).sum().backward()
        optimizer.step()
    """)
    capture("a.h5", sys.executable, path, env=install("1.0", "torch.nn.functional.leaky_relu(x, 0.1)"))
    capture("b.h5", sys.executable, path, env=install("2.0", "torch.nn.functional.leaky_relu(x, 0.2)"))
    _, report = compare_json("a.h5", "b.h5")
    (finding,) = report["findings"]
    assert (finding["cause"], finding["confidence"], finding["alternatives"]) == ("platform", "possible", ["config"])
    assert [frame["file"] for frame in finding["stack"]] == ["train.py"]
    library = finding["library"]
    assert (library["distribution"], library["version"]) == ("acme-tools", "1.0")
    assert (library["file"], library["line"]) == ("acme_nets.py", 3)
    assert "The code at acme_nets.py:3 changed between the runs" in " ".join(finding["evidence"])
    assert finding["fix"] == ["Install acme-tools==1.0 for both runs."]
    assert {"name": "acme-tools", "a": "1.0", "b": "2.0", "relevant": True} in report["context"]
    assert run("compare", "a.h5", "b.h5", "--bundle", "bug.zip").returncode == 1
    assert str(Path.cwd()) not in json.dumps(library)


def test_a_notebooks_cell_is_named():
    cells = [
        "import numpy as np, torch, bisect_repro",
        "def train():\n    rows = np.random.default_rng().normal(size=(4, 4))\n"
        "    torch.manual_seed(0)\n    torch.nn.Linear(4, 1)(torch.tensor(rows).float())",
        "for name in 'ab':\n    with bisect_repro.capture(name + '.h5'):\n        train()",
    ]
    program = f"from IPython import InteractiveShell\nfor cell in {cells!r}:\n"
    program += "    InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()"
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"IPYTHONDIR": "ipython"})
    finding = only_finding(bisect_repro.compare("a.h5", "b.h5"), "rng")
    assert (finding.origin[0].file, finding.origin[0].line) == ("Cell In[2]", 2)
    assert "its result reaches Cell In[2]:4" in evidence(finding)
