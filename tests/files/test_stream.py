"""The stream format, `bisect-repro import`, and streams that a captured command writes."""

import json
import mmap
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from stream_damage import SAMPLE, fuzz
from support import ROOT, capture, evidence, only_finding, run, script

import bisect_repro
from bisect_repro.options import Options
from bisect_repro.stream.importing import StreamError, import_stream
from bisect_repro.stream.tensors import DTYPES
from bisect_repro.trace.arrays import numpy_dtype

START, STEP, END = {"type": "start", "version": 1}, {"type": "step"}, {"type": "end"}
TEXT = SAMPLE.read_text(encoding="utf-8")


def imported(name, content, raw=None, **options):
    """`content` is the file's bytes, or the lines between the first and the last."""
    if not isinstance(content, bytes):
        lines = [line if isinstance(line, str) else json.dumps(line) for line in (START, *content, END)]
        content = "\n".join([*lines, ""]).encode()
    Path(f"{name}.jsonl").write_bytes(content)
    if raw is not None:
        Path(f"{name}.bin").write_bytes(raw)
    return import_stream(Path(f"{name}.jsonl"), Path(f"{name}.h5").absolute(), Options(**options))


def record(value, name="x", kind="record", line=1, **more):
    return {"type": kind, "name": name, "value": value, "stack": [{"file": "a.R", "line": line}], **more}


def tensor(**fields):
    return {"dtype": "float32", "shape": [2], **fields}


def test_the_example_in_the_docs_is_a_stream():
    example = re.search(r"```json\n(.*?)```", (ROOT / "docs" / "languages.md").read_text(), re.DOTALL)[1]
    assert imported("a", example.encode(), np.arange(6, dtype="<f4").tobytes()).status == "complete"
    with bisect_repro.load("a.h5") as trace:
        assert trace.recorded(0, "batch").tolist() == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("name", DTYPES)
def test_both_orders_and_both_places_equal_what_python_records(name):
    array = (np.arange(24).reshape(2, 3, 4) % 5).astype(numpy_dtype(name))
    flat = array.reshape(-1)
    inline = flat.view(flat.real.dtype).tolist() if "complex" in name else flat.astype(float).tolist()
    described = {"dtype": name, "shape": [2, 3, 4]}
    forms = {
        "c": ({"offset": 3}, b"pad" + array.tobytes()),
        "f": ({"offset": 0, "order": "F"}, array.tobytes("F")),
        "inline": ({"data": inline}, None),
    }
    with bisect_repro.capture("python.h5") as recording:
        recording.record("x", array)
    for form, (fields, raw) in forms.items():
        imported(form, [record(described | fields)], raw)
        with bisect_repro.load(f"{form}.h5") as trace:
            values = trace.recorded(0, "x")
        assert (values.dtype, values.shape, values.tobytes()) == (array.dtype, array.shape, array.tobytes())
        assert bisect_repro.compare("python.h5", f"{form}.h5").exit_code == 0


VARIANTS = {
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "blank lines": ("\n" + TEXT.replace("\n", "\n \t\n\n")).encode(),
    "no last line end": TEXT.rstrip().encode(),
    "sorted keys": "\n".join(json.dumps(json.loads(line), sort_keys=True) for line in TEXT.splitlines()).encode(),
    "only floats": TEXT.replace("[3, 2]", "[3.0, 2.0]").replace('"version": 1', '"version": 1.0').encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_usual_variants_give_the_same_capture(variant):
    imported("a", TEXT.encode())
    imported("b", VARIANTS[variant])
    assert bisect_repro.compare("a.h5", "b.h5").verdict == "identical"
    with bisect_repro.load("b.h5") as trace:
        assert trace.recorded(0, "größe").tolist() == [[1, 4], [2, 5], [3, 6]]


def test_a_stream_torn_anywhere_keeps_its_whole_lines():
    whole = TEXT.encode()
    imported("a", whole)
    for cut in (whole.index("ö".encode()) + 1, whole.index(b"0.3125") + 3, len(whole) - 3):
        assert imported("b", whole[:cut]).status == "cut short"
        assert bisect_repro.compare("a.h5", "b.h5").verdict == "incomplete"


def test_missing_bytes_are_a_crash_only_if_the_stream_has_no_end():
    lines = [record(tensor(offset=0)), STEP, record(tensor(offset=8)), STEP]
    with pytest.raises(StreamError, match=r"line 4: it needs 16 bytes of a\.bin, which has 12"):
        imported("a", lines, bytes(12))
    result = imported("a", Path("a.jsonl").read_bytes().replace(b'{"type": "end"}\n', b""))
    assert (result.steps, result.events, result.status) == (1, 1, "cut short")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"type": "step"', "not one JSON object"),
        ("[1]", "must be a JSON object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"type": "step", "type": "end"}', "appears twice"),
        ('{"type": "step", "value": ' + "9" * 5000 + "}", "too many digits"),
        ('{"type": "' + "x" * 2**24 + '"}', "longer than 16,777,216 characters"),
        ({"type": "recrod"}, "Did you mean 'record'"),
        (START, "already started"),
        (record(1, input={}), "unknown field 'input'. Did you mean 'inputs'"),
        (record(1, name="\ud800"), "not valid Unicode"),
        (record(1, name=""), "name must be a string that is not empty"),
        (record(1, name=None), "needs the field 'name'"),
        (record(1, phase="forwards"), "phase 'forwards' is unknown. Did you mean 'forward'"),
        (record(1, line=1.5), "line must be a whole number"),
        ({"type": "config", "values": {"rate": [1]}}, "'rate' in values must be a number"),
        (record(tensor(offset=8, shape=[2, -1])), "each entry of shape must be a whole number"),
        (record(2**53 + 1), "cannot hold"),
        (record(1, inputs={"w": [1, 2]}), "Write it as a tensor"),
        (record(tensor(offset=0, file="/etc/hostname")), "unknown field 'file'"),
        (record(tensor(offset=0, dtype="object")), "dtype 'object' is unknown"),
        (record(tensor(offset=-8)), "offset must be a whole number"),
        (record(tensor(offset=4)), "overlaps"),
        (record(tensor(offset=8, shape=[2**20, 2**20])), "more than 4 GiB"),
        (record(tensor(offset=8, shape=[0, 2**62])), "more than 4 GiB"),
        (record(tensor(offset=8, shape=[1] * 33)), "more than 32 entries"),
        (record(tensor()), "either an offset or data"),
        (record(tensor(data=[1])), "flat list of 2 values"),
        (record(tensor(data=[[1], [2]])), "which is no float32"),
        (record(tensor(data=[1, 1e300])), "too large for float32"),
        (record(tensor(data=[1, 256], dtype="uint8")), "256, which is no uint8"),
        (record(tensor(data=[1, 0.5], dtype="int32")), "0.5, which is no int32"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_fault_names_its_line_and_leaves_no_file(line, message):
    with pytest.raises(StreamError, match=rf"^a\.jsonl, line 4: .*{re.escape(message)}"):
        imported("a", [record(tensor(offset=0)), "", line], bytes(64))
    assert sorted(path.name for path in Path().iterdir()) == ["a.bin", "a.jsonl"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("latin-1"), "line 6: name is not valid Unicode"),
        (TEXT.encode() * 2, "line 12: the stream has already ended"),
        (TEXT.partition("\n")[2].encode(), "line 1: a stream must begin with"),
        (TEXT.replace('"version": 1', '"version": 2').encode(), "line 1: .* version 1, not 2"),
        (b"", "holds no tensor"),
    ],
    ids=["Latin-1", "two runs", "no start", "newer", "empty"],
)
def test_faults_of_the_whole_file(content, message):
    with pytest.raises(StreamError, match=message):
        imported("a", content)


def test_it_reads_no_file_but_its_own_two():
    Path("secret.txt").write_text("hunter2-hunter2")
    imported("a", [record(1) | {"stack": [{"file": "secret.txt", "line": 1}]}])
    assert b"hunter2" not in Path("a.h5").read_bytes()
    Path("b.bin").symlink_to("secret.txt")
    with pytest.raises(StreamError, match="not a plain file"):
        imported("b", [record(tensor(offset=0))])


def test_damaged_streams_are_refused_or_imported_and_never_crash(tmp_path):
    outcomes = fuzz(tmp_path, 120)
    assert {"refused, naming a line", "imported, complete", "imported, cut short"} <= outcomes.keys()


def drawing(states, values, kind="record"):
    """One step for each value. A step's states are those seen at a first record and at the one with the value."""
    lines = [{"type": "generator", "name": "g", "state": states[0], "fix": "set.seed(0)"}]
    for (early, late), value in zip(states[1:], values, strict=True):
        for line, state, item in ((1, early, record(0, "first")), (2, late, record(value, kind=kind, line=2))):
            lines += [
                {"type": "generator", "name": "g", "state": state, "stack": [{"file": "a.R", "line": line}]},
                item,
            ]
        lines.append(STEP)
    return lines


@pytest.mark.parametrize(
    ("states", "says"),
    [
        ([9, (9, 8), (8, 7)], "g is unseeded, or seeded differently"),
        ([0, (0, 1), (5, 6)], "Only run B drew from it or seeded it between a.R:2 and a.R:1"),
        ([0, (0, 1), (1, 6)], "parted between a.R:1 and a.R:2"),
        ([0, (0, 6), (6, 7)], "Its state agreed until then"),
    ],
)
def test_why_a_generator_differs(states, says):
    imported("a", drawing([0, (0, 1), (1, 2)], [1, 2]))
    imported("b", drawing(states, [1 if states[1] == (0, 1) else 3, 4]))
    finding = only_finding(bisect_repro.compare("a.h5", "b.h5"), "rng")
    assert finding.confidence == "possible"  # a state that moved shows no way from the draw to the data
    assert says in evidence(finding)


def test_an_unseeded_generator_that_is_never_used_or_is_seeded_first_changes_nothing():
    for name, first in (("a", 7), ("b", 8)):
        imported(name, drawing([first, (first, first)], [1]))
        imported(name * 2, drawing([first, (0, 1)], [1]))
    assert [bisect_repro.compare(f"{a}.h5", f"{b}.h5").verdict for a, b in ("ab", ("aa", "bb"))] == ["identical"] * 2


def test_a_generator_that_differed_to_no_effect_is_only_an_alternative():
    imported("a", drawing([0, (0, 1), (1, 2), (2, 3)], [1, 2, 3], "data"))
    imported("b", drawing([5, (5, 6), (6, 7), (7, 8)], [1, 2, 4], "data"))
    finding = only_finding(bisect_repro.compare("a.h5", "b.h5"), "data", 2)
    assert (finding.confidence, finding.alternatives) == ("possible", ["rng"])


def test_a_setting_explains_rounding():
    imported("a", TEXT.encode())
    imported("b", TEXT.replace('"value": 4', '"value": 8').replace("[-0.5,", "[-0.5000000000000001,").encode())
    finding = only_finding(bisect_repro.compare("a.h5", "b.h5"), "threads", 0)
    assert (finding.confidence, finding.fix) == ("likely", ["blas_set_num_threads(4)"])


def test_steps_and_layers_can_be_chosen():
    step = [record(1, "encoder.1", "layer"), record(2, "head", "layer"), STEP]
    imported("a", step * 4, steps=((1, 3),), layers=("encoder",))
    with bisect_repro.load("a.h5") as trace:
        assert (trace.steps, trace.layers(1)) == ([1, 2], ["encoder.1"])


def test_the_import_command():
    Path("run.jsonl").write_text(TEXT[:-5], encoding="utf-8")
    done = run("import", "run.jsonl")
    assert (done.returncode, Path("run.h5").exists()) == (0, True)
    assert "breaks off in line 11" in done.stderr
    for arguments, message in ((["run.jsonl"], "add --force"), (["none.jsonl"], "does not exist")):
        done = run("import", *arguments)
        assert (done.returncode, message in done.stderr) == (2, True)


WRITER = """
    import json, os, sys, time
    path = os.path.join(os.environ["BISECT_REPRO_STREAMS"], "mine")
    lines, raw = open(path + ".jsonl", "w", buffering=1), open(path + ".bin", "wb", buffering=0)
    def line(**fields):
        print(json.dumps(fields), file=lines)
    line(type="start", version=1)
    for step in range(6):
        line(type="data", name="x", value=dict(dtype="uint8", shape=[2**23], offset=step * 2**23))
        raw.write(bytes([step + 1]) * 2**23)
        line(type="step")
"""


def test_a_killed_writer_keeps_its_steps():
    done = run("capture", "-o", "a.h5", "--", sys.executable, "-S", script(WRITER + "    os.kill(os.getpid(), 9)"))
    assert done.returncode == -9
    with bisect_repro.load("a.h5") as trace:
        assert set(np.unique(trace.recorded(5, "x"))) == {6}
    assert sorted(path.name for path in Path().iterdir()) == ["a.h5", "train.py"]


def test_a_fault_in_a_live_stream_lets_the_run_finish():
    done = run("capture", "-o", "a.h5", script(WRITER + "    line(type='oops'); print('finished')"))
    assert (done.returncode, done.stdout) == (2, "finished\n")
    assert "mine.jsonl, line 14: the type 'oops' is unknown" in done.stderr


@pytest.mark.skipif(not hasattr(mmap, "MADV_REMOVE"), reason="needs Linux")
def test_bytes_that_were_read_take_no_disk_space():
    with open("probe", "w+b") as probe:
        probe.truncate(mmap.PAGESIZE)
        try:
            mmap.mmap(probe.fileno(), 0).madvise(mmap.MADV_REMOVE)
        except OSError:
            pytest.skip("this file system cannot punch holes")
    wait = "    while os.stat(path + '.bin').st_blocks * 512 > 2**24 + 2**20: time.sleep(0.05)\n    line(type='end')"
    capture("a.h5", script(WRITER + wait))
    with bisect_repro.load("a.h5") as trace:
        assert [int(trace.recorded(step, "x").min()) for step in trace.steps] == [1, 2, 3, 4, 5, 6]
