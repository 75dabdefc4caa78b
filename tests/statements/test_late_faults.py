"""`check` finds a statement that goes wrong long after its first visits, beside objects that differ in any run."""

import pytest
from check_support import check, verdicts
from statement_support import install_acme
from support import script

LATE = """
    import time
    import numpy as np
    import acme, bisect_repro

    def prepare(step):
        rows = list(range(40))
        if step >= 70:
            rows = {fault}
        return rows

    log = acme.Model()
    with bisect_repro.capture() as run:
        for step in range(100):
            rows = prepare(step)
            run.data("rows", np.array(rows, float))
            log.copy(rows)
            run.step()
"""


def checked(fault, *command):
    report = check(*command, script(LATE.format(fault=fault)))[1]
    assert verdicts(report) == [("rng", "proven")]
    assert report["findings"][0]["statement"]["stack"][0]["source"] == f"rows = {fault}"
    return report


@pytest.fixture(autouse=True)
def acme(monkeypatch):
    install_acme(monkeypatch)


def test_a_librarys_draw_is_found_at_the_first_look(python):
    report = checked("acme.sample(rows)", "--", python)
    assert not [each for each in report["check"]["experiments"] if each["what"].startswith("look closer")]


def test_a_time_is_blamed_and_not_an_object_that_only_goes_through_the_loop():
    assert "depends on the clock" in checked("[row + time.time() % 1 for row in rows]")["findings"][0]["summary"]


def test_a_statement_that_first_runs_beyond_the_recorded_visits_is_found():
    """What is printed belongs to no step, so only a closer look at its loop can find it."""
    path = script("""
        import acme
        for epoch in range(60):
            if epoch == 45:
                chosen = acme.sample(range(-40, 0))
                print(chosen)
    """)
    report = check(path)[1]
    assert verdicts(report) == [("rng", "proven")]
    assert report["findings"][0]["statement"]["variable"] == "chosen"
