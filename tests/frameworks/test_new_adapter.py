"""A framework is added with one file and one line in a table, as docs/contributing/architecture.md says."""

import sys
from importlib import import_module, invalidate_caches

import numpy as np
import pytest
from support import only_finding, script, sources

import bisect_repro
from bisect_repro import adapters
from bisect_repro.adapters.registry import ADAPTERS

pytestmark = pytest.mark.quick

FRAMEWORK = """
    __version__, LANES = "1.0", 1

    def total(values):
        return values.reshape(LANES, -1).cumsum(1)[:, -1].sum()
"""
ADAPTER = """
    import toy
    from bisect_repro.recording.advice import influence
    from bisect_repro.recording.hooking.hooks import Hooks
    from bisect_repro.recording.objects.named import array_reading
    from bisect_repro.recording.compiled.variables import site_here
    from bisect_repro.trace.events import Kind, Role
    from bisect_repro.trace.notes import AdviceNote

    class FrameworkAdapter(Hooks):
        advice = AdviceNote(module="toy", influences=[influence("lanes", "threads", "toy.LANES = {}")])

        def describe(self):
            return {"toy": toy.__version__}

        def attach(self):
            self.wrap(toy, "total", self._total)

        def _total(self, original, values):
            result = original(values)
            with self.guard:
                self.advise()
                site = site_here(self.recorder, Kind.OP, "toy.total", self.stack())
                operands = [array_reading("values", values, Role.INPUT), array_reading("result", result)]
                self.recorder.emit(site._replace(settings=(("lanes", toy.LANES),)), operands)
            return result

        def owns(self, value):
            return False

        def reading(self, name, tensor):
            return array_reading(name, tensor)

        def name_model(self, model):
            return False

        def finish(self):
            pass

        def detach(self):
            self.remove()
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    script(FRAMEWORK, "toy.py")
    script(ADAPTER, "adapters/toy/adapter.py")
    monkeypatch.setitem(ADAPTERS, "toy", "toy")
    monkeypatch.setattr(adapters, "__path__", [*adapters.__path__, str(tmp_path / "adapters")])
    monkeypatch.syspath_prepend(tmp_path)
    invalidate_caches()
    yield import_module("toy")
    for name in ("toy", "bisect_repro.adapters.toy", "bisect_repro.adapters.toy.adapter"):
        sys.modules.pop(name, None)


def test_its_ops_are_recorded_and_its_advice_explains_them(toy, contrast):
    def train(faulty):
        toy.LANES = 4 if faulty else 1
        toy.total(np.linspace(0, 1, 4096, dtype="float32") ** 3)

    finding = only_finding(contrast(train), "threads")

    assert (finding.op, finding.fix) == ("toy.total", ["toy.LANES = 1"])
    assert "toy.total(np.linspace" in sources(finding)


def test_a_release_that_does_not_fit_never_ends_the_run(toy, capsys):
    del toy.total

    with bisect_repro.capture("a.h5", model=object()) as run:
        run.record("x", 1.0)

    assert capsys.readouterr().err.count("toy 1.0 is not supported") == 1
    with bisect_repro.load("a.h5") as trace:
        assert trace.recorded(0, "x") == 1.0
