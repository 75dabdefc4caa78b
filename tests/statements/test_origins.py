"""With the statements recorded, a finding names the one that had equal inputs and gave another result."""

import queue
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from statement_support import install_acme
from support import capture, script

import bisect_repro

pytestmark = pytest.mark.quick

ROWS = list(range(40))


@pytest.fixture
def acme(monkeypatch):
    return install_acme(monkeypatch)


def compared(work, acme, lines=True):
    for name in ("a.h5", "b.h5"):
        with bisect_repro.capture(name, lines=lines) as run:
            result = work(acme)
            run.data("result", np.array(result))
    return bisect_repro.compare("a.h5", "b.h5")


def assigned(acme):
    rows = acme.group(ROWS)  # here
    return [row * 2 for row in rows]


def returned(acme):
    def prepare(rows):
        return acme.group(rows)  # here

    return prepare(ROWS)[:30]


def in_an_argument(acme):
    def double(rows):
        doubled = [row * 2 for row in rows]
        return doubled[1:]

    return double(acme.group(ROWS))  # here


def written_by_a_plan(acme):
    values = np.ones(8)
    scale = acme.plan(values)  # here
    scale()
    return list(values)


def changed_in_place(acme):
    rows = list(ROWS)
    same_rows = rows
    same_rows.sort(key=lambda _: acme.chance())  # here
    return rows


def inside_another_object(acme):
    rows = list(ROWS)
    holder = {"rows": rows}
    rows.sort(key=lambda _: acme.chance())  # here
    return holder["rows"][1:]


def in_the_head_of_a_loop(acme):
    rows = []
    for row in acme.group(ROWS):  # here
        rows.append(row)
    return rows


def in_a_condition(acme):
    rows = []
    for row in ROWS[:15]:
        if acme.chance() % 2:  # here
            rows.append(row)
        else:
            rows.append(-row - 1)
    return rows


def in_a_callback(acme):
    def objective(guess):
        score = guess % 10**9
        return -score

    return acme.search(objective)  # here


def in_a_pool(acme):
    def load(number):
        rows = acme.group(ROWS)  # here
        return [number, *rows]

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(load, range(4)))


def through_a_queue(acme):
    waiting = queue.Queue()
    rows = acme.group(ROWS)  # here
    waiting.put(rows)
    taken = waiting.get()
    return taken[1:]


def behind_a_cursor(acme):
    cursor = acme.query("select")  # here
    rows = list(cursor)
    return rows[1:]


def behind_a_connection(acme):
    connection = acme.connect()
    acme.execute(connection, "create table few as select * from rows using sample 5")  # here
    acme.execute(connection, "analyze")
    rows = acme.fetch(connection, "select * from few")
    return rows[1:]


def in_a_function_that_is_made(acme):
    def adder(rows):
        return lambda number: [row + number for row in rows]

    rows = acme.group(ROWS)  # here
    add = adder(rows)
    sums = add(1)
    return sums[1:]


def through_a_temporary_file(acme):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.npy")
        np.save(path, acme.group(ROWS))  # here
        rows = np.load(path)
    return rows[1:]


def deep_in_a_recursion(acme):
    def passed_down(rows, depth):
        return passed_down(rows[:], depth - 1) if depth else rows

    return passed_down(acme.group(ROWS), 400)  # here


def over_several_lines(acme):
    rows = acme.group(  # here
        ROWS,
    )
    return rows[1:]


def beside_what_changes_nothing(acme):
    began, unused = time.time(), acme.group(ROWS)
    name = random.SystemRandom().random()
    buffer = np.empty(40)
    buffer[:] = acme.group(ROWS)  # here
    print(began, unused, name)
    return buffer


@pytest.mark.parametrize(
    "work",
    [
        *(assigned, returned, in_an_argument, changed_in_place, inside_another_object, in_the_head_of_a_loop),
        *(in_a_condition, in_a_callback, in_a_pool, through_a_queue, behind_a_cursor, over_several_lines),
        *(behind_a_connection, in_a_function_that_is_made, through_a_temporary_file, beside_what_changes_nothing),
        *(deep_in_a_recursion, written_by_a_plan),
    ],
)
def test_the_statement_is_found(work, acme):
    finding = compared(work, acme).findings[0]
    assert finding.origin[0].source.endswith("# here"), finding.evidence


def as_a_table(acme):
    table = pd.DataFrame({"name": [f"row {row}" for row in ROWS], "size": np.sqrt(ROWS)})
    grouped = table.iloc[acme.group(ROWS)]
    return grouped["size"].to_numpy()


def sampled(acme):
    chosen = acme.sample(ROWS)
    return chosen[1:]


def summed(acme):
    sums = acme.total(np.sqrt(ROWS))
    return sums[1:]


@pytest.mark.parametrize(
    ("work", "variable", "differs"),
    [(as_a_table, "grouped", "in order"), (sampled, "chosen", "in values"), (summed, "sums", "in rounding")],
)
def test_it_says_how_the_variable_differs_and_which_library_was_called(work, variable, differs, acme):
    statement = compared(work, acme).to_dict()["findings"][0]["statement"]
    assert (statement["variable"], statement["differs"]) == (variable, differs)
    assert "acme 2.5" in statement["libraries"]


@pytest.mark.parametrize(("work", "advice"), [(assigned, "maintain_order=True"), (sampled, "a fixed `seed`")])
def test_the_advice_comes_from_the_signature(work, advice, acme):
    assert advice in compared(work, acme).findings[0].fix[0]


def test_a_seed_that_is_given_is_not_advised(acme):
    def seeded(acme):
        return acme.group(acme.sample(ROWS, seed=3))

    assert "seed" not in " ".join(compared(seeded, acme).findings[0].fix)


def test_statements_never_decide_the_verdict(acme):
    def mended(acme):
        model = acme.Model()
        return model.copy(ROWS)

    assert compared(mended, acme).exit_code == 0


def test_a_fault_beyond_the_recorded_visits_is_put_down_to_its_loop(acme):
    def late(acme):
        rows = []
        for row in range(100):  # here
            rows.append(acme.chance() if row == 90 else row)
        return rows

    report = compared(late, acme)
    assert report.findings[0].statement["stack"][0]["source"].endswith("# here")
    assert "the loop at" in str(report).lower()


def test_what_runs_after_the_difference_is_not_its_origin(acme):
    path = script("""
        import numpy as np
        import acme, bisect_repro
        with bisect_repro.capture() as run:
            total = np.zeros(1)
            for _ in range(3):
                run.data("total", total + acme.chance())
                total = total + acme.chance()
    """)
    for name in ("a.h5", "b.h5"):
        capture(name, sys.executable, path, options=["--lines"])
    [finding] = bisect_repro.compare("a.h5", "b.h5").findings
    assert finding.statement["stack"][0]["source"].startswith("run.data")


def test_a_random_key_is_followed_like_any_array(acme):
    import jax

    def work(acme):
        key = jax.random.key(acme.chance() % 2**31)
        _, subkey = jax.random.split(key)
        return jax.random.key_data(subkey).tolist()

    [finding] = compared(work, acme).findings
    assert finding.statement["variable"] == "key"


def test_a_draw_at_the_statement_is_the_likely_cause(acme):
    def drawn(_):
        generator = np.random.default_rng()  # here
        order = generator.permutation(40)
        return order[1:]

    finding = compared(drawn, acme).findings[0]
    assert (finding.cause, finding.confidence, finding.origin[0].source[-6:]) == ("rng", "likely", "# here")


def test_a_set_that_is_only_counted_is_no_cause(acme):
    def counted(acme):
        names = {f"class {row}" for row in ROWS}
        count = len(list(names))
        return [label % count for label in acme.group(ROWS)]  # here

    assert compared(counted, acme).findings[0].origin[0].source.endswith("# here")
