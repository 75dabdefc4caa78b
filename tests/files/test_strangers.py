"""Captures that are damaged, foreign, or made to do harm."""

import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from capture_damage import fuzz, rewrite
from support import PROGRAM, ROOT, capture, compare_json, fit, run, script

import bisect_repro
from bisect_repro.errors import CaptureFileError, NotComparableError, UsageError
from bisect_repro.trace.layout import TABLES


def editing(change):
    def damage(path):
        with h5py.File(path, "r+", libver="v110") as file:
            change(file)

    return damage


def replacing(name, make):
    return editing(lambda file: (file.pop(name), make(file, name)))


def flip(table, row, column):
    def change(file):
        value = file[table][row]
        value[column] ^= np.uint64(1)
        file[table][row] = value

    return editing(change)


def appending(line):
    def change(tables):
        tables["metadata"] = np.frombuffer(tables["metadata"].tobytes() + line + b"\n", np.uint8)

    return lambda path: rewrite(path, path, change)


def setting(table, column, value):
    return lambda path: rewrite(path, path, lambda tables: tables[table][column].fill(value))


def virtual(file, name):
    layout = h5py.VirtualLayout((10,), "u1")
    layout[:] = h5py.VirtualSource("good.h5", "heap", shape=(10,))
    file.create_virtual_dataset(name, layout)


def dataset(shape=(10,), dtype=None, **options):
    return lambda file, name: file.create_dataset(name, shape, dtype or TABLES.get(name, "u1"), **options)


BAD = {
    "empty": (lambda path: path.write_bytes(b""), "is empty"),
    "text": (lambda path: path.write_text("loss 0.3"), "not an HDF5 file"),
    "foreign": (lambda path: h5py.File(path, "w").close(), "not a bisect-repro capture"),
    "foreign and recent": (lambda path: h5py.File(path, "w", libver="v110").close(), "not a bisect-repro capture"),
    "folder": (lambda path: (path.unlink(), path.mkdir()), "is a folder"),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:100_000]), "truncated"),
    "flipped digest": (flip("operands", 0, "digest"), "fails its checksum"),
    "flipped last commit": (flip("commits", -1, "checksum"), "fails its checksum"),
    "newer": (
        replacing("format", lambda file, name: file.update({name: np.frombuffer(b"bisect-repro 99", "u1")})),
        "Upgrade bisect-repro",
    ),
    "external link": (
        replacing("heap", lambda file, name: file.update({name: h5py.ExternalLink("good.h5", "heap")})),
        "is a link",
    ),
    "external storage": (replacing("heap", dataset(external=[("good.h5", 0, 10)])), "stored elsewhere"),
    "virtual": (replacing("heap", virtual), "stored elsewhere"),
    "plugin": (replacing("heap", dataset(chunks=(5,), compression=32015, allow_unknown_filter=True)), "filtered"),
    "strings": (replacing("metadata", dataset(dtype=h5py.string_dtype())), "wrong type"),
    "huge chunk": (replacing("heap", dataset(maxshape=(None,), chunks=(2**31,))), "oversized chunks"),
    "huge table": (replacing("metadata", dataset((2**50,), chunks=(64,))), "too large"),
    "deep JSON": (appending(b'["note",' + b"[" * 100_000 + b"]" * 100_000 + b"]"), "metadata cannot be read"),
    "nested note": (appending(b'["note",' + b"[" * 40 + b"]" * 40 + b"]"), "malformed"),
    "long line": (appending(b'["note","' + b"x" * 2**26 + b'"]'), "longer than 64 MiB"),
    "wrong shape": (appending(b'["advice",{"influences":3}]'), "malformed"),
    "shared operands": (setting("events", "operands", 1), "do not line up"),
    "overlapping values": (setting("values", "size", 2**62), "overlap"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_by_name(record, name):
    damage, message = BAD[name]
    good, bad = shutil.copy(record(fit, 2), "good.h5"), Path(shutil.copy(record(fit, 3), "bad.h5"))
    damage(bad)
    with pytest.raises(CaptureFileError, match=f"bad.h5.*{message}"):
        bisect_repro.compare(good, bad)


def test_files_that_ask_for_too_much_are_refused_under_a_cap_on_memory_and_time(record):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    good = record(fit, 2)
    for name in ("huge chunk", "huge table", "deep JSON", "long line"):
        BAD[name][0](Path(shutil.copy(good, "bad.h5")))
        done = run("compare", good, "bad.h5", preexec_fn=cap, env={"OPENBLAS_NUM_THREADS": "1"})
        assert (done.returncode, done.stdout, BAD[name][1] in done.stderr) == (2, "", True), done.stderr


def test_damage_to_the_structure_of_an_unclosed_file_is_not_waited_out(record):
    with bisect_repro.capture("live.h5"):
        fit(2)
        data = bytearray(Path("live.h5").read_bytes())
    data[data.index(b"EAHD") + 8] ^= 1  # the header of a table's index of chunks
    Path("bad.h5").write_bytes(data)
    done = subprocess.run([PROGRAM, "compare", record(fit, 2), "bad.h5"], capture_output=True, text=True, timeout=60)
    assert (done.returncode, "bad.h5 is damaged" in done.stderr) == (2, True), done.stderr


def test_the_same_file_twice(record):
    path = record(fit, 1)
    Path("link.h5").symlink_to(path)
    with pytest.raises(UsageError, match="same file"):
        bisect_repro.compare(path, "link.h5")


def test_unrelated_programs(record):
    def other():
        torch.nn.ModuleDict({"cell": torch.nn.GRUCell(3, 5)})["cell"](torch.ones(2, 3))

    with pytest.raises(NotComparableError, match="unrelated programs"):
        bisect_repro.compare(record(fit), record(other))


def test_paths_with_spaces_and_other_scripts():
    train = script(
        """
        import sys, bisect_repro
        with bisect_repro.capture() as run:
            run.record("вес", 1.0, inputs={"速度": float(sys.argv[1])})
            run.record("z", float(sys.argv[1]))
        """,
        "мои опыты [1]/学习 *.py",
    )
    a, b = (train.with_name(f"{name} ä'.h5") for name in "ab")
    capture(a, train, 1)
    capture(b, train, 2)
    status, report = compare_json(a, b, "--report", train.with_name("отчёт.html"))
    assert (status, report["findings"][0]["stack"][0]["file"]) == (1, str(train))
    assert "学习 *.py" in train.with_name("отчёт.html").read_text(encoding="utf-8")


WATCHED = """
import json, sys
import bisect_repro.api
seen = []
sys.addaudithook(lambda event, arguments: seen.append((event, str(arguments[0]) if arguments else "")))
report = bisect_repro.compare(*sys.argv[1:])
str(report), report.to_dict(details=True)
print(json.dumps([report.findings[0].stack[0].file, seen]))
"""


def test_reading_opens_no_other_file_and_runs_no_code(record):
    a, b = record(fit), record(lambda: fit(before=lambda *_: torch.rand(1)))
    source, seen = json.loads(subprocess.check_output([sys.executable, "-c", WATCHED, a, b]))
    libraries = (sys.prefix, sys.base_prefix, str(ROOT / "bisect_repro"))
    opened = {target for event, target in seen if event == "open" and not target.startswith(libraries)}
    assert opened == {str(a), str(b)}
    assert Path(source).is_file()
    assert not {event.partition(".")[0] for event, _ in seen} & {"pickle", "subprocess", "ctypes"}


def test_damaged_captures_are_refused_or_give_the_true_verdict():
    counts = fuzz(80)
    assert min(counts["damaged", "refused"], counts["altered", "refused"], counts["altered", "compared"]) > 5
