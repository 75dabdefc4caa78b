"""What a baseline keeps and what it catches, through `bisect_repro.verify` in this process."""

import importlib
import json
import lzma
import os
import random
import runpy
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from faults import FAULTS
from generated.choices import Choices
from planted_results import plain_results
from report_support import write_run
from support import FIXTURES, fit, mlp, run, script

import bisect_repro
from bisect_repro.baselines import storage
from bisect_repro.baselines.distilling import distil
from bisect_repro.baselines.summaries import summarise
from bisect_repro.trace.baseline_file import read_contents, write_contents
from bisect_repro.trace.events import Role, Slot
from bisect_repro.trace.sketch import sketch

BASELINE = Path("baseline.h5")


def update(function, *args, **options):
    with bisect_repro.verify(BASELINE, update=True, **options):
        function(*args)


def failure(function, *args, **options):
    """The report, on one line, or None if the run agrees."""
    try:
        with bisect_repro.verify(BASELINE, **options):
            function(*args)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def record_values(values, **options):
    with bisect_repro.verify(BASELINE, **options) as run:
        run.record("values", values)


@pytest.mark.quick
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_baseline_gives_the_cause_that_the_whole_capture_gives(fault):
    fault.unpack()
    storage.save(distil(Path("a.h5")).baseline, BASELINE)
    finding = bisect_repro.compare(BASELINE, "b.h5").findings[0]
    assert (finding.cause, finding.step) == (fault.cause, fault.step)


@pytest.mark.parametrize(
    ("framework", "seed"),
    [*(("pytorch", seed) for seed in (0, 1, 2, 4, 5)), ("jax", 0), ("keras", 0)],
)
def test_a_generated_program_passes_only_while_its_results_stay(framework, seed):
    module = importlib.import_module(f"generated.in_{framework}")
    usual = Choices(seed)
    results = plain_results(module, usual)
    place = random.Random(f"place {seed}").choice(usual.places)

    def program(choices):
        module.program(choices, lambda tensors: None)

    update(program, Choices(seed), level=("ops", "layers", "steps")[seed % 3])
    assert failure(program, Choices(seed)) is None
    assert plain_results(module, Choices(seed, place)) != results
    assert failure(program, Choices(seed, place))


def test_no_tensor_can_be_read_back():
    values = np.random.default_rng(0).normal(size=(6, 5))
    record_values(values, update=True)
    (part,) = storage.load(BASELINE).parts
    (summary,) = part.events.summaries.values()
    assert np.count_nonzero(summary) == 8
    assert not np.isclose(np.abs(summary)[:, None], np.abs(values).ravel(), rtol=1e-6).any()
    record_values(np.arange(30), update=True)
    assert not storage.load(BASELINE).parts[0].events.summaries


@pytest.mark.parametrize("size", [1, 16, 5000])
def test_summaries_estimate_the_error(size):
    generator, slot = np.random.default_rng(0), Slot(Role.OUTPUT, "x", "float32", (size,))
    ratios = []
    for _ in range(500):
        values, error = generator.normal(size=size), generator.normal(size=size) / 1000
        a, b = summarise(sketch(values), slot), summarise(sketch(values + error), slot)
        ratios.append(np.linalg.norm(a - b) / np.linalg.norm(a) / (np.linalg.norm(error) / np.linalg.norm(values)))
    assert 0.9 < np.median(ratios) < 1.1
    assert np.mean(np.abs(np.log(ratios)) < np.log(3)) > 0.95


@pytest.mark.parametrize(("dtype", "rounding", "fault"), [("float32", 1e-6, 1e-2), ("float64", 1e-13, 1e-8)])
def test_tolerance_accepts_rounding_and_nothing_more(dtype, rounding, fault):
    values, noise = np.random.default_rng(0).normal(size=(2, 100)).astype(dtype)
    values[0] = -np.inf  # as a mask leaves
    record_values(values, update=True)
    record_values(values + rounding * noise, tolerant=True)
    with_nan = np.where(np.arange(100) == 40, np.nan, values)
    for changed, options in [(values + rounding * noise, {}), (values + fault * noise, {"tolerant": True})]:
        with pytest.raises(AssertionError, match="Runs diverge"):
            record_values(changed, **options)
    record_values(noise, update=True)
    with pytest.raises(AssertionError, match="NaN"):
        record_values(np.where(np.isnan(with_nan), np.nan, noise), tolerant=True)


def test_the_chosen_level_and_steps_last_and_the_final_weights_still_count():
    def train(late):
        return fit(8, prepare=lambda step, inputs: inputs * (late if step == 6 else 1))

    update(train, 1)
    whole = BASELINE.stat().st_size
    update(train, 1, level="layers", steps="0:2")
    update(train, 1)
    assert BASELINE.stat().st_size < whole
    assert storage.load(BASELINE).options.level == "layers"
    assert failure(train, 1) is None
    assert "Runs diverge" in failure(train, 2)
    with pytest.raises(bisect_repro.BisectReproError, match="another level"):
        failure(train, 1, level="ops")
    update(train, 1, steps="0:")
    assert storage.load(BASELINE).options.steps == ()


@pytest.mark.parametrize("tolerant", [False, True])
def test_a_recorded_value_on_one_side_only_does_not_pass(tolerant):
    def train(names, **options):
        with bisect_repro.verify(BASELINE, **options) as run:
            fit(1)
            for name in names:
                run.record(name, 0.5)

    train(["score"], update=True)
    train(["score"], tolerant=tolerant)
    for names in ([], ["renamed"]):
        with pytest.raises(AssertionError, match='The baseline holds the recorded value "score" at'):
            train(names, tolerant=tolerant)
    with pytest.raises(AssertionError, match='This run has the recorded value "new" at'):
        train(["score", "new"], tolerant=tolerant)


def test_with_no_model_a_further_op_does_not_pass():
    def compute(last):
        last(torch.ones(3) + 1)

    update(compute, torch.exp)
    assert failure(compute, lambda tensor: tensor.exp()) is None
    assert "The baseline holds the result of aten.exp" in failure(compute, torch.log)
    assert "This run has the result of aten.sum" in failure(compute, lambda tensor: tensor.exp().sum())


def test_the_baseline_of_another_program_is_refused_with_advice_that_applies():
    update(fit, 1)
    with pytest.raises(bisect_repro.BisectReproError, match=r"recorded tensor\. Check that this is the right baseline"):
        failure(lambda: torch.ones(3) + 1)


def test_a_folder_that_cannot_be_made_is_named():
    script("", "taken")
    with pytest.raises(bisect_repro.BisectReproError, match="taken cannot be made"):
        bisect_repro.verify("taken/baseline.h5", update=True).__enter__()


def test_a_run_that_resumes_from_the_baselines_checkpoint_does_not_pass():
    def train(first):
        torch.manual_seed(0)
        model, inputs = mlp(dropout=0), torch.ones(4, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if first:
            model.load_state_dict(torch.load("model.pt"))
        for step in range(first, 4):
            optimizer.zero_grad()
            model(inputs).sum().backward()
            optimizer.step()
            if step == 1:
                torch.save(model.state_dict(), "model.pt")

    update(train, 0)
    os.utime("model.pt", (time.time() - 60,) * 2)
    report = failure(train, 2)
    assert "Runs diverge at step 0" in report and "This run read model.pt at" in report


def test_an_update_leaves_the_file_alone_only_if_nothing_but_a_timer_differs():
    def train(scale, validates=False):
        model = fit(2, prepare=lambda step, inputs: inputs * scale)
        torch.tensor(time.perf_counter())
        if validates:
            model.eval()(torch.ones(8))

    written = []
    for arguments in [(1.0,), (1.0,), (1.0, True), (2.0, True)]:
        update(train, *arguments)
        written.append(BASELINE.read_bytes())
    assert written[0] == written[1] != written[2] != written[3]


def test_shapes_that_change_from_step_to_step_are_kept():
    def train(rows):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        for shape in [(2, 3, 2), (4, 3, 2), rows]:
            model(torch.ones(shape))

    update(train, (1, 6, 2))
    assert failure(train, (1, 6, 2)) is None
    assert "Runs diverge at step 2" in failure(train, (6, 1, 2))  # the same bytes


def test_a_thread_is_held_to_the_baseline_too():
    def train(dropout):
        fit(2)
        thread = threading.Thread(target=fit, args=(2,), kwargs={"build": lambda: mlp(dropout)})
        thread.start()
        thread.join()

    update(train, 0.2)
    assert failure(train, 0.2) is None
    assert "This is in the thread that" in failure(train, 0.3)


def test_a_run_with_an_unseen_result_is_not_stored():
    go = threading.Event()
    older = threading.Thread(target=lambda: go.wait() and mlp()(torch.ones(8)))
    older.start()

    def train():
        fit(1)
        go.set()
        older.join()

    with pytest.raises(bisect_repro.BisectReproError, match=r"was not written.*in a thread that was not recorded"):
        update(train)
    assert not BASELINE.exists()


def test_a_block_that_fails_or_does_nothing_is_not_stored():
    with pytest.raises(ZeroDivisionError):
        update(lambda: fit(1) and 1 / 0)
    with pytest.raises(bisect_repro.BisectReproError, match="nothing to verify"):
        update(torch.manual_seed, 0)
    assert not BASELINE.exists()


def test_a_line_that_is_gone_is_said_to_be_the_baselines():
    start = "import torch\ntorch.manual_seed(0)\n"
    end = "torch.nn.Linear(2, 2)(torch.randn(2))\n"
    update(runpy.run_path, str(script(f"{start}preview = torch.rand(3)\n{end}", "old.py")))
    report = failure(runpy.run_path, str(script(f"# moved\n# down\n{start}{end}", "new.py")))
    assert "new.py:5" in report and "old.py (in the baseline):3" in report


@pytest.mark.parametrize(
    "path",
    [
        "/srv/Acme Corp/acme/x.bin",
        "/srv/run[1]/acme/x.bin",
        "file:///srv/acme/x.bin",
        "-I/srv/acme/x.bin",
        "cc -I/srv/acme/x.bin",
        "cc -o/srv/acme/x.bin",
        "FLAGS=-L/srv/acme/x.bin",
    ],
)
def test_an_unusual_path_keeps_only_its_last_name(path):
    source = f"run.config(data={path!r})\nrun.record('one', 1.0)"
    with bisect_repro.verify(BASELINE, update=True) as run:
        # By its full name, since Python would remember the lines of an earlier test's train.py.
        runpy.run_path(str(script(source).resolve()), {"run": run})
    contents = read_contents(BASELINE)
    assert b"x.bin" in contents and b"acme" not in contents.lower()


def test_secrets_and_paths_stay_out_and_names_stay_apart():
    def record(second, **options):
        with bisect_repro.verify(BASELINE, **options) as run:
            run.config(token="hf_" + "a1" * 12, data="/srv/private/corpus")
            run.record("scores", {"/srv/one/x": np.ones(3), "/srv/two/x": np.ones(3) * second})

    record(1, update=True)
    assert not [text for text in (b"hf_a1", b"/srv") if text in read_contents(BASELINE)]
    record(1)
    with pytest.raises(AssertionError, match="Runs diverge"):
        record(2)


def test_a_note_stays_out_unless_its_declaration_keeps_it():
    notes = [("not declared", {"path": "patients.csv"}), ("times", {"started": 1.0}), ("blind spot", "A thread.")]
    write_run("a.h5", faulty=False, notes=notes)

    (part,) = distil(Path("a.h5")).baseline.parts

    assert part.notes.keys().isdisjoint({"not declared", "times"})
    assert part.notes["blind spot"] == ["A thread."]


def test_damage_is_refused_or_changes_nothing():
    record_values(np.ones(3), update=True)
    whole, contents = BASELINE.read_bytes(), read_contents(BASELINE)
    flipped = (whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :] for at in range(0, len(whole), 23))
    for damaged in (b"", whole[:100], whole[:-1], whole.replace(b"\r\n", b"\n"), *flipped):
        BASELINE.write_bytes(damaged)
        try:
            assert storage.encode(storage.load(BASELINE)) == contents  # HDF5 leaves some room unused
        except bisect_repro.BisectReproError as error:
            assert "baseline.h5" in str(error)
    BASELINE.write_bytes(whole[:-1])
    with pytest.raises(bisect_repro.BisectReproError, match="is damaged"):
        record_values(np.ones(3))
    record_values(np.ones(3), update=True)
    record_values(np.ones(3))


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda header: header.update(version=2), "Upgrade bisect-repro"),
        (lambda header: header.update(parts=[]), "is damaged"),
        (lambda header: header["parts"][0].update(label="/../elsewhere"), "is damaged"),
        (lambda header: header["parts"][0].update(steps=[[0, 10**12]]), "is damaged"),
        (lambda header: header["parts"][0].update(sites=[]), "is damaged"),
        (lambda header: header["parts"][0]["notes"].update(environment=[3]), "is damaged"),
    ],
)
def test_malformed_contents_are_refused(change, says):
    record_values(np.ones(3), update=True)
    line, columns = read_contents(BASELINE).split(b"\n", 1)
    header = json.loads(line)
    change(header)
    write_contents(BASELINE, json.dumps(header).encode() + b"\n" + columns)
    with pytest.raises(bisect_repro.BisectReproError, match=says):
        record_values(np.ones(3))


def test_contents_that_are_stored_in_another_file_are_not_read():
    record_values(np.ones(3), update=True)
    size = Path("elsewhere").write_bytes(lzma.compress(read_contents(BASELINE)))
    with h5py.File(BASELINE, "w", libver=("v110", "v110")) as file:
        file.create_dataset("bisect-repro baseline", (size,), "u1", external=[("elsewhere", 0, size)])
    with pytest.raises(bisect_repro.BisectReproError, match="not stored as plain bytes"):
        storage.load(BASELINE)


def test_a_baseline_of_the_first_version_still_serves():
    """It was recorded from this program, which only adds and halves, so its bits are the same on every machine."""
    program = FIXTURES / "captures/baseline1.py"
    assert run("verify", program.with_suffix(".h5"), program).returncode == 0
    done = run("verify", program.with_suffix(".h5"), script(program.read_text().replace("rate = 0.5", "rate = 0.25")))
    assert done.returncode == 1 and "Runs diverge at step 0" in done.stdout
