"""Disks that fill: a real file system of 2 MiB, and a limit on a file's size, which fails a write as a quota does."""

import resource
from pathlib import Path

import pytest
from support import FIXTURES, NUMPY_LOOP, capture, compare_json, on_small_disk, run, script

import bisect_repro

FILL = "cat /dev/zero > small/filler 2> /dev/null"


@pytest.mark.parametrize("filled_by", ["the capture", "the script"])
def test_a_full_disk_stops_the_recording_and_the_capture_says_where_and_why(filled_by):
    whole = capture("a.h5", script(NUMPY_LOOP))
    if filled_by == "the script":
        script(NUMPY_LOOP.replace("run.step()", f"run.step(); step == 5 and __import__('os').system({FILL!r})"))

    done = on_small_disk("bisect-repro capture -o small/b.h5 train.py")

    status, report = compare_json("a.h5", "kept/b.h5")
    step = report["runs"][1]["steps"]
    assert (done.returncode, done.stdout, status, report["verdict"]) == (0, whole.stdout, 2, "incomplete")
    assert done.stderr.count("recording stopped") == done.stderr.count(f"stopped at step {step} ") == 1, done.stderr
    assert 5 < step < 30
    assert f"in step {step}: recording failed with OSError: the disk is nearly full" in " ".join(report["unobserved"])
    if filled_by == "the capture":
        assert Path("kept/b.h5").stat().st_size < 1.8 * 2**20  # it leaves room for the script's own files


STREAMING = """
    import json, os, time
    with open(os.path.join(os.environ["BISECT_REPRO_STREAMS"], "s.jsonl"), "w", buffering=1) as stream:
        print(json.dumps({"type": "start", "version": 1}), file=stream)
        value = {"dtype": "float64", "shape": [10_000], "data": [0] * 10_000}
        for step in range(20):
            print(json.dumps({"type": "record", "name": "x", "value": value}, separators=",:"), file=stream)
            print(json.dumps({"type": "step"}), file=stream)
        print(json.dumps({"type": "end"}), file=stream)
    print("done")
"""


def test_a_stream_that_outgrows_the_disk_keeps_its_first_steps_and_its_exit_status():
    script(STREAMING)
    done = on_small_disk("bisect-repro capture -o small/a.h5 train.py")
    assert (done.returncode, done.stdout, done.stderr.count("recording stopped")) == (0, "done\n", 1), done.stderr
    assert "the disk is nearly full" in " ".join(run("show", "kept/a.h5").stdout.split())


def test_nothing_starts_on_a_full_disk_and_no_earlier_file_is_lost():
    a, b = (FIXTURES / f"captures/format1-{side}.h5" for side in "ab")
    script("open('started', 'w')")
    commands = {
        "a.h5": "capture --force -o {} train.py",
        "b.h5": f"import {FIXTURES}/streams/regression.jsonl --force -o {{}}",
        "report.html": f"compare {a} {b} --report {{}}",
        "ticket.zip": f"compare {a} {b} --bundle {{}}",
        "step.npz": f"show {a} --step 1 --export {{}}",
    }
    lines = [*(f"cp {a} small/{name}" for name in commands), FILL]
    lines += [f"bisect-repro {words.format(f'small/{name}')} > /dev/null; echo $?" for name, words in commands.items()]

    done = on_small_disk("; ".join([*lines, "rm small/filler"]))

    assert (done.stdout.split(), Path("started").exists()) == (["2"] * len(commands), False)
    named = [Path(line.split()[3].rstrip(":")).name for line in done.stderr.splitlines()]
    assert (named, done.stderr.count("Cannot write")) == (list(commands), len(commands)), done.stderr
    assert {file.name: file.read_bytes() for file in Path("kept").iterdir()} == dict.fromkeys(commands, a.read_bytes())


def test_a_write_that_fails_stops_the_recording_and_not_the_run():
    whole = capture("a.h5", script(NUMPY_LOOP))
    for number, room in enumerate([20_000, 900_000, 1_500_000]):
        output = Path(f"full{number}.h5")

        def limit(room=room):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

        done = run("capture", "-o", output, "train.py", preexec_fn=limit)

        assert (done.stdout, done.stderr.count("recording stopped")) == (whole.stdout, 1), done.stderr
        assert "Traceback" not in done.stderr
        if room < 100_000:
            assert (done.returncode, output.exists(), "recording failed" in done.stderr) == (2, False, True)
            continue
        status, report = compare_json("a.h5", output)
        assert (done.returncode, status, report["verdict"]) == (0, 2, "incomplete")
        assert 0 < report["runs"][1]["steps"] < 30
        assert f"cut short in step {report['runs'][1]['steps']}: recording failed" in " ".join(report["unobserved"])


def test_a_file_that_was_never_closed_and_then_truncated_gives_no_wrong_verdict():
    capture("a.h5", script(NUMPY_LOOP))
    capture("b.h5", script(NUMPY_LOOP + "    __import__('os')._exit(0)\n"))
    whole, outcomes = Path("b.h5").read_bytes(), set()
    for size in range(0, len(whole), 20_011):
        Path("cut.h5").write_bytes(whole[:size])
        try:
            outcomes.add(bisect_repro.compare("a.h5", "cut.h5").verdict)
        except bisect_repro.BisectReproError:
            outcomes.add("refused")
    assert "refused" in outcomes <= {"refused", "incomplete"}
