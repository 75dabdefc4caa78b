"""Each thread that has a model is recorded, paired with the other run's, and compared."""

import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
import pytest
import torch
from support import batch, capture, compare_json, evidence, fit, mlp, only_finding, script, sources, update
from torch import nn

import bisect_repro
from bisect_repro.recording import threads
from bisect_repro.recording.hooking.patches import patched_names
from bisect_repro.recording.objects.heap import instances_of


def in_thread(function, *args):
    thread = threading.Thread(target=function, args=args)
    thread.start()
    thread.join()


def train_fold(fold, rate=0.1, pause=0.0):
    """Training that draws from no shared generator, so that folds can run side by side."""
    generator = torch.Generator().manual_seed(fold)
    model = nn.Linear(8, 2, device="meta").to_empty(device="cpu")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(generator=generator)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for step in range(3):
        time.sleep(pause)
        update(model, optimizer, *batch(10 * fold + step))
    return model


@pytest.mark.quick
@pytest.mark.parametrize("level", ["ops", "layers", "steps"])
def test_training_in_a_thread_is_compared(contrast, level):
    def train(faulty):
        in_thread(lambda: fit(optimize=lambda weights: torch.optim.SGD(weights, lr=0.2 if faulty else 0.1)))

    agreeing = contrast(lambda _: train(False), level=level)
    assert (agreeing.verdict, agreeing.to_dict()["compared"]["steps"]) == ("identical", 4)
    finding = only_finding(contrast(train, level=level), "config", step=0)
    assert "This is in the thread that" in evidence(finding)


def test_a_thread_trains_to_the_same_bits_and_leaves_no_hook(record):
    def train(weights):
        def work():
            model = fit()
            model.spectrum = torch.linalg.svdvals(model[0].weight.detach())  # a mode would change its algorithm
            weights.append([*model.parameters(), model.spectrum])

        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        assert "run" not in vars(thread)

    plain, recorded, before = [], [], patched_names()
    train(plain)
    record(train, recorded)
    assert all(map(torch.equal, plain[0], recorded[0]))
    assert patched_names() == before


def test_the_list_of_patches_has_those_of_an_open_capture():
    with bisect_repro.capture("a.h5"):
        names = patched_names()
    assert {"threading.Thread.start", "torch.nn.modules.module.Module.train", "os.listdir"} <= set(names)
    assert "os.listdir" not in patched_names()


def with_executor(work):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(3)))


def with_threads(work):
    started = [threading.Thread(target=work, args=(fold,)) for fold in range(3)]
    for thread in started:
        thread.start()
    for thread in started:
        thread.join()


@pytest.mark.parametrize("spread", [with_executor, with_threads])
def test_folds_side_by_side_agree_whatever_their_timing(contrast, spread):
    report = contrast(lambda other: spread(lambda fold: train_fold(fold, pause=0.01 * (fold if other else 3 - fold))))
    assert (report.verdict, report.to_dict()["compared"]["steps"]) == ("identical", 9), str(report)


@pytest.mark.parametrize("spread", [with_executor, with_threads])
def test_the_fold_that_differs_is_named(contrast, spread):
    report = contrast(lambda faulty: spread(lambda fold: train_fold(fold, 0.2 if faulty and fold == 1 else 0.1, 0.01)))
    assert "This is in thread 2 of 3" in evidence(only_finding(report, "config", step=0))


def test_workers_that_share_out_the_folds_never_differ(contrast):
    def train(other_order):
        with ThreadPool(2) as pool:
            pauses = {fold: 0.05 * (fold == other_order) for fold in range(4)}
            pool.map(lambda fold: train_fold(fold, pause=pauses[fold]), range(4), chunksize=1)

    report = contrast(train)
    assert (report.verdict, report.findings) == ("incomplete", []), str(report)


def test_what_the_main_thread_drew_is_blamed_in_the_thread_that_trains(contrast):
    def train(_):
        noise = np.random.default_rng().normal(size=(12, 8))
        in_thread(lambda: fit(prepare=lambda _, inputs: inputs + torch.tensor(noise, dtype=torch.float32)))

    assert "default_rng()" in sources(only_finding(contrast(train), "rng", step=0))


def test_a_thread_that_differs_comes_before_the_main_thread_that_uses_its_model(contrast):
    def train(faulty):
        models = [train_fold(0)]
        in_thread(lambda: models.append(train_fold(1, 0.2 if faulty else 0.1)))
        models[1](batch(0)[0])

    assert "This is in the thread" in evidence(only_finding(contrast(train), "config"))


def test_a_change_to_a_threads_model_after_its_end_counts(contrast):
    kept = []

    def train(faulty):
        in_thread(lambda: kept.append(train_fold(0)))
        kept[-1].weight.data.numpy()[0, 0] += faulty

    assert contrast(train).verdict == "diverged"


def take_turns(first, second, second_goes_first):
    """Run two generator functions in threads, one piece of each at a time."""
    turns = [threading.Semaphore(not second_goes_first), threading.Semaphore(second_goes_first)]

    def work(number, pieces):
        next(pieces)
        ready.wait()
        for _ in range(3):
            turns[number].acquire()
            next(pieces)
            turns[1 - number].release()

    ready, building = threading.Barrier(2), [first(), second()]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (0, 1), building))


def training_with_dropout():
    model = nn.Sequential(train_fold(0), nn.Dropout(0.5))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        yield
        update(model, optimizer, *batch(0))


def drawing_noise():
    while True:
        yield
        torch.randn(3)


@pytest.mark.parametrize("other", [training_with_dropout, drawing_noise])
def test_threads_that_share_torchs_generator_are_named_with_both_lines(contrast, other):
    def train(other_order):
        torch.manual_seed(0)
        take_turns(training_with_dropout, other, other_order)

    finding = only_finding(contrast(train), "rng")
    assert finding.summary.startswith("threads share")
    assert ("torch.randn(3)" if other is drawing_noise else "model(inputs)") in sources(finding)


def test_an_unseeded_draw_in_a_thread_that_prepares_the_data(contrast):
    def train(_):
        batches = queue.Queue()

        def prepare():
            generator = np.random.default_rng()
            for _ in range(4):
                batches.put(generator.normal(size=(12, 8)))

        in_thread(prepare)
        fit(prepare=lambda *_: torch.tensor(batches.get(), dtype=torch.float32))

    assert "default_rng()" in only_finding(contrast(train), "rng", step=0).origin[0].source


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_thread_that_fails_is_no_agreement(contrast):
    def work():
        fit()
        raise ValueError

    report = contrast(lambda _: in_thread(work))
    assert report.verdict == "incomplete"
    assert "its thread ended with ValueError" in str(report)


def test_threads_beyond_the_limit_leave_the_verdict_open(contrast, monkeypatch):
    monkeypatch.setattr(threads, "MOST_FROM_ONE_LINE", 2)
    report = contrast(lambda _: [in_thread(train_fold, fold) for fold in range(3)])
    assert [entry["reason"] for entry in report.to_dict()["missing"]] == ["thread"]


def test_a_thread_that_is_older_than_the_capture_leaves_the_verdict_open(contrast):
    orders, done, model = queue.Queue(), queue.Queue(), mlp(0)

    def serve():
        while orders.get():
            done.put(model(batch(0)[0]))

    def train(_):
        fit()
        orders.put(True)
        done.get()

    threading.Thread(target=serve).start()
    report = contrast(train)
    orders.put(False)
    assert [entry["reason"] for entry in report.to_dict()["missing"]] == ["thread"]


def test_a_lost_thread_is_no_agreement(record):
    a, b = (record(lambda: (fit(), in_thread(fit))) for _ in range(2))
    b.with_suffix(".thread2.h5").unlink()
    assert bisect_repro.compare(a, b).verdict == "incomplete"


def test_a_command_whose_model_is_made_unseeded_and_trained_in_a_thread():
    script("""
        import threading
        import torch

        model = torch.nn.Linear(4, 1)

        def train():
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(3):
                model(torch.ones(2, 4)).sum().backward()
                optimizer.step()

        threading.Thread(target=train).start()
    """)
    capture("a.h5", "train.py")
    capture("b.h5", "train.py")
    assert sorted(path.name for path in Path().glob("a*.h5")) == ["a.h5"]
    status, report = compare_json("a.h5", "b.h5")
    finding = report["findings"][0]
    assert (status, finding["cause"]) == (1, "rng"), finding
    assert "torch.nn.Linear(4, 1)" in finding["origin"][0]["source"]


def test_a_command_that_imports_its_framework_in_threads():
    script("""
        import sys
        from concurrent.futures import ThreadPoolExecutor

        def train(rate):
            import torch
            model = torch.nn.Linear(4, 1)
            torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
            optimizer = torch.optim.SGD(model.parameters(), lr=rate)
            for _ in range(3):
                model(torch.ones(2, 4)).sum().backward()
                optimizer.step()

        with ThreadPoolExecutor(1) as pool:
            list(pool.map(train, [0.1, float(sys.argv[1])]))
    """)
    capture("a.h5", "train.py", "0.2")
    capture("b.h5", "train.py", "0.3")
    assert sorted(path.name for path in Path().glob("a*.h5")) == ["a.h5", "a.thread2.h5"]
    status, report = compare_json("a.h5", "b.h5")
    assert (status, report["findings"][0]["cause"], report["compared"]["process"]) == (1, "config", 2)


def test_a_thread_that_cuts_into_a_loop_of_draws_is_blamed():
    def draw(position, cuts_in_at):
        if position == cuts_in_at:
            other = threading.Thread(target=lambda: np.random.rand())
            other.start()
            other.join()

    for path, cuts_in_at in (("a.h5", 1), ("b.h5", 2)):
        with bisect_repro.capture(path) as run:
            np.random.seed(0)
            rows = [draw(position, cuts_in_at) or np.random.rand() for position in range(4)]
            run.data("rows", np.array(rows))
    assert bisect_repro.compare("a.h5", "b.h5").findings[0].summary == "threads share NumPy's global generator"


def test_a_thread_that_cuts_in_before_an_argument_is_drawn_is_blamed(contrast):
    def draw(position, cuts_in_at):
        if position == cuts_in_at:
            other = threading.Thread(target=lambda: np.random.rand())
            other.start()
            other.join()

    def train(faulty):
        np.random.seed(0)
        shares = [draw(position, 1 + faulty) or np.random.rand() for position in range(4)]
        torch.manual_seed(0)
        nn.Linear(2, 2)(torch.ones(2) * shares[1])

    assert contrast(train).findings[0].summary == "threads share NumPy's global generator"


def test_searching_the_heap_holds_no_object_of_a_running_thread():
    """A second owner of a new tensor makes PyTorch run one more op."""
    owners, stop = set(), threading.Event()

    def make_objects():
        while not stop.is_set():
            fresh = [None]
            time.sleep(0)
            owners.add(sys.getrefcount(fresh))

    padding = [[number] for number in range(300_000)]  # so that a search outlasts a thread's turn
    thread = threading.Thread(target=make_objects)
    thread.start()
    found = [instances_of([threading.Thread]) for _ in range(10)]
    stop.set()
    thread.join()
    assert len(owners) == 1 and thread in found[-1]
    padding.clear()
