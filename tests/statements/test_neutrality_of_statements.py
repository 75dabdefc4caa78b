"""Recording statements leaves a run as it is, on each of Python's two ways to trace."""

import json
import subprocess
from pathlib import Path

from support import capture, compare_json, script

from bisect_repro.trace.reader import Reader

LINES = ["--lines"]
DELICATE = """
import sys, threading, weakref

class Thing:
    pass

def frees_at_once():
    thing = Thing()
    alive = weakref.ref(thing)
    for _ in range(100):
        pass
    del thing
    return alive() is None

def keeps_its_arguments(rate, size):
    given = locals()
    del given["size"]
    later = 1
    return sorted(given)

def shares_a_variable():
    count, lock = 0, threading.Lock()
    def add():
        nonlocal count
        for _ in range(2000):
            with lock:
                count += 1
    threads = [threading.Thread(target=add) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return count

def lazily():
    for number in range(3):
        try:
            yield 1 / number
        except ZeroDivisionError:
            continue

sys.setswitchinterval(1e-6)
numbers = lazily()
first = next(numbers)
print(frees_at_once(), keeps_its_arguments(1, 2), shares_a_variable(), first, list(numbers), sys.gettrace())
"""


def lines_in(capture):
    with Reader(Path(capture)) as run:
        return {statement.frame.source for batch in run.statements().batches for statement in batch.statements.values()}


def test_the_script_notices_nothing(python):
    path = script(DELICATE)
    plain = subprocess.run([python, path], capture_output=True, text=True, check=True)
    assert capture("a.h5", python, path, options=LINES).stdout == plain.stdout
    assert {"count += 1", "yield 1 / number", "del thing"} <= lines_in("a.h5")


def test_a_line_in_a_worker_of_another_file_is_found(python):
    script(
        "import posix\ndef noise(number):\n    drawn = posix.urandom(6)\n    return -int.from_bytes(drawn)\n", "a/b.py"
    )
    path = script("""
        import multiprocessing
        from a.b import noise
        if __name__ == "__main__":
            with multiprocessing.get_context("fork").Pool(2) as pool:
                values = pool.map(noise, range(4))
            for _ in range(10**5):
                values = values[:4]
            print(values)
    """)
    for name in ("a.h5", "b.h5"):
        capture(name, python, path, options=LINES)
    status, report = compare_json("a.h5", "b.h5")
    assert (status, report["findings"][0]["statement"]["stack"][0]["source"]) == (1, "drawn = posix.urandom(6)")


def test_coverage_measures_the_same_beside_it(python):
    path = script(DELICATE + "if first > 5:\n    print('never')\n")

    def missed():
        subprocess.run([python, "-m", "coverage", "json", "-q", "--include", path], check=True)
        return json.loads(Path("coverage.json").read_text())["files"][str(path)]["missing_lines"]

    subprocess.run([python, "-m", "coverage", "run", path], check=True, capture_output=True)
    alone = missed()
    capture("a.h5", python, "-m", "coverage", "run", path, options=LINES)
    assert missed() == alone != []
    assert "count += 1" in lines_in("a.h5")


def test_the_compiler_makes_the_same_graphs_and_bits():
    path = script("""
        import torch
        torch.manual_seed(0)
        layer = torch.nn.Linear(8, 8)
        def forward(inputs):
            hidden = layer(inputs).relu()
            if hidden.sum().item() > 0:
                hidden = hidden * 2
            return torch.vmap(lambda row: row.sin())(hidden)
        compiled = torch.compile(forward, backend="eager")
        for _ in range(2):
            outputs = compiled(torch.randn(4, 8))
        counters = torch._dynamo.utils.counters
        print(outputs.tolist(), dict(counters["stats"]), dict(counters["frames"]))
    """)
    without, with_lines = capture("a.h5", path), capture("b.h5", path, options=LINES)
    assert with_lines.stdout == without.stdout
    assert "outputs = compiled(torch.randn(4, 8))" in lines_in("b.h5")


def test_a_capture_holds_no_value_and_no_whole_digest_of_a_text():
    path = script("import os\nphrase = os.environ['PHRASE']\napi_key = 'sk-Zq81mTf0vLw4Hn72Xc'\nprint(len(phrase))\n")
    capture("a.h5", path, options=LINES, env={"PHRASE": "opensesame"})
    stored = Path("a.h5").read_bytes()
    assert b"opensesame" not in stored and b"Zq81mTf0" not in stored
    with Reader(Path("a.h5")) as run:
        values = [
            value for batch in run.statements().batches for visit in batch.visits for value in visit.outputs.values()
        ]
    assert values and all(value.digest < 2**16 for value in values)
