"""scikit-learn, XGBoost and LightGBM.

The adapter acts otherwise beside another framework, and the tests' own process has imported PyTorch. So most runs are
made by one program, tests/programs/estimators.py, whose scenarios the tables here name.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from support import ROOT, capture, evidence, fit, only_finding, run, script, sources

import bisect_repro
from bisect_repro.trace.reader import Reader

pytestmark = pytest.mark.xdist_group("sklearn")

# For each scenario: the cause, and words that the finding must have.
CAUSES = {
    "unseeded_forest": ("rng", "RandomForestClassifier has no random_state"),
    "unseeded_boosting": ("rng", "GradientBoostingClassifier has no random_state"),
    "unseeded_folds": ("rng", "KFold has no random_state"),
    "unseeded_folds_in_threads": ("rng", "ShuffleSplit has no random_state"),
    "unseeded_data": ("rng", "make_classification has no random_state"),
    "unseeded_search": ("rng", "RandomizedSearchCV has no random_state"),
    "unseeded_in_workers": ("rng", "A global seed does not help there"),
    "unseeded_in_a_thread": ("rng", "RandomForestClassifier has no random_state"),
    "other_seed": ("rng", "train_test_split has another random_state"),
    "lightgbm_seed": ("rng", "LGBMClassifier has another random_state"),
    "extra_draw": ("rng", "an extra draw in run B"),
    "own_generator": ("rng", "a private NumPy generator was given no seed"),
    "draw_in_a_function": ("rng", "NumPy's global generator was not seeded"),
    "other_parameter": ("config", "C of SVC is 1.0 in run A and 2.0 in run B"),
    "other_parameter_in_workers": ("config", "alpha of Ridge is 1.0 in run A and 2.0 in run B"),
    "other_parameter_in_a_pool": ("config", "thread 3 of 4"),
    "other_parameter_beside_a_cache": ("config", "alpha of Ridge"),
    "integer_or_fraction": ("config", "is 1 in run A and 1.0 in run B"),
    "other_columns": ("config", "transformers of ColumnTransformer"),
    "extra_step": ("config", "steps of Pipeline"),
    "other_class": ("config", "GaussianNB in run A and DummyClassifier in run B"),
    "other_test_size": ("config", "test_size of train_test_split"),
    "xgboost_parameter": ("config", "max_depth of XGBClassifier"),
    "native_booster": ("config", "params of xgboost.train"),
    "changed_cell": ("data", "1 of 90 rows (4)"),
    "reordered_texts": ("data", "the same rows arrive in another order"),
    "changed_after_a_harmless_draw": ("data", "In the argument X"),
    "other_true_labels": ("data", "In the argument y_true"),
    "other_leaves": ("data", "In the argument X"),
    "native_prediction": ("data", "In the argument data"),
    "warm_start": ("state-reuse", "Only run B called SGDClassifier.partial_fit"),
    "scaler_fitted_again": ("state-reuse", "last written by StandardScaler.fit_transform"),
    "changed_before_use": ("state-reuse", "last written by unrecorded code before the call"),
    "loaded_models": ("state-reuse", "the fitted attribute coef_"),
    "clock_in_a_step": ("unexplained", "Clocked.fit_transform had identical inputs"),
    "changed_at_the_end": ("unexplained", "coef_ differs, and nothing recorded before it does"),
    "outside_the_window": ("unexplained", "a step that was not recorded"),
}
VERDICTS = {
    "equal_in_processes": "identical",
    "equal_in_threads": "identical",
    "equal_in_a_pool": "identical",
    "equal_with_a_global_seed": "identical",
    "equal_boosters": "identical",
    "only_a_decomposition": "identical",
    "extra_evaluation": "equivalent",
    "other_number_of_jobs": "equivalent",
}
MISSING = {"extra_model": "one run", "extra_model_that_is_freed": "one run", "only_preparation": "model"}
INTERNALS = (
    "bases",
    "conditional_methods",
    "tasks",
    "worker_count",
    "worker_module",
    "more_parameters",
    "bookkeeping",
    "compiled_trees",
    "compiled_boosters",
    "boosters_data",
    "a_script_sees_the_same",
)
ROWS = np.random.default_rng(0).normal(size=(24, 8))


def run_program(name, folder):
    command = [sys.executable, ROOT / "tests/programs" / name]
    environment = os.environ | {"BISECT_REPRO_DEBUG": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and "bisect-repro: " not in done.stderr, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def report_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("estimators")
    run_program("estimators.py", folder)
    return lambda name: bisect_repro.compare(folder / f"{name}.a.h5", folder / f"{name}.b.h5")


@pytest.fixture(scope="module")
def internals(tmp_path_factory):
    output = run_program("estimator_internals.py", tmp_path_factory.mktemp("internals"))
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("scenario", CAUSES)
def test_cause(report_of, scenario):
    cause, words = CAUSES[scenario]
    assert words in evidence(only_finding(report_of(scenario), cause))


@pytest.mark.parametrize("scenario", VERDICTS)
def test_runs_with_equal_results_agree(report_of, scenario):
    assert report_of(scenario).verdict == VERDICTS[scenario], str(report_of(scenario))


@pytest.mark.parametrize("scenario", MISSING)
def test_results_that_were_not_compared_do_not_agree(report_of, scenario):
    report = report_of(scenario)
    assert report.verdict == "incomplete", str(report)
    assert [each["reason"] for each in report.to_dict()["missing"]] == [MISSING[scenario]]


def test_a_finding_names_the_step_and_the_line_that_made_it(report_of):
    (finding,) = report_of("unseeded_forest").findings
    assert finding.module == "randomforestclassifier"
    assert "forest = RandomForestClassifier(3)" in sources(finding)


def test_another_number_of_blas_threads(report_of):
    report = report_of("blas_threads")
    if report.verdict == "identical":
        pytest.skip("this BLAS adds up alike with one thread and with two")
    assert "BLAS threads is 1 in run A and 2 in run B" in evidence(only_finding(report, "threads"))


@pytest.mark.parametrize("name", INTERNALS)
def test_private_api(internals, name):
    assert internals[name] == "ok", internals[name]


def test_check_proves_each_missing_random_state():
    script("""
        from sklearn.datasets import load_iris
        from sklearn.ensemble import RandomForestRegressor
        from sklearn.model_selection import train_test_split

        X, _, y, _ = train_test_split(*load_iris(return_X_y=True))
        RandomForestRegressor(3).fit(X, y)
    """)
    done = run("check", "--json", "--keep-writes", "--", "train.py")
    findings = json.loads(done.stdout)["findings"]
    assert [(each["summary"], each["confidence"]) for each in findings] == [
        ("train_test_split has no random_state", "proven"),
        ("RandomForestRegressor has no random_state", "proven"),
    ]


def test_workers_of_n_jobs_keep_their_bits_and_leave_no_captures(tmp_path):
    train = script("""
        import numpy as np
        from sklearn.base import BaseEstimator
        from sklearn.model_selection import cross_val_score

        class Mean(BaseEstimator):
            def fit(self, X, y):
                self.mean_ = y.mean()
                return self

            def predict(self, X):
                return np.full(len(X), self.mean_)

        rows = np.random.default_rng(0).normal(size=(40, 2))
        print(cross_val_score(Mean(), rows, rows[:, 0], scoring="r2", n_jobs=2).tobytes().hex())
    """)
    plain = subprocess.run([sys.executable, train], capture_output=True, text=True, check=True)
    assert capture("a.h5", train).stdout == plain.stdout
    assert [path.name for path in tmp_path.glob("*.h5")] == ["a.h5"]
    with Reader("a.h5") as reader:
        assert not reader.noted.missing_results


def test_a_script_without_scikit_learn_loads_none_of_it():
    train = script("""
        import sys, bisect_repro
        with bisect_repro.capture() as run:
            run.record("x", 1.0)
        print([name for name in sys.modules if "sklearn" in name or name == "scipy"])
    """)
    assert capture("a.h5", train).stdout == "[]\n"


def test_beside_pytorch_helpers_change_neither_steps_nor_verdict(record):
    def helpers(*_):
        train, _ = train_test_split(ROWS)
        StandardScaler().partial_fit(train)
        mean_squared_error(train, train**2)

    paths = [record(lambda: fit(before=helpers)) for _ in "ab"]
    with Reader(paths[0]) as reader:
        assert reader.last_step == 4
    assert bisect_repro.compare(*paths).verdict == "equivalent"


def test_beside_pytorch_partial_fit_counts_no_step(record):
    probe = SGDRegressor(random_state=0)
    with Reader(record(lambda: fit(before=lambda *_: probe.partial_fit(ROWS, ROWS[:, 0])))) as reader:
        assert reader.last_step == 4


def test_beside_pytorch_a_split_that_reaches_the_model_is_the_cause(contrast):
    def shuffle(step, inputs):
        return inputs.new_tensor(train_test_split(ROWS, test_size=0.5)[0])

    only_finding(contrast(lambda _: fit(prepare=shuffle)), "rng", step=0)


def test_beside_pytorch_an_estimator_is_a_result(contrast):
    def train(second):
        weights = fit()[0].weight.detach().numpy()
        Ridge(1 + second).fit(weights, weights[:, 0])

    assert "alpha of Ridge" in evidence(only_finding(contrast(train), "config"))


def test_an_idle_framework_hides_no_model(contrast):
    def change_after_the_fit(second):
        model = Ridge().fit(ROWS, ROWS[:, 0])
        model.coef_[0] += second
        kept.append(model)

    kept = []
    only_finding(contrast(change_after_the_fit), "unexplained")
    only_finding(contrast(lambda second: PCA(2 + second).fit(ROWS)), "config")
