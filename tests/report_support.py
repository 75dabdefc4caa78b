"""What the tests of reports share: the program run in this process, and reports to render."""

import sys
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support import fit
from torch import nn

import bisect_repro
from bisect_repro.analysis.outcome import diagnose
from bisect_repro.cli.main import main
from bisect_repro.diagnosis.findings import Verdict
from bisect_repro.diagnosis.hypothesis import Confidence
from bisect_repro.reports.html.details import gather_details
from bisect_repro.reports.report import Report
from bisect_repro.trace.events import NO_EVENT, Frame, Kind, Phase, Role, Site, Slot
from bisect_repro.trace.layout import Clock, Form
from bisect_repro.trace.notes import End, RunNote
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.writer import Writer

MARKUP = "<img src=x onerror=alert(1)></style></details>```|**b**[l](u)&amp;\x1b[31m\u202e\n# h @all"
SHOWN_MARKUP = MARKUP.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e").replace("\n", r"\n")
LONG_LINE = "torch.backends.cudnn.benchmark = False  # " + "and a long comment " * 8 + "ends"


class Done(NamedTuple):
    status: int
    out: str
    err: str


def unpack(report, **options):
    said = " ".join(report.save_bundle("ticket.zip", **options))
    with zipfile.ZipFile("ticket.zip") as archive:
        archive.extractall("ticket")
    return said


def essence(report):
    fields = report.to_dict()
    names = ("cause", "confidence", "summary", "step", "op", "module", "stack", "origin", "loss_step")
    return fields["verdict"], [{name: finding[name] for name in names} for finding in fields["findings"]]


def compared_again(report, **options):
    """Compares the captures in a report's bundle, which must give the same result."""
    said = unpack(report)
    again = bisect_repro.compare("ticket/a.h5", "ticket/b.h5", **options)
    assert essence(again) == essence(report)
    assert "Comparing the trimmed captures" not in said
    return again


def program(capsys, *arguments):
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(sys, "argv", ["bisect-repro", *map(str, arguments)])
        main()
    return Done(stopped.value.code or 0, *capsys.readouterr())


def extra_draw(faulty):
    fit(6, before=lambda step, _: torch.rand(1) if faulty and step == 2 else None)


def write_run(
    path, *, faulty, steps=3, layers=2, ops=1, name="layer", source="y = f(x)", file="train.py", notes=(), size=1.0
):
    """A capture of a chain of layers, made with no framework. A faulty one differs from its very middle."""
    writer = Writer(Path(path))
    writer.note(RunNote(command=["python", "train.py"], level="ops", from_start=True))
    for note in notes:
        writer.copy_note(*note)
    slots = Slot(Role.INPUT, "self", "float32", (8, 8), (8, 1), "cpu"), Slot(Role.OUTPUT, "output", "float32", (8, 8))
    op = Site(Kind.OP, "mul", Phase.FORWARD, slots, (Frame(file, 7, "forward", source),), model="Net", derived=True)
    sites = [
        [writer.define(op._replace(kind=kind, slots=its_slots, module=f"{name}{number}")) for kind, its_slots in kinds]
        for number in range(layers)
        for kinds in [((Kind.OP, slots), (Kind.LAYER, slots[1:]))]
    ]
    values, fault = np.arange(1, 65, dtype=np.float32), (steps // 2, layers // 2)
    digest, last = 0, NO_EVENT
    for step in range(steps):
        writer.begin_step(step, Clock.UPDATES)
        for number, (work, layer) in enumerate(sites):
            differs = faulty and (step, number) >= fault
            for _ in range(ops):
                result = (digest * 6364136223846793005 + 1 + differs) % 2**64
                last, digest = writer.add(work, [digest, result], [last, NO_EVENT], NO_EVENT), result
            index = writer.add(layer, [digest], [last], NO_EVENT)
            writer.keep(index, 0, Form.FULL, values + np.float32(size if differs else 0))
        writer.commit()
    writer.note(End("complete", "", steps, Clock.UPDATES))
    writer.commit()
    writer.close()
    return Path(path)


def write_pair(**options):
    return [write_run(f"{side}.h5", faulty=side == "b", **options) for side in "ab"]


def write_hostile_pair():
    notes = [("run", {"command": ["python", MARKUP]}), ("blind spot", MARKUP), ("environment", {MARKUP: MARKUP})]
    return write_pair(name=MARKUP, source=MARKUP, file=MARKUP, notes=notes)


def checked(a, b, **changes):
    """A report as `check` makes it."""
    with Reader(a) as first, Reader(b) as second:
        outcome = diagnose(first, second, gather=gather_details)
    check = {
        "command": ["python", "train.py"],
        "folder": "/project",
        "runs": 4,
        "steps": 40,
        "seconds": 12.34,
        "summary": "No difference in 2 runs of 40 steps",
        "experiments": [{"what": "Seed every generator", "result": "the runs agree", "seconds": 2.0}],
        "paste": ["import torch", LONG_LINE],
        "environment": {"PYTHONHASHSEED": "0"},
        "edits": ["Sort the labels at train.py:9."],
        "verified": True,
        "reproducers": [],
        "notes": ["The runs were cut off after 40 steps."],
        "stopped": None,
    }
    proven = [replace(finding, confidence=Confidence.PROVEN) for finding in outcome.findings] * 2
    verdict = Verdict.DIVERGED if proven else outcome.verdict
    return Report(replace(outcome, verdict=verdict, findings=proven, check=check | changes))


def wide_model():
    return nn.Sequential(nn.Linear(8, 8), *(nn.Tanh() for _ in range(40)), nn.Dropout(0.2), nn.Linear(8, 2))
