"""`check --resume` lists all that a checkpoint lacks, and leaves no file."""

import sys
from pathlib import Path

import pytest
from check_support import check, verdicts
from support import capture, run, script

from bisect_repro.trace.notes import Snapshot
from bisect_repro.trace.reader import Reader

# With NumPy alone each run starts five times sooner.
TRAINER = """
import pickle, sys
import numpy as np
import bisect_repro

class Trainer:
    def __init__(self):
        self.weights, self.step, self.momentum, self.warmed_up, self.seen = np.ones(4), 0, np.zeros(4), 0, 0
        self.noise = np.random.default_rng(0)

    def train(self, run):
        run.parameters(self.weights)
        while self.step < 6:
            self.warmed_up += 1
            self.seen += 4  # which reaches no result
            self.momentum = 0.9 * self.momentum + self.noise.normal(size=4)
            self.weights = self.weights - self.warmed_up * self.momentum
            self.step += 1
            run.step(self.weights)
            if self.step == 3:
                with open("checkpoint.pkl", "wb") as file:
                    pickle.dump({name: vars(self)[name] for name in SAVED}, file)

with bisect_repro.capture() as run:
    trainer = Trainer()
    if "--resume" in sys.argv:
        with open("checkpoint.pkl", "rb") as file:
            vars(trainer).update(pickle.load(file))
    trainer.train(run)
"""
RESUME = f"{sys.executable} train.py --resume"


def saving(*names):
    return script(f"SAVED = {['weights', 'step', *names]}{TRAINER}")


def test_every_lost_piece_is_proven_and_no_other():
    status, report = check("--resume", RESUME, saving("momentum"))
    assert (status, verdicts(report)) == (1, [("config", "proven")] * 2)
    lost = {finding["summary"].rpartition(" ")[2] for finding in report["findings"]}
    assert lost == {"trainer.warmed_up", "trainer.noise"}
    assert not Path("checkpoint.pkl").exists()


def test_a_snapshot_keeps_no_secret_and_no_text():
    key = "sk-Zq81xLm0Pw7Rt3Vb9KdQ"
    secrets = f"trainer.password, trainer.owner, trainer.quota = 73914628, 'Alma Quist', {{'{key[:9]}' '{key[9:]}': 5}}"
    path = script(saving().read_text().replace("    trainer.train(run)", f"    {secrets}\n    trainer.train(run)"))
    capture("whole.h5", path)
    capture("resumed.h5", path, "--resume")
    with Reader("resumed.h5") as resumed:
        noted = str([(held.path, held.shown) for each in resumed.noted.of(Snapshot) for held in each.pieces])
    assert [text in noted for text in ("trainer.warmed_up", key, "73914628", "Alma")] == [True, False, False, False]


FITTED = """
import pickle, sys
import numpy as np
from sklearn.neighbors import KNeighborsRegressor

rows = np.random.default_rng(0).normal(size=(30, 2))
if "--resume" in sys.argv:
    with open("model.pkl", "rb") as file:
        model = pickle.load(file)
    model.n_neighbors, model.leaf_size = 5, 10
else:
    model = KNeighborsRegressor(3).fit(rows[:20], rows[:20, 0])
    with open("model.pkl", "wb") as file:
        pickle.dump(model, file)
print(model.predict(rows[20:]))
"""


def test_a_setting_that_a_loaded_estimator_lacks_is_proven():
    status, report = check("--resume", RESUME, script(FITTED))
    assert (status, verdicts(report)) == (1, [("config", "proven")])
    assert report["findings"][0]["summary"].endswith("model.n_neighbors")


def test_a_whole_checkpoint_passes():
    assert check("--resume", RESUME, saving("momentum", "warmed_up", "noise"))[0] == 0


def test_a_command_that_does_not_resume_is_no_pass():
    status, report = check("--resume", f"{sys.executable} train.py", saving())
    assert (status, "does not start from a checkpoint" in " ".join(report["check"]["notes"])) == (2, True)


@pytest.mark.parametrize("option", [["--against", "python train.py"], ["--max-steps", "3"]])
def test_options_that_do_not_go_with_it_are_refused(option):
    done = run("check", "--resume", RESUME, *option, saving())
    assert (done.returncode, "--resume runs both commands" in done.stderr) == (2, True)
