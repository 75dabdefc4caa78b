"""`check --patch`: each kind of edit, applied with git, makes plain runs agree."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from check_support import check, check_unprotected, verdicts
from support import run, script

from bisect_repro.diagnosis import edits
from bisect_repro.experiments.patching.sources import Sources

WITH_NUMPY = """\
import os
import random
import time

import numpy as np

import bisect_repro

{}
with bisect_repro.capture() as run:
    for step in range(3):
        batch = np.array({}, dtype=float)
        run.data("batch", batch)
        print(batch.tolist())
        run.step()
"""
WITH_TORCH = """\
import os
import time

import torch

{}
for step in range(3):
    print(model({}).tolist())
"""
SEEDED = "torch.manual_seed(0)\nmodel = torch.nn.Linear(4, 4)\n"
SLOW = "def prepare(item):\n    time.sleep(os.urandom(1)[0] / 20000)\n    return item\n"
WORDS = "[f'word{number}' for number in range(30)]"
# For each kind of edit: the program, what goes before its loop, its batch, the cause, and a line that the patch adds.
KINDS = {
    "seed added": (WITH_NUMPY, "", "np.random.rand(4)", "rng", "np.random.seed(0)"),
    "seed added beside the script's own": (
        WITH_NUMPY,
        "SEED = 3\nif SEED is not None:\n    random.seed(SEED)",
        "np.random.rand(4)",
        "rng",
        "    np.random.seed(SEED)",
    ),
    "seed added where the script skips its own": (
        WITH_NUMPY,
        "SEED = None\nif SEED is not None:\n    np.random.seed(SEED)",
        "np.random.rand(4)",
        "rng",
        "np.random.seed(0)",
    ),
    "seed moved": (
        WITH_TORCH,
        "model = torch.nn.Linear(4, 4)\ntorch.manual_seed(7)",
        "torch.ones(4)",
        "rng",
        "torch.manual_seed(7)",
    ),
    "seed argument": (
        WITH_NUMPY,
        "rng = np.random.default_rng()",
        "rng.random(4)",
        "rng",
        "rng = np.random.default_rng(0)",
    ),
    "seed from the clock": (WITH_NUMPY, "random.seed(time.time())", "[random.random()]", "rng", "random.seed(0)"),
    "sorted set": (
        WITH_NUMPY,
        f"words = {WORDS}\nvocabulary = list(set(words))",
        "[vocabulary.index(word) for word in words]",
        "hash-order",
        "vocabulary = sorted(set(words))",
    ),
    "stable hash": (
        WITH_NUMPY,
        "bucket = hash('word') % 9973",
        "[bucket]",
        "hash-order",
        "bucket = zlib.crc32(str('word').encode()) % 9973",
    ),
    "sorted listing": (
        WITH_NUMPY,
        """
        import tempfile
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # it lists by age
            for number in sorted(range(20), key=lambda _: time.time_ns() ** 3 % 9973):
                open(f"{folder}/{number}", "w").close()
            names = os.listdir(folder)
        """,
        "[[int(name), 1] for name in names]",
        "data",
        "    names = sorted(os.listdir(folder))",
    ),
    "ordered imap": (
        WITH_NUMPY,
        f"from multiprocessing.pool import ThreadPool\n{SLOW}"
        "rows = list(ThreadPool(8).imap_unordered(prepare, range(24)))",
        "[[row, 1] for row in rows]",
        "data",
        "rows = list(ThreadPool(8).imap(prepare, range(24)))",
    ),
    "futures in order": (
        WITH_NUMPY,
        f"from concurrent.futures import ThreadPoolExecutor, as_completed\n{SLOW}"
        "pool = ThreadPoolExecutor(8)\nfutures = [pool.submit(prepare, item) for item in range(24)]\n"
        "rows = [future.result() for future in as_completed(futures)]",
        "[[row, 1] for row in rows]",
        "data",
        "rows = [future.result() for future in list(futures)]",
    ),
    "library's seed": (
        WITH_NUMPY,
        "import gymnasium as gym\nenv = gym.make('CartPole-v1')",
        "env.reset()[0]",
        "rng",
        "env.reset(seed=0)",
    ),
    "thread's own seed": (
        WITH_NUMPY,
        """
        import queue, threading
        np.random.seed(0)
        ready = queue.Queue()
        def prefetch():
            for _ in range(120):
                time.sleep(os.urandom(1)[0] / 50000)
                ready.put(np.random.rand())
        threading.Thread(target=prefetch).start()
        """,
        "[time.sleep(0.002) or np.random.rand() + ready.get() for _ in range(40)]",
        "rng",
        "numpy_generator_16 = np.random.RandomState(0)",
    ),
    "zeros": (
        WITH_TORCH,
        f"{SEEDED}for _ in range(50):\n    torch.full((4,), time.time() % 1)\noffset = torch.empty(4)",
        "offset",
        "uninitialized",
        "offset = torch.zeros(4)",
    ),
    "flag changed": (
        WITH_TORCH,
        f"{SEEDED}torch.set_num_threads(2)\ntorch.use_deterministic_algorithms(False)\n"
        "rows, values = torch.randint(50, (65536,)), torch.randn(65536, 64)",
        "torch.zeros(50, 64).index_put_((rows,), values, accumulate=True)[:, :4]",
        "atomic-reduction",
        "torch.use_deterministic_algorithms(True)",
    ),
}


def plain_results(*commands):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    return {subprocess.check_output([sys.executable, *command], env=variables) for command in commands}


def git_apply(patch):
    subprocess.run(["git", "apply", patch], check=True)


@pytest.mark.parametrize("kind", KINDS)
def test_the_patch_makes_plain_runs_agree(kind):
    program, before, batch, cause, added = KINDS[kind]
    source = program.format(textwrap.dedent(before), batch)
    path = script(source)
    run_check = check_unprotected if program is WITH_TORCH else check
    report = run_check("--patch", "fix.diff", path)[1]
    assert (verdicts(report), report["check"]["notes"]) == ([(cause, "proven")], [])
    assert path.read_text() == source
    tried = [experiment["what"] for experiment in report["check"]["experiments"]]
    assert any(what.startswith("run the patched source") for what in tried) == (cause == "hash-order")
    assert report["check"]["patch"]["diff"] == Path("fix.diff").read_text()
    git_apply("fix.diff")
    assert added in path.read_text().splitlines()
    assert len(plain_results([path], [path])) == 1


def test_an_extra_draw_is_set_apart():
    probe = "def probe():\n    return torch.rand(1)\nif 'log' in sys.argv:\n    probe()  # for the log"
    path = script(WITH_TORCH.format(f"import sys\n{SEEDED}{probe}", "torch.randn(4)"))
    report = check_unprotected("--patch", "fix.diff", "--against", f"{sys.executable} train.py log", path)[1]
    assert verdicts(report) == [("rng", "proven")]
    git_apply("fix.diff")
    assert "    with torch.random.fork_rng():\n        probe()  # for the log\n" in path.read_text()
    assert len(plain_results([path], [path, "log"])) == 1


def test_a_module_and_a_script_are_patched_together_and_the_reports_show_it():
    script("import numpy as np\nrng = np.random.default_rng()  # <b>&\n", "my code/noise.py")
    before = "import sys\nsys.path.insert(0, 'my code')\nfrom noise import rng"
    path = script(WITH_NUMPY.format(before, "[rng.random() if step else random.random()]"))
    done = run(
        "check", "--patch", "fix.diff", "--report", "r.html", "--report", "r.md", "--", sys.executable, "-m", "train"
    )
    assert done.stdout.splitlines()[-1] == "git apply fix.diff"
    for text in (done.stdout, Path("r.md").read_text()):
        assert "\n+rng = np.random.default_rng(0)  # <b>&\n" in text
    assert "+rng = np.random.default_rng(0)  # &lt;b&gt;&amp;" in Path("r.html").read_text()
    git_apply("fix.diff")
    assert len(plain_results([path], [path])) == 1


def test_where_no_edit_can_be_made_it_says_what_to_do_by_hand():
    path = script(WITH_NUMPY.format("make = np.random.default_rng\nrng = make()", "rng.random(4)"))
    details = check("--patch", "fix.diff", path)[1]["check"]
    assert (details["patch"], details["edits"]) == (None, ["Pass a fixed seed at train.py:10."])
    assert "Make the changes by hand" in details["notes"][0]
    assert not Path("fix.diff").exists()


def test_a_patch_never_takes_the_place_of_a_source_file():
    path = script("print(1)")
    assert (run("check", "--patch", path, path).returncode, path.read_text()) == (2, "print(1)")


def edited(source, *wanted):
    Path("a.py").write_bytes(source)
    sources = Sources()
    sources.learn(os.getcwd(), [("a.py", 1)])
    if sources.edited(wanted):
        Path("a.diff").write_bytes(sources.diff(wanted).contents)
        git_apply("a.diff")
    return Path("a.py").read_bytes()


@pytest.mark.quick
@pytest.mark.parametrize(
    "form",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("# top", "# coding: latin-1").encode("latin-1"),
        lambda text: text.replace("    ", "\t").rstrip().encode(),
    ],
)
def test_the_files_own_form_is_kept(form):
    before = "# top\nimport torch as th  # é\nif  True :\n    x = th.rand( 1 )\n    y = th.empty( 1 )\n"
    after = (
        "# top\nimport torch as th  # é\nth.manual_seed(0)\nif  True :\n"
        "    with th.random.fork_rng():\n        x = th.rand( 1 )\n    y = th.zeros( 1 )\n"
    )
    seed = edits.AddCode(("a.py", 4), "import torch\ntorch.manual_seed(0)")
    block = edits.Isolate(("a.py", 4), "import torch\ntorch.random.fork_rng()")
    assert edited(form(before), seed, block, edits.AllocateZeros(("a.py", 5))) == form(after)


def at(line):
    return "a.py", line


BENCHMARK_OFF = "import torch\ntorch.backends.cudnn.benchmark = False"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("edit", "before", "after"),
    [
        (edits.FixSeed(at(2)), "import torch\ntorch.seed()\n", "import torch\ntorch.manual_seed(0)\n"),
        (
            edits.FixSeed(at(2)),
            "import torch\nused = torch.seed()\n",
            "import torch\nused = torch.manual_seed(0).initial_seed()\n",
        ),
        (
            edits.AddCode(at(3), BENCHMARK_OFF, is_setting=True),
            "from torch.backends import cudnn\ncudnn.benchmark = True  # fast\ntrain()\n",
            "from torch.backends import cudnn\ncudnn.benchmark = False  # fast\ntrain()\n",
        ),
        (
            edits.AddCode(at(3), "import random\nrandom.seed(0)"),
            '"""Doc."""\nfrom numpy import random\ntrain()\n',
            '"""Doc."""\nfrom numpy import random\nimport random as random_module\nrandom_module.seed(0)\ntrain()\n',
        ),
        (
            edits.AddCode(at(4), 'import jax\njax.config.update("x64", False)', is_setting=True),
            "import jax\njax.config.update('x64', True)\njax.config.update('other', 1)\nsgd.update(a, b)\n",
            """import jax\njax.config.update("x64", False)\njax.config.update('other', 1)\nsgd.update(a, b)\n""",
        ),
        (edits.MoveSeed(at(3), (at(1),)), "model = make()\nseed = 1\nmanual_seed(seed)\n", None),
        (edits.MoveSeed(at(2), (at(1),)), "model = make()\nTrainer(model, seed=0).train()\n", None),
        (
            edits.FixSeed(at(2)),
            "def __getitem__(self, index):\n    return default_rng().random()\n",
            "def __getitem__(self, index):\n    return default_rng(index).random()\n",
        ),
        (
            edits.FixSeed(at(1)),
            "rng = default_rng(7) if fixed else default_rng()\n",
            "rng = default_rng(7) if fixed else default_rng(7)\n",
        ),
        (edits.PassArgument(at(1), "Parallel", "n_jobs", "1"), "rows = Parallel(n_jobs=1)(tasks)\n", None),
        (
            edits.PassArgument(at(2), "Compose", "seed", ""),
            "random.seed(5)\nt = A.Compose(\n    [flip],  # one\n    p=1,\n)\n",
            "random.seed(5)\nt = A.Compose(\n    [flip],  # one\n    p=1,\n    seed=5,\n)\n",
        ),
        (
            edits.PassArgument(at(1), "Parallel", "n_jobs", "1"),
            "rows = Parallel(n_jobs=8)(tasks)\n",
            "rows = Parallel(n_jobs=1)(tasks)\n",
        ),
        (
            edits.FixSeed(at(3)),
            "SEED = 3\ndef make(rows, seed=None):\n    return default_rng(seed)\nmake(a)\nmake(b, 9)\n",
            "SEED = 3\ndef make(rows, seed=None):\n    return default_rng(seed)\nmake(a, seed=SEED)\nmake(b, 9)\n",
        ),
        (
            edits.FixSeed(at(3)),
            "parser.add_argument('--seed', type=int)\nargs = parse()\nrng = default_rng(args.seed)\n",
            "parser.add_argument('--seed', type=int, default=0)\nargs = parse()\nrng = default_rng(args.seed)\n",
        ),
        (
            edits.AddCode(at(4), "import numpy.random\nnumpy.random.seed(0)", takes_own_seed=True),
            "import numpy as np\nargs = parse()\nmanual_seed(args.seed)\ntrain()\n",
            "import numpy as np\nargs = parse()\nmanual_seed(args.seed)\nnp.random.seed(args.seed)\ntrain()\n",
        ),
        (
            edits.CallEval(at(3)),
            "net = load()\nfor x in data:\n    print(net(x))\n",
            "net = load()\nnet.eval()\nfor x in data:\n    print(net(x))\n",
        ),
        (
            edits.SortListing(at(1)),
            "for root, folders, files in os.walk('.'):\n    use(files)\n",
            "for root, folders, files in os.walk('.'):\n    folders.sort()\n    files.sort()\n    use(files)\n",
        ),
        (
            edits.SortSet(at(2)),
            "labels = set(a) | set(b)\nids = {name: i for i, name in enumerate(labels)}\n",
            "labels = set(a) | set(b)\nids = {name: i for i, name in enumerate(sorted(labels))}\n",
        ),
    ],
)
def test_an_edit(edit, before, after):
    assert edited(before.encode(), edit).decode() == (after or before)
