"""`check` proves a line in a library that it has no rule for, and finds the kind of cause and the fix."""

import os
import subprocess
from pathlib import Path

import pytest
from check_support import check, check_unprotected, verdicts
from statement_support import install_acme
from support import capture, compare_json, script

from bisect_repro.experiments.sources_of_chance import fewest

START = "import acme\nSEED = 11\nrows = list(range(-40, 0))\n"


@pytest.fixture(autouse=True)
def acme(monkeypatch):
    install_acme(monkeypatch)


def origins(report):
    return [(finding["origin"] or finding["stack"])[0]["source"] for finding in report["findings"]]


def test_each_origin_gets_its_fix_from_a_signature():
    """The model's made-up name differs first, and is not the cause."""
    path = script(f"""\
{START}model = acme.Model(workers=4)
model.fit(rows)
chosen = acme.sample(rows)
print(model.weights, chosen)
""")
    status, report = check_unprotected("--patch", "fix.diff", path)
    assert (status, sorted(verdicts(report))) == (1, [("rng", "proven"), ("threads", "proven")])
    assert "gives up the speed" in str(report["findings"])
    subprocess.run(["git", "apply", "fix.diff"], check=True)
    assert "Model(workers=1)" in path.read_text() and "sample(rows, seed=SEED)" in path.read_text()


def test_an_argument_that_the_users_class_hands_on_to_a_librarys_is_tried():
    path = script(f"""\
{START}class Mine(acme.Model): pass
model = Mine(workers=4)
model.fit(rows)
print(model.weights)
""")
    report = check_unprotected(path)[1]
    assert verdicts(report) == [("threads", "proven")]
    assert report["check"]["edits"] == ["Pass workers=1 to Mine at train.py:5."]


KINDS = {
    "hash seed": ("result = acme.distinct(map(str, rows))", "hash-order", "string hash seed"),
    "entropy": ("result = acme.mixed(rows)", "rng", "draws from the system's entropy"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_with_no_such_argument_pins_prove_the_line_and_the_kind(kind):
    line, cause, summary = KINDS[kind]
    status, report = check(script(f"{START}{line}\nprint(result)\n"))
    assert (status, verdicts(report), origins(report)) == (1, [(cause, "proven")], [line])
    assert summary in report["findings"][0]["summary"]
    assert "pinned, the difference is gone" in " ".join(report["findings"][0]["evidence"])
    assert report["check"]["verified"] is (kind == "hash seed")  # a pin is no fix
    assert not [path for path in Path("checked").iterdir() if path.is_dir()]  # the pinned values are gone


def test_a_line_that_no_pin_has_confirmed_is_only_probable():
    """There are more results that differ and do no harm than `check` pins."""
    decoys = "".join(f"{name} = acme.chance()\n" for name in "abcde")
    report = check(script(f"{START}{decoys}result = acme.fetch_any(a, b, c, d, e)\nprint(result)\n"))[1]
    assert verdicts(report) == [("rng", "proven")]
    assert "(probably at" in report["findings"][0]["summary"]
    assert "prove the cause, and not the line" in " ".join(report["findings"][0]["evidence"])


def test_a_general_fix_does_not_vouch_for_a_line_whose_pin_did_not_help():
    path = script("""
        import acme
        def spell(words): return (lambda: words)
        words = [f"word{number}" for number in range(30)]
        later = acme.distinct(words), spell(0)
        print(later[0], set(words))
    """)
    report = check(path)[1]
    assert verdicts(report) == [("hash-order", "proven")]
    assert "prove the cause, and not the line" in " ".join(report["findings"][0]["evidence"])


def test_a_generator_that_a_library_makes_at_its_import_is_blamed_where_it_is_used():
    script("import random\nown = random.Random()\ndef roll(): return own.random()\n", "vendor/acme/dice.py")
    report = check(script("from acme import dice\nresult = dice.roll()\nprint(result)\n"))[1]
    assert (verdicts(report), origins(report)) == ([("rng", "proven")], ["result = dice.roll()"])


def test_addresses_in_unfilled_memory_are_not_taken_for_a_hash_table():
    path = script("""
        import ctypes
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.POINTER(ctypes.c_uint64)
        def first_word():
            block, after = libc.malloc(5000), libc.malloc(5000)
            block[100] = id(libc)
            libc.free(block)
            return libc.malloc(5000)[100] % 999_983
        print("score", first_word())
    """)
    assert verdicts(check(path)[1]) == [("uninitialized", "proven")]


def test_what_a_closed_file_holds_is_blamed_on_its_writer():
    script("import os\ndef dump(file): file.write(os.urandom(16))\n", "vendor/acme/archive.py")
    path = script("""
        from acme import archive
        with open("rows.bin", "wb") as file:
            file.write(b"head")
            archive.dump(file)
            file.write(b"end")
        print("score", int.from_bytes(open("rows.bin", "rb").read()) % 999_983)
    """)
    assert [line.strip() for line in origins(check(path)[1])] == ["archive.dump(file)"]


def test_a_temporary_name_is_blamed_and_not_the_line_that_wrote_last():
    path = script("""
        import os, tempfile
        folder = tempfile.mkdtemp(dir=".")
        with open("rows.bin", "wb") as file:
            file.write(os.fsencode(folder))
        os.rmdir(folder)
        print("score", int.from_bytes(open("rows.bin", "rb").read()) % 999_983)
    """)
    report = check(path)[1]
    assert (verdicts(report), origins(report)) == ([("rng", "proven")], ['folder = tempfile.mkdtemp(dir=".")'])


def test_a_listing_of_temporary_names_is_sorted():
    path = script("""
        import os, tempfile
        folder = tempfile.mkdtemp()
        for number in range(9):
            os.write(tempfile.mkstemp(dir=folder, prefix=f"{number}_")[0], b"-%d" % number)
        def read_all():
            return [int(open(os.path.join(folder, name)).read()) for name in os.listdir(folder)]
        for row in read_all():
            print(row)
    """)
    report = check_unprotected(path)[1]
    if report["findings"]:  # some file systems list in the order of creation
        assert (verdicts(report), "sorted()" in report["findings"][0]["fix"][0]) == ([("data", "proven")], True)
    assert report["verdict"] == "identical" or report["check"]["verified"]


# No pin reaches the monotonic clock, as none reaches the processor's own random numbers.
INDEX = """
import ctypes, hashlib, os, queue, threading
def unpinned():
    now = (ctypes.c_long * 2)()
    ctypes.CDLL(None).clock_gettime(1, now)
    return -now[1]
def work_on_threads():
    helpers = [threading.Thread(target=hashlib.sha1, args=(bytes(10**7),)) for _ in os.sched_getaffinity(0)][1:]
    [helper.start() for helper in helpers], [helper.join() for helper in helpers]
    return bool(helpers)
def new(): return queue.SimpleQueue()
def build(index): index.put(unpinned() if work_on_threads() else -1)
def tune(index, effort): pass
def ask(index, count): return index.get()
def guess(count): return (work_on_threads(), unpinned())[1]
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
def test_a_race_inside_a_handle_is_proven_where_threads_worked_on_it():
    script(INDEX, "vendor/acme/index.py")
    path = script("""
        from acme import index
        made = index.new()
        index.build(made)
        index.tune(made, 3)
        found = index.ask(made, 5)
        print(found)
    """)
    report = check(path)[1]
    assert (verdicts(report), origins(report)) == ([("threads", "proven")], ["index.build(made)"])


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
def test_a_race_in_the_scripts_own_thread_is_not_put_down_to_a_library():
    script(INDEX, "vendor/acme/index.py")
    path = script("""
        import threading
        from acme import index
        made = index.new()
        def work():
            index.build(made)
        thread = threading.Thread(target=work)
        thread.start(); thread.join()
        print(index.ask(made, 5))
    """)
    report = check(path)[1]
    assert (verdicts(report), origins(report)) == ([("threads", "proven")], ["index.build(made)"])
    assert "acme" not in report["findings"][0]["summary"]


def test_what_remains_on_one_processor_is_no_race():
    script(INDEX, "vendor/acme/index.py")
    report = check(script("from acme import index\nfound = index.guess(5)\nprint(found)\n"))[1]
    assert (verdicts(report), origins(report)) == ([("unexplained", "possible")], ["found = index.guess(5)"])


def test_a_lazy_pipeline_is_blamed_at_the_stage_that_draws():
    stream = """
        import acme
        class Stream:
            def __init__(self, rows, mixes=False): self.rows, self.mixes = rows, mixes
            def shuffle(self, **options): return Stream(self.rows, "seed" not in options)
            def batched(self): return Stream(self.rows, self.mixes)
            def __iter__(self): return iter(acme.mixed(self.rows) if self.mixes else self.rows)
    """
    script(stream, "vendor/acme/lazy.py")
    path = script(f"""\
{START}from acme import lazy
stream = lazy.Stream(rows)
stream = stream.shuffle()
stream = stream.batched()
for row in stream:
    print(row)
""")
    report = check_unprotected(path)[1]
    assert (verdicts(report), origins(report)) == ([("rng", "proven")], ["stream = stream.shuffle()"])


def test_a_seeding_method_is_tried_only_if_it_takes_a_seed():
    library = """
        import posix
        class Dice:
            state = posix.urandom(4)
            @classmethod
            def seed(cls): cls.state = posix.urandom(4)
            @classmethod
            def set_seed(cls, number): cls.state = number
            @classmethod
            def roll(cls): return [cls.state, -1]
    """
    script(library, "vendor/games/__init__.py")
    script("games/__init__.py,,\n", "vendor/games-1.0.dist-info/RECORD")
    report = check_unprotected(script("import games\nthrow = games.Dice.roll()\nprint(throw)\n"))[1]
    assert report["check"]["paste"] == ["import games", "games.Dice.set_seed(0)"]
    assert "Dice.seed" not in str(report["check"]["experiments"])


def test_a_seeding_function_is_found_in_a_librarys_modules():
    script(
        "import posix\nstate = [posix.urandom(4)]\ndef seed(number): state[0] = number\n", "vendor/deep/tools/random.py"
    )
    script("from . import random\n", "vendor/deep/tools/__init__.py")
    top = "from . import tools\ndef seed(): pass  # it takes none\ndef fit(): return [tools.random.state[0], -1]\n"
    script(top, "vendor/deep/__init__.py")
    script("deep/__init__.py,,\n", "vendor/deep-1.0.dist-info/RECORD")
    report = check_unprotected(script("import deep\nplane = deep.fit()\nprint(plane)\n"))[1]
    assert report["check"]["paste"] == ["import deep", "deep.tools.random.seed(0)"]


UNFILLED = """
    import ctypes, sys
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.POINTER(ctypes.c_int8)
    total = -sum(libc.malloc(50_000_000)[:9])
    if {varies} and "bisect_repro" not in sys.modules:  # as when a recording leaves zeros where addresses were
        total -= id(libc)
    print("score", total)
"""


def test_unfilled_memory_that_only_the_recording_made_alike_does_not_pass():
    status, report = check(script(UNFILLED.format(varies=True)))
    assert (status, verdicts(report)) == (1, [("uninitialized", "proven")])


def test_unfilled_memory_that_holds_zeros_in_every_run_is_only_noted():
    status, report = check(script(UNFILLED.format(varies=False)))
    assert (status, "never filled" in " ".join(report["check"]["notes"])) == (0, True)


def test_a_script_that_crashes_on_garbage_still_passes():
    text = UNFILLED.format(varies=False).replace('print("score", total)', 'print("score", total); assert total == 0')
    assert check(script(text))[0] == 0


def test_a_file_that_a_library_writes_unnamed_leads_to_its_line():
    script("import posix\ndef close(): open('book.bin', 'wb').write(posix.urandom(9))\n", "vendor/acme/book.py")
    path = script("""
        from acme import book
        book.close()
        with open("book.bin", "rb") as file:
            score = -int.from_bytes(file.read())
        print(score)
    """)
    for name in ("a.h5", "b.h5"):
        capture(name, path, options=["--lines"])
    assert origins(compare_json("a.h5", "b.h5")[1]) == ["book.close()"]


def test_a_run_that_waits_for_the_pinned_clock_is_ended():
    path = script("""
        import ctypes, time
        def microseconds():
            now = (ctypes.c_long * 2)()
            ctypes.CDLL(None).gettimeofday(now, None)
            return now[0] * 10**6 + now[1]
        began = microseconds()
        while microseconds() < began + 300_000: time.sleep(0.2)
        print("score", began % 999_983)
    """)
    status, report = check("--timeout", "200", path)
    assert (status, report["check"]["stopped"]) == (1, None)
    assert "It may work to a time limit" in " ".join(report["findings"][0]["evidence"])


def test_a_native_clock_is_found_late_in_a_hot_loop():
    path = script("""
        import ctypes
        def microseconds():
            now = (ctypes.c_long * 2)()
            ctypes.CDLL(None).gettimeofday(now, None)
            return now[1]
        total = 0
        for step in range(50_000):
            total -= step
            if step == 300:
                total -= microseconds()
        print(total)
    """)
    status, report = check(path)
    assert (status, verdicts(report)) == (1, [("rng", "proven")])
    assert origins(report) == ["ctypes.CDLL(None).gettimeofday(now, None)"]
    assert "depends on the clock" in report["findings"][0]["summary"]


def test_a_seed_at_the_top_of_the_script_is_not_credited_with_a_worker_that_never_runs_it():
    script("import random\nprint(-random.random())\n", "vendor/acme/worker.py")
    path = script("import subprocess, sys\nsubprocess.run([sys.executable, 'vendor/acme/worker.py'])\nprint('done')\n")
    _, report = check_unprotected(path)
    assert not report["check"]["verified"]


def test_compare_says_when_the_statements_would_help():
    path = script(f"{START}result = acme.mixed(rows)\nprint(result)\n")
    for options, is_advised in (([], True), (["--lines"], False)):
        for name in ("a.h5", "b.h5"):
            capture(name, path, options=["--force", *options])
        assert ("--lines" in " ".join(compare_json("a.h5", "b.h5")[1]["findings"][0]["fix"])) is is_advised


@pytest.mark.quick
@pytest.mark.parametrize("needed", ["a", "d", "bc", "ad", "abcde"])
def test_releasing_by_halves_leaves_just_what_is_needed(needed):
    assert fewest(list("abcde"), set(needed).issubset) == list(needed)
