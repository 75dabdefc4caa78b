"""Files of every usual format: a differing value is found, and a time is not taken for one."""

from pathlib import Path

import pytest
from output_support import outcome, twice
from support import capture, script

import bisect_repro
from bisect_repro.comparison.output.documents import OutputComparison, terms_of
from bisect_repro.trace.reader import Reader

# Each writes `values` and the time that it `took` to one file.
WRITERS = {
    "list.npy": "np.save(path, list(values))",
    "labels.npy": "np.save(path, np.array([f'class {value}' for value in values]))",
    "records.npy": "np.save(path, np.rec.fromarrays([np.arange(300), values], names='id,p'))",
    "objects.npy": "np.save(path, {'p': values, 'time': took})",
    "packed.npz": "np.savez_compressed(path, p=values, epoch_time=[took, took])",
    "plain.txt": "np.savetxt(path, values.tolist())",
    "table.csv": "pd.DataFrame({'p': values, 'seconds': took, 'at': time.time()}).to_csv(path)",
    "columns.csv": "pd.DataFrame({'p': values, 'q': 1, 'r': 2, 's': 3})[list({*'pqrs'})].to_csv(path)",
    "addresses.json": "Path(path).write_text(json.dumps({'p': values[-1], 'shared_object': id(values)}))",
    "table.csv.gz": "pd.DataFrame({'p': values}).to_csv(path)",
    "table.parquet": "pd.DataFrame({'p': values, 'latency': took}).to_parquet(path)",
    "table.feather": "pd.DataFrame({'p': values}).to_feather(path)",
    "series.pkl": "pd.Series(values).to_pickle(path)",
    "summary.json": "Path(path).write_text(json.dumps({'p': values[-1], 'runtime': took, 'id': str(uuid.uuid4())}))",
    "lines.jsonl": "Path(path).write_text(json.dumps({'p': values[-1], 'at': str(datetime.datetime.now())}))",
    "floatkey.pkl": "dump({0.1: values, 'finished': datetime.datetime.now()}, path)",
    "tuplekey.pkl": "dump({('ridge', np.int64(1)): values, 'names': {'a', 'b', 'c', 'd'}}, path)",
    "slots.pkl": "dump(History(collections.deque([values]), np.random.default_rng()), path)",
    "big.pkl": "joblib.dump({'data': [(i, [i, 'x']) for i in range(9000)], 'pred': list(map(float, values))}, path)",
    "model.joblib": "joblib.dump({'p': values, 'fit_time': took}, path)",
    "packed.joblib": "joblib.dump({'p': values}, path, compress=3)",
    "score.pt": "torch.save({'score': float(values[-1]), 'time_taken': took, 'w': torch.ones(3)}, path)",
    "old.pt": "torch.save({'p': float(values[-1]), 'w': torch.ones(3)}, path, _use_new_zipfile_serialization=False)",
    "tensor.pkl": "dump({'score': float(values[-1]), 'w': torch.ones(3, dtype=torch.bfloat16)[::2]}, path)",
    "native.h5": "write_hdf5(path, p=values, duration=took)",
    "rows.db": "write_rows(path, values[-1], time.time())",
    "archive.zip": "write_zip(path, str(values[-1]))",
    "office.zip": "write_zip(path, f'{values[-1]} <d t=\"dc:W3CDTF\">{datetime.datetime.now():%FT%T.%f}Z</dc:at>')",
    "archive.tar.gz": "write_tar(path, str(values[-1]))",
    "child.txt": "subprocess.run(['sh', '-c', f'echo score {values[-1]} at $(date +%T) > {path}'])",
    "renamed.txt": "Path('part').write_text(str(values[-1])); os.replace('part', path)",
}
PROGRAM = """
import collections, dataclasses, datetime, io, json, os, pickle, sqlite3, subprocess, tarfile, time, uuid, zipfile
from pathlib import Path
import h5py, joblib, numpy as np, pandas as pd, torch

@dataclasses.dataclass(slots=True)
class History:
    recent: object
    generator: object

def dump(value, path):
    Path(path).write_bytes(pickle.dumps(value))

def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)

def write_rows(path, *row):
    Path(path).unlink(missing_ok=True)
    with sqlite3.connect(path) as database:
        database.execute("create table runs (p, at)")
        database.execute("insert into runs values (?, ?)", row)

def write_zip(path, text):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("p.txt", text)

def write_tar(path, text):
    entry = tarfile.TarInfo("p.txt")
    entry.size, entry.mtime = len(text), time.time()
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(entry, io.BytesIO(text.encode()))

values = -np.arange(300.0)
values[-1] -= bool(os.environ["OTHER"])
took = time.process_time() / 100
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The outcomes of comparing a run with its like, and with one that has another last value."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("written"))
        script(PROGRAM + "".join(f"path = {name!r}\n{code}\n" for name, code in WRITERS.items()))
        capture("a.h5", "train.py", env={"OTHER": ""})
        capture("b.h5", "train.py", env={"OTHER": ""})
        alike = outcome()
        capture("b.h5", "train.py", env={"OTHER": "1"}, options=["--force"])
        with Reader("a.h5") as a, Reader("b.h5") as b:
            outputs = a.output(), b.output()
            return alike, OutputComparison(*outputs, terms_of(a, b, outputs, 0)).differences(), outcome()


@pytest.mark.xdist_group("written")
def test_times_in_files_raise_no_alarm(written):
    alike, _, unlike = written
    assert [finding.evidence for finding in alike.findings] == []
    assert alike.output_doubts == []
    assert alike.compared["files"] == len(WRITERS)
    assert unlike.verdict == "diverged"


@pytest.mark.xdist_group("written")
@pytest.mark.parametrize("name", WRITERS)
def test_one_other_value_is_a_result(written, name):
    assert "RESULT" in {each.weight.name for each in written[1] if each.file == name}


def test_a_file_names_its_member_its_line_and_the_draw():
    report = twice("""
        import json, random
        scores = {"loss": 0.5, "accuracy": random.random()}
        with open("scores.json", "w") as file:
            json.dump(scores, file)
    """)
    (finding,) = report.findings
    assert (finding.cause, finding.stack[0].line, finding.origin[0].line) == ("rng", 4, 3)
    assert (finding.output["file"], finding.output["part"]) == ("scores.json", "accuracy")
    assert str(finding.output["b"]) in Path("scores.json").read_text()


def test_bytes_of_no_known_format_leave_the_verdict_open():
    report = twice("import os; open('model.bin', 'wb').write(b'\\0\\xff' + os.environ['B'].encode())")
    assert (report.exit_code, report.to_dict()["missing"][0]["reason"]) == (2, "unread")
    assert "model.bin" in str(report)


def test_reading_a_pickle_runs_none_of_its_code():
    report = twice("""
        import os, pickle
        class Trap:
            def __reduce__(self):
                return os.mkdir, ("sprung",)
        open("trap.pkl", "wb").write(pickle.dumps(Trap()))
    """)
    assert report.exit_code == 0
    assert not Path("sprung").exists()


def test_logs_that_grow_or_are_named_after_the_run():
    report = twice("""
        import os, time
        folder = f"runs/version_{len(os.listdir('runs')) if os.path.isdir('runs') else 0}"
        os.makedirs(folder)
        print("logging to", folder)
        open(f"{folder}/{time.time_ns()}.txt", "w").write("loss 0.5")
        is_new = not os.path.exists("all.csv")
        with open("all.csv", "a") as file:
            file.write("loss,seconds\\n" * is_new + f"0.5,{time.process_time()}\\n")
    """)
    assert report.exit_code == 0, str(report)


def test_tensorboard_files_are_compared_by_their_scalars():
    program = """
        import os, struct, time
        def record(tag, number):
            value = b"\\x0a" + bytes([len(tag)]) + tag + b"\\x15" + struct.pack("<f", number)
            summary = b"\\x0a" + bytes([len(value)]) + value
            event = b"\\x09" + struct.pack("<d", time.time()) + b"\\x10\\x01\\x2a" + bytes([len(summary)]) + summary
            return struct.pack("<Q", len(event)) + bytes(4) + event + bytes(4)
        with open(f"events.out.tfevents.{int(time.time())}.{os.getpid()}", "wb") as file:
            file.write(record(b"charts/SPS", 1 / time.process_time()) + record(b"loss", float(os.getenv("LOSS", 1))))
    """
    assert twice(program).exit_code == 0
    capture("c.h5", "train.py", env={"LOSS": "2"})
    (finding,) = bisect_repro.compare("a.h5", "c.h5").findings
    assert (finding.output["part"], finding.output["a"], finding.output["b"]) == ("loss", "1.0", "2.0")


def test_a_checkpoint_by_the_clock():
    report = twice("""
        import os, time, bisect_repro, numpy as np
        weights, last = np.ones(3), time.time()
        with bisect_repro.capture() as run:
            for step in range(10):
                weights = weights * 0.9
                run.step(weights)
                time.sleep(0.5 * (step == (3 if os.environ["B"] else 6)))
                if time.time() - last > 0.45:
                    last = time.time()
                    np.save("last.npy", weights)
    """)
    assert report.exit_code == 0, str(report)


def test_unnamed_times_that_are_saved():
    report = twice("""
        import time, bisect_repro, numpy as np
        spans = []
        with bisect_repro.capture() as run:
            for step in range(3):
                start = time.perf_counter()
                run.step(np.ones(3))
                spans.append(time.perf_counter() - start)
        np.save("spans.npy", np.array(spans))
    """)
    assert report.exit_code == 0, str(report)


def test_a_column_of_passwords_stays_out():
    report = twice("""
        import os
        row = ["bob", "hunter" + "two", "1" + os.environ["B"]]
        open("users.csv", "w").write("user,password,score\\n" + ",".join(row))
    """)
    assert b"huntertwo" not in Path("a.h5").read_bytes()
    assert report.findings[0].output["b"] == "11"


def test_a_score_in_a_files_name_is_a_result():
    report = twice("""
        import random
        score = random.random()
        open(f"best_{score:.8f}.txt", "w").write("model")
    """)
    assert report.exit_code == 1, str(report)


def test_a_tees_file_is_judged_by_the_lines_that_print():
    report = twice("""
        import sys, time
        class Tee:
            def __init__(self):
                self.file = open("copy.log", "w", buffering=1)
            def write(self, text):
                sys.__stdout__.write(text)
                self.file.write(text)
            def flush(self):
                pass
        sys.stdout = Tee()
        start = time.perf_counter()
        print(f"loss 0.5, then {time.perf_counter() - start:.9f}")
    """)
    assert report.exit_code != 1, str(report)
