"""Scripts that do unusual things to their process behave as they would unrecorded."""

import copy
import os
import pickle
import random
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support import FIXTURES, PROGRAM, batch, capture, fit, mlp, run, script

import bisect_repro
from bisect_repro.errors import CaptureFileError, NotComparableError, UsageError
from bisect_repro.trace.journal import Journal
from bisect_repro.trace.reader import Reader

LOOP = """
import ctypes, os, shutil, bisect_repro
logs = []
{before}
with bisect_repro.capture() as run:
    for step in range(4):
        run.record("x", float(step))
        run.step()
        {during}
        [print(step, file=log, flush=True) for log in logs]
[log.close() for log in logs]
"""


def loop(before="", during=""):
    return script(LOOP.format(before=before, during=during))


def shell(command):
    return subprocess.run(f"{PROGRAM} {command}", shell=True, capture_output=True, text=True).returncode


@pytest.mark.parametrize("files", [0, 5])
def test_closing_every_descriptor_and_opening_files_in_their_place(files):
    reopen = f"step == 1 and (os.closerange(3, 256), logs.extend(open(f'{{n}}.log', 'w+') for n in range({files})))"
    done = run("capture", "-o", "a.h5", loop(during=reopen))
    assert (done.returncode, done.stderr.count("closed the capture's file descriptor")) == (0, 1), done.stderr
    assert "Traceback" not in done.stderr
    assert [log.read_text() for log in Path().glob("*.log")] == ["1\n2\n3\n"] * files
    with Reader("a.h5") as recorded:
        assert (recorded.finished, recorded.count) == (False, 2)


def test_closed_and_unwritable_standard_streams():
    loop(during="ctypes.CDLL(None).dprintf(2, b'a library warns' * 50)")
    assert (shell("capture -o a.h5 train.py 2>&-"), shell("capture -o b.h5 train.py 2> /dev/full")) == (0, 0)
    assert shell("compare a.h5 b.h5 --report a.md 2> /dev/full") == shell("compare a.h5 b.h5 >&-") == 0
    assert shell("compare a.h5 b.h5 > /dev/full") == shell("show a.h5 > /dev/full") == 2


def test_deleting_the_output_folder(capsys):
    os.mkdir("out")
    done = run("capture", "-o", "out/a.h5", loop(before="shutil.rmtree('out'); os.mkdir('out')"))
    assert (done.returncode, "deleted or moved" in done.stderr) == (2, True), done.stderr
    with bisect_repro.capture("out/a.h5"):
        fit(2, before=lambda *_: shutil.rmtree("out", ignore_errors=True))
    assert capsys.readouterr().err.count("was deleted or replaced") == 1


def test_a_folder_whose_name_is_not_utf8():
    folder = Path(os.fsdecode(b"caf\xe9"))
    folder.mkdir()
    assert run("check", loop().absolute(), cwd=folder).returncode == 0


def test_an_output_that_appears_during_the_run_is_kept():
    capture("a.h5", loop(before="open('a.h5', 'w').write('theirs')"))
    assert (Path("a.h5").read_text(), run("show", "a.process2.h5").returncode) == ("theirs", 0)


class PreemptedError(Exception):
    pass


def test_what_a_signal_handler_raises_inside_a_hook_reaches_the_script(monkeypatch):
    def preempt(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        raise PreemptedError

    for hooked in ("adapters.pytorch.ops.any_op.AnyOp.begin", "adapters.pytorch.model.state.StateLooks.read"):
        signal.signal(signal.SIGUSR1, preempt)
        with monkeypatch.context() as patch, pytest.raises(PreemptedError), bisect_repro.capture("a.h5", force=True):
            patch.setattr(f"bisect_repro.{hooked}", lambda *_: signal.raise_signal(signal.SIGUSR1))
            fit(1)
        with Reader("a.h5") as recorded:
            assert not recorded.finished


def copied_draws():
    random.seed(0), np.random.seed(0)
    draws = [random.random, random.Random(1).random, random.gauss, np.random.rand, np.random.default_rng(2).random]
    holder = type("Holder", (), {"coin": random.random})()
    copies = [*map(copy.deepcopy, draws), *map(copy.copy, draws), *pickle.loads(pickle.dumps(draws))]
    unbound = pickle.loads(pickle.dumps(random.Random.random))
    return [draw() for draw in (*copies, *draws, holder.coin)], unbound(random.Random(3)), random.random.__name__


def test_copied_and_pickled_methods_of_generators_draw_the_same():
    with bisect_repro.capture("a.h5"), bisect_repro.capture("b.h5"):
        recorded = copied_draws()
    assert recorded == copied_draws()


def test_wrapped_methods_compare_and_explain_themselves_as_the_originals_do():
    generator, help_text = random.Random(0), random.random.__doc__
    with bisect_repro.capture("a.h5"):
        assert len({generator.random, generator.random, random.Random(0).random}) == 2
        assert generator.random.__doc__ == help_text


def test_a_model_that_keeps_its_run_can_be_copied_and_pickled():
    with bisect_repro.capture("a.h5") as run:
        copy.deepcopy([run])[0].record("copied", 1.0)
        pickle.loads(pickle.dumps(run)).record("pickled", 1.0)
    with Reader("a.h5") as recorded:
        assert [site.op for site in recorded.sites] == ["copied"]


def test_swapping_parameters(monkeypatch, record):
    monkeypatch.setattr(torch.__future__, "get_swap_module_params_on_conversion", lambda: True)

    def convert():
        model, sparse = mlp(), torch.eye(2).to_sparse()
        with torch.no_grad():
            model(batch(0)[0])
        torch.utils.swap_tensors(sparse, sparse * 2)
        model.double()(batch(0)[0].double()).sum().backward()

    with bisect_repro.load(record(convert)) as trace:
        assert trace.parameter_gradient(2, "0.weight").dtype == "float64"


def test_each_rank_of_a_with_block_writes_a_file_of_its_own(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for name, rank in [("a.h5", 0), ("a.h5", 1), ("b.h5", 0), ("b.h5", 1), ("own.rank1.h5", 1)]:
        monkeypatch.setenv("RANK", str(rank))
        with bisect_repro.capture(name) as run:
            run.record("x", float((name, rank) == ("b.h5", 0)))
    assert sorted(map(str, Path().iterdir())) == ["a.h5", "a.rank1.h5", "b.h5", "b.rank1.h5", "own.rank1.h5"]
    assert bisect_repro.compare("a.h5", "b.h5").verdict == "diverged"
    assert bisect_repro.compare("a.rank1.h5", "b.rank1.h5").verdict == "identical"
    assert bisect_repro.compare(*(shutil.copy(f"{side}.rank1.h5", side) for side in "ab")).verdict == "incomplete"


def test_assert_reproducible_compares_the_numbers_in_a_mixed_result():
    bisect_repro.assert_reproducible(lambda: {"name": "baseline", "model": object(), "score": 1.0})
    with pytest.raises(AssertionError, match=r"result\.score"):
        bisect_repro.assert_reproducible(lambda: {"name": "baseline", "score": int.from_bytes(os.urandom(4))})
    with pytest.raises(NotComparableError, match="return arrays or numbers"):
        bisect_repro.assert_reproducible(lambda: "text")


def test_clear_errors_from_reading():
    a, b = (shutil.copy(FIXTURES / f"captures/format1-{side}.h5", f"{side}.h5") for side in "ab")
    report = bisect_repro.compare(a, b)
    os.symlink("loop.md", "loop.md")
    with pytest.raises(UsageError, match="not a plain file"):
        report.save("loop.md")
    os.utime(b, ns=(0, 0))
    with pytest.raises(CaptureFileError, match="has changed since"):
        report.save_bundle("ticket.zip")
    with pytest.raises(CaptureFileError, match="does not exist"):
        bisect_repro.compare(a, "x" * 300)
    with bisect_repro.load(a) as trace:
        pass
    with pytest.raises(UsageError, match="has been closed"):
        trace.activation(1, "0")


def test_a_file_that_was_given_up_and_deleted_stops_no_later_one(tmp_path):
    """HDF5 knows an open file by its inode, which a file system may hand out again."""
    for number in range(3):
        path = tmp_path / f"{number}.h5"
        Journal.create(path).disown()
        path.unlink()
    Journal.create(tmp_path / "last.h5").close()
    assert (tmp_path / "last.h5").stat().st_size
