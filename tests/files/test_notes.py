"""Notes between their declarations and their stored form."""

import json
import math

import numpy as np
import pytest
from report_support import write_run
from support import ROOT

from bisect_repro.trace.declaring import DECLARED
from bisect_repro.trace.events import Frame
from bisect_repro.trace.notes import Environment, FileRead, FirstState, Reach
from bisect_repro.trace.reader import Reader

pytestmark = pytest.mark.quick


def test_values_that_strict_json_lacks_come_back():
    odd_path = "caf\udce9.csv"
    file = FileRead(odd_path, (Frame(odd_path, 1, "load", "open(path)"),), math.inf, by_library=False)
    state = FirstState("g", 2**64 - 1)
    environment = Environment({"limit": math.nan, "scale": np.float64(0.5)})
    write_run("a.h5", faulty=False, notes=[note.stored() for note in (file, state, environment)])

    with Reader("a.h5") as run:
        assert (run.noted.of(FileRead), run.noted.of(FirstState)) == ([file], [state])
        assert json.dumps(run.environment) == '{"limit": NaN, "scale": 0.5}'


def test_sets_are_stored_sorted():
    reach = Reach(lines=frozenset({900, 3, 17}), weakly=frozenset(), leaves_file=True, exported=True, returned=False)
    assert reach.stored()[1]["lines"] == [3, 17, 900]


def test_what_a_later_release_may_add_is_passed_over():
    notes = [
        ("new sort", [1]),
        ("first state", {"name": "g", "state": 7, "new field": 1}),
        ("restoring", {"act": "new act", "step": 0, "stack": [], "rates": []}),
    ]
    write_run("a.h5", faulty=False, notes=notes)

    with Reader("a.h5") as run:
        assert (run.noted.first_states("g"), run.noted.restorations) == ({7}, [])


def test_the_page_on_the_format_names_every_note():
    page = (ROOT / "docs" / "contributing" / "format.md").read_text()
    assert [name for name in DECLARED if f"`{name}`" not in page] == []
