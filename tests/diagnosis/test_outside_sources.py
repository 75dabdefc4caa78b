"""Order and chance that no seed covers: folders, pools, `hash`, Numba, and threads that share a generator."""

import concurrent.futures
import glob
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import batch, capture, compare_json, evidence, fit, only_finding, script, sources

import bisect_repro
from bisect_repro.trace.definitions import decode_stack
from bisect_repro.trace.reader import Reader

ROWS = batch(0)[0].numpy()


@pytest.fixture
def folders(tmp_path):
    """Two folders with the same files. On tmpfs a folder is listed by the age of its files."""
    root = Path("/dev/shm", f"bisect-repro-test-{os.getpid()}")
    made = [root / "a", root / "b"]
    for folder, direction in zip(made, (1, -1), strict=True):
        folder.mkdir(parents=True)
        for number in range(len(ROWS))[::direction]:
            np.save(folder / f"{number:02}.npy", ROWS[number])
    assert os.listdir(made[0]) != os.listdir(made[1])
    yield made
    shutil.rmtree(root)


def by_listdir(folder):
    return [folder / name for name in os.listdir(folder)]


def by_glob(folder):
    return glob.glob(f"{folder}/*.npy")


def by_pathlib(folder):
    return list(folder.rglob("*.npy"))


def by_walk(folder):
    found = []
    for parent, _, names in os.walk(folder):
        found += [os.path.join(parent, name) for name in names]
    return found


def rows_of(paths):
    return torch.from_numpy(np.stack([np.load(path) for path in paths]))


@pytest.mark.parametrize(
    ("list_files", "call"),
    [(by_listdir, "os.listdir"), (by_glob, "glob.glob"), (by_pathlib, "rglob"), (by_walk, "walk")],
)
def test_an_unsorted_listing_is_named(contrast, folders, list_files, call):
    def train(second):
        loaded = rows_of(list_files(folders[second]))
        fit(1, prepare=lambda *_: loaded)

    finding = only_finding(contrast(train), "data", 0)
    assert call in finding.origin[0].source
    assert "the same 12 names" in evidence(finding)
    assert "sorted()" in finding.fix[0]


def test_a_listing_that_is_sorted_is_not_blamed(contrast, folders):
    def train(second):
        at_once = sorted(glob.glob(f"{folders[second]}/*.npy"))
        afterwards = glob.glob(f"{folders[second]}/*.npy")
        afterwards.sort()
        mixed = rows_of((at_once[:6] + afterwards[6:])[:: -1 if second else 1])
        fit(1, prepare=lambda *_: mixed)

    finding = only_finding(contrast(train), "data", 0)
    assert "folder" not in evidence(finding)


def test_a_missing_file_is_told_from_another_order(contrast, folders):
    (folders[1] / "00.npy").rename(folders[1] / "99.npy")

    def train(second):
        renamed = rows_of(by_listdir(folders[second]))
        fit(1, prepare=lambda *_: renamed)

    assert "other names in each run" in evidence(only_finding(contrast(train), "data", 0))


def test_only_the_scripts_own_listings_are_noted():
    source = """
        import importlib.metadata, os
        import numpy, bisect_repro
        with bisect_repro.capture("a.h5") as run:
            run.record("values", numpy.ones(3))  # the recorder lists the installed packages
            importlib.metadata.version("numpy")
            os.listdir()
    """
    subprocess.run([sys.executable, script(source)], check=True)
    with Reader(Path("a.h5")) as recorded:
        lines = [decode_stack(note["stack"])[0].source for note in recorded.notes("listing")]
    assert lines == ["os.listdir()"]


def test_listing_functions_still_behave_as_built_in_ones(folders):
    class Holder:
        listdir = os.listdir

    plain = os.listdir(folders[0])
    with bisect_repro.capture("a.h5"):
        Holder.listdir = os.listdir
        assert os.scandir in os.supports_fd
        assert Holder().listdir(path=folders[0]) == plain
        assert [entry.name for entry in os.scandir(folders[0])] == plain
        assert pickle.loads(pickle.dumps(os.listdir))(folders[0]) == plain
        with pytest.raises(FileNotFoundError):
            os.listdir("nowhere")
    assert type(os.listdir) is type(len)


def test_results_collected_as_they_finish_are_named(contrast):
    def train(second):
        turns = [threading.Event() for _ in ROWS]
        order = list(range(len(ROWS)))[:: -1 if second else 1]
        with ThreadPoolExecutor(len(ROWS)) as pool:
            futures = [pool.submit(lambda at: turns[at].wait() and ROWS[at], at) for at in range(len(ROWS))]
            collected = []
            turns[order.pop()].set()
            for future in concurrent.futures.as_completed(futures):
                collected.append(future.result())
                turns[order.pop() if order else 0].set()
        stacked = torch.from_numpy(np.stack(collected))
        fit(1, prepare=lambda *_: stacked)

    finding = only_finding(contrast(train), "data", 0)
    assert "as_completed" in finding.origin[0].source
    assert "in place of as_completed" in finding.fix[0]


def test_threads_that_share_a_generator_are_named_with_both_lines(contrast):
    def in_background():
        np.random.randint(100, size=4)

    def train(second):
        np.random.seed(0)

        def noisy(step, inputs):
            if step == (1 if second else 2):  # as timing would have it
                thread = threading.Thread(target=in_background)
                thread.start()
                thread.join()
            return inputs + np.random.rand()

        fit(prepare=noisy)

    finding = only_finding(contrast(train), "rng", 1)
    assert finding.summary == "threads share NumPy's global generator"
    assert "randint" in finding.origin[0].source
    assert evidence(finding).count(f"{Path(__file__).name}:") >= 2


def test_threads_that_race_among_themselves_are_named(contrast):
    def train(second):
        np.random.seed(0)
        noise, first_has_drawn = {}, threading.Event()

        def draw(name, goes_first):
            assert goes_first or first_has_drawn.wait()
            noise[name] = np.random.rand(6, 8).astype("float32")
            first_has_drawn.set()
            both_alive.wait()

        both_alive = threading.Barrier(2)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(draw, "ab", (second, not second)))
        drawn = torch.from_numpy(np.concatenate([noise["a"], noise["b"]]))
        fit(1, prepare=lambda *_: drawn)

    finding = only_finding(contrast(train), "rng", 0)
    assert (finding.summary, finding.confidence) == ("threads share NumPy's global generator", "possible")
    assert "np.random.rand" in sources(finding)


TRAINING = """
    import sys, zlib, numpy as np, torch
    {}
    np.random.seed(0)
    torch.manual_seed(0)
    model = torch.nn.Embedding(97, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.tensor(pick())).sum().backward()
    optimizer.step()
"""


def two_runs(picker, *options):
    path = script(TRAINING.format(picker.strip()))
    for name in ("a.h5", "b.h5"):
        capture(name, sys.executable, path, options=["--force", *options])
    return compare_json("a.h5", "b.h5")


def test_the_hash_of_a_string_is_named():
    _, report = two_runs("""
    def pick():
        return [hash(f"word{number}") % 97 for number in range(20)]
    """)
    (finding,) = report["findings"]
    assert finding["cause"] == "hash-order"
    assert "hash(" in finding["origin"][0]["source"]


def test_a_draw_in_a_compiled_function_is_named():
    picker = """
    import numba
    @numba.njit
    def pick():
        return np.random.randint(0, 97, 20)
    """
    (finding,) = two_runs(picker, "--lines")[1]["findings"]
    assert (finding["cause"], "numba" in str(finding["statement"]["libraries"])) == ("rng", True)
    assert "randint" in finding["origin"][0]["source"]


def on_rows(rows):
    fit(prepare=lambda *_: torch.tensor(rows))


def test_rows_that_are_keyed_by_uuid(contrast):
    def train(_):
        by_id = {str(uuid.uuid4()): row for row in ROWS}
        on_rows(np.stack([by_id[key] for key in sorted(by_id)]))

    finding = only_finding(contrast(train), "rng", step=0)
    assert (finding.summary, finding.confidence) == ("the data depends on uuid.uuid4", "possible")
    assert "uuid.uuid4()" in finding.origin[0].source


def test_noise_from_urandom(contrast):
    def train(_):
        noise = np.frombuffer(os.urandom(8), np.uint8)
        on_rows((ROWS + noise).astype(np.float32))

    assert only_finding(contrast(train), "rng", step=0).summary == "the data depends on os.urandom"


def test_a_uuid_that_names_the_run_is_not_blamed(contrast):
    def train(faulty):
        Path(f"run-{uuid.uuid4()}").mkdir()
        on_rows(ROWS[::-1].copy() if faulty else ROWS)

    assert only_finding(contrast(train), "data", step=0).alternatives == []


def test_the_clock_as_a_seed(contrast):
    def train(_):
        now = time.time_ns()
        torch.manual_seed(now % 2**31)
        torch.nn.Linear(8, 2)(batch(0)[0])

    assert "the seed comes from the clock" in evidence(only_finding(contrast(train), "rng"))


def test_a_cache_that_one_run_writes_and_the_next_reads(contrast):
    def train(_):
        cache = Path("rows.npy")
        rows = np.load(cache).astype(np.float32) if cache.exists() else ROWS
        np.save(cache, rows.astype(np.float16))
        on_rows(rows)

    finding = only_finding(contrast(train), "state-reuse", step=0)
    assert finding.summary == "one run reads the rows.npy that another left"


def test_a_seed_that_follows_from_a_leftover_checkpoint_is_no_second_cause(contrast):
    def train(_):
        torch.manual_seed(0)
        model, epoch = torch.nn.Linear(8, 1), 0
        if Path("last.pt").exists():
            weights, epoch = torch.load("last.pt")
            model.load_state_dict(weights)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        order = torch.randperm(len(ROWS), generator=torch.Generator().manual_seed(epoch))
        model(torch.tensor(ROWS)[order[:4]]).sum().backward()
        optimizer.step()
        torch.save((model.state_dict(), epoch + 1), "last.pt")

    only_finding(contrast(train), "state-reuse", step=0)


def test_a_file_from_before_both_runs_is_not_blamed(contrast):
    np.save("rows.npy", ROWS)
    time.sleep(0.02)
    assert only_finding(contrast(lambda faulty: on_rows(np.load("rows.npy") + faulty)), "data").alternatives == []


def test_the_stand_ins_for_open_and_urandom_can_be_pickled(record):
    def use():
        assert pickle.loads(pickle.dumps((open, os.urandom))) == (open, os.urandom)
        fit()

    record(use)
