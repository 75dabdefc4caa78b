"""What counts as a result, what is only a log, and what leaves a verdict incomplete."""

import copy
import gc
import pickle
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas
import pytest
import torch
from safetensors.torch import save_file
from sklearn.ensemble import RandomForestClassifier
from support import batch, fit, mlp, sources
from torch import nn

import bisect_repro
from bisect_repro.recording.hooking.finalizers import add_finalizer
from bisect_repro.recording.hooking.patches import Patches

pytestmark = pytest.mark.quick

LEVELS = ["ops", "layers", "steps"]
every_level = pytest.mark.parametrize("level", LEVELS)


def reasons(report):
    assert (report.verdict, report.exit_code) == ("incomplete", 2), str(report)
    return [entry["reason"] for entry in report.to_dict()["missing"]]


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, *args).result()


def with_average(decay):
    average = []

    def update_average(step, model):
        if not average:
            average.append(copy.deepcopy(model))
        for own, weight in zip(average[0].parameters(), model.parameters(), strict=True):
            own.data.mul_(decay).add_(weight.data, alpha=1 - decay)  # averaged

    fit(before=update_average)


class TestWorkOnWeights:
    def test_an_average_is_traced_to_its_line(self, contrast):
        finding = contrast(lambda faulty: with_average(0.8 if faulty else 0.9)).findings[0]
        assert (finding.op, finding.step) == ("aten.mul_", 0)
        assert "# averaged" in sources(finding)

    def test_an_average_of_one_number_is_no_log(self, contrast):
        def train(faulty):
            weight, average = torch.ones((), requires_grad=True), torch.zeros(())
            optimizer = torch.optim.SGD([weight], lr=0.1)
            for _ in range(3):
                weight.square().backward()
                optimizer.step()
                average = torch.lerp(average, weight.detach(), 0.2 if faulty else 0.1)

        assert contrast(train).findings[0].op == "aten.lerp"

    @every_level
    def test_pruning_in_one_run_only(self, contrast, level):
        def train(faulty):
            model = fit()
            if faulty:
                model[0].weight.data[:4] = 0  # pruned

        report = contrast(train, level=level)
        assert (report.verdict, report.findings[0].step) == ("diverged", 4)
        assert level != "ops" or "# pruned" in sources(report.findings[0])

    @every_level
    def test_the_size_of_a_late_change_is_measured(self, record, level):
        def train(factor):
            model = fit()
            model[0].weight.data.mul_(factor)

        usual, rounded, other = (record(train, factor, level=level) for factor in (1, 1 + 1e-6, 1.25))
        assert bisect_repro.compare(usual, rounded).verdict == "diverged"
        assert bisect_repro.compare(usual, rounded, tolerant=True).verdict == "equivalent"
        report = bisect_repro.compare(usual, other, tolerant=True)
        assert report.findings[0].difference["relative_error"] == pytest.approx(0.2, rel=1e-3)

    @pytest.mark.parametrize("level", LEVELS[1:])
    def test_loose_tensors_count_when_they_are_read_out(self, contrast, level):
        def train(faulty):
            (fit()[0].weight.detach() * (1 + faulty)).numpy()

        assert contrast(train, level=level).verdict == "diverged"

    def test_a_difference_that_cannot_be_measured_is_not_within_tolerance(self, contrast):
        report = contrast(lambda faulty: fit()[0].weight.detach() * (1 + faulty), compare={"tolerant": True})
        assert reasons(report) == ["size"]

    @every_level
    def test_a_copy_that_only_one_run_has(self, contrast, level):
        report = contrast(lambda faulty: with_average(0.9) if faulty else fit(), level=level)
        assert reasons(report) == ["one run"]
        assert str(report).startswith("No difference so far, but one run has a result that the other lacks")

    @every_level
    def test_initial_draws_that_are_overwritten_or_dropped_do_not_count(self, contrast, level):
        weights = fit().state_dict()

        def build():
            torch.seed()
            mlp()
            model = mlp()
            model.load_state_dict(weights)
            torch.manual_seed(0)
            return model

        assert contrast(lambda _: fit(build=build), level=level).verdict == "equivalent"


class TestLogs:
    def test_times_that_mix_with_the_loss(self, contrast):
        def train(faulty):
            totals, history = torch.zeros(2), []

            def log(step, model):
                size = model[0].weight.detach().norm()
                totals.add_(torch.stack([size, size / time.perf_counter()]))
                history.extend([size * time.perf_counter()] * 4)

            fit(before=log)
            torch.stack(history).mean().item()

        assert contrast(train).verdict == "equivalent"

    def test_a_time_that_is_written_into_weights_counts(self, contrast):
        def train(_):
            weight = fit()[0].weight.detach()
            weight * (weight.norm() / time.perf_counter())

        assert contrast(train).verdict == "diverged"

    @every_level
    def test_validating_a_copy_more_often(self, contrast, level):
        def train(faulty):
            def validate(step, model):
                if faulty or step == 3:
                    copy.deepcopy(model).eval()(batch(9)[0])

            fit(before=validate)

        assert contrast(train, level=level).verdict == "equivalent"


def pickled(values):
    with open("values.pickle", "wb") as file:
        pickle.dump({"values": values.numpy()}, file)


SAVERS = {
    "torch": lambda values: torch.save({"nested": [values]}, "values.pt"),
    "safetensors": lambda values: save_file({"values": values}, "values.safetensors"),
    "numpy": lambda values: np.save("values.npy", values.numpy()),
    "savez": lambda values: np.savez_compressed("values.npz", values.numpy()),
    "savetxt": lambda values: np.savetxt("values.txt", values.numpy()),
    "pickle": pickled,
    "data frame": lambda values: pandas.DataFrame({"values": values.numpy()}).to_pickle("values.pickle"),
    "in a thread": lambda values: in_thread(torch.save, values, "values.pt"),
}


def saving(steps, name="last.pt"):
    def save(step, model):
        if step in steps:
            torch.save(model.state_dict(), name)

    fit(8, before=save)


class TestSaves:
    @pytest.mark.parametrize("saver", SAVERS)
    def test_whatever_is_saved_counts(self, record, saver):
        def train(scale):
            fit()
            SAVERS[saver](torch.arange(100.0) * scale)

        first, again, other = (record(train, scale, level="steps") for scale in (1, 1, 2))
        assert bisect_repro.compare(first, again).verdict == "identical"
        assert bisect_repro.compare(first, other).findings[0].difference["relative_error"] == pytest.approx(0.5)

    def test_a_saved_tensor_is_traced_to_its_line(self, contrast):
        def train(faulty):
            fit()
            table = torch.arange(100.0) * (1 + faulty)  # made here
            torch.save(table, "table.pt")

        assert "# made here" in sources(contrast(train).findings[0])

    def test_a_saver_taken_by_name_in_one_capture_serves_the_next(self, contrast):
        taken = []

        def train(faulty):
            taken.append(torch.save)
            fit()
            taken[0](torch.arange(100.0) * (1 + faulty), "table.pt")

        assert contrast(train, level="steps").verdict == "diverged"

    def test_results_recorded_by_hand_are_joined_by_what_is_saved(self):
        for name, scale in (("a.h5", 1), ("b.h5", 2)):
            with bisect_repro.capture(name) as run:
                run.step({"weights": np.ones(20)})
                np.save("weights.npy", np.ones(20) * scale)
        assert bisect_repro.compare("a.h5", "b.h5").verdict == "diverged"

    def test_names_times_and_unused_generators_are_no_results(self, contrast):
        def train(faulty):
            extras = {"name": f"run {faulty}", "time": torch.tensor(time.time_ns()), "seconds": time.perf_counter()}
            extras["elapsed"] = torch.tensor(time.perf_counter())
            extras["numpy"] = np.random.MT19937(int(faulty)).state
            torch.save({"model": fit().state_dict(), **extras}, f"run{faulty}.pt")

        assert contrast(train, level="layers").exit_code == 0

    @every_level
    @pytest.mark.parametrize("other_steps", [(), (3, 6), range(8)])
    def test_saving_more_often_is_harmless(self, record, level, other_steps):
        paths = [record(saving, steps, level=level) for steps in ((1, 3, 5, 7), other_steps)]
        assert bisect_repro.compare(*paths).verdict == "equivalent"

    @every_level
    def test_another_best_checkpoint_is_no_agreement(self, record, level):
        paths = [record(saving, steps, "best.pt", level=level) for steps in ((1, 2), (1, 2, 5))]
        report = bisect_repro.compare(*paths)
        assert reasons(report) == ["save"]
        assert "step 2 in run A and 5 in run B" in report.to_dict()["missing"][0]["text"]

    def test_a_best_checkpoint_that_one_run_never_improves_on_is_no_agreement(self, record):
        paths = [record(saving, steps, "best.pt") for steps in ((2, 4, 6), (2,))]
        assert reasons(bisect_repro.compare(*paths)) == ["save"]

    def test_a_second_stage_model_that_is_saved(self, record):
        def train(first_label):
            features = fit()(batch(0)[0]).detach().numpy()
            forest = RandomForestClassifier(3, random_state=0).fit(features, batch(0)[1].numpy())
            forest.classes_ += first_label  # after the fit, so that only the save shows it
            joblib.dump(forest, "forest.joblib")

        first, again, other = (record(train, label) for label in (0, 0, 1))
        assert bisect_repro.compare(first, again).exit_code == 0
        assert "The saved tensor classes_ differs" in str(bisect_repro.compare(first, other))

    @pytest.mark.parametrize(("shift", "exit_code"), [(0, 0), (1, 1)])
    def test_files_that_are_saved_in_another_order(self, record, shift, exit_code):
        def train(order, shift=0):
            weight = fit()[0].weight.detach().numpy()
            for row in order:
                np.save(f"row{row}.npy", weight[(row + shift) % 3])

        report = bisect_repro.compare(record(train, [0, 1, 2]), record(train, [2, 0, 1], shift))
        assert (report.exit_code, "in a result" in str(report)) == (exit_code, bool(exit_code))


def test_reading_the_gradients_in_another_order_is_harmless(contrast):
    def train(backwards):
        def log(step, model):
            for parameter in list(model.parameters())[:: -1 if backwards else 1] if step else ():
                parameter.grad.norm().item()

        fit(before=log)

    assert contrast(train).verdict == "equivalent"


class TestWhatWasNotObserved:
    def test_a_thread_that_prepares_data_is_harmless(self, contrast):
        def train(_):
            in_thread(lambda: nn.Flatten()(batch(0)[0]).mean().item())
            fit()

        assert contrast(train).verdict == "identical"

    def test_the_last_weights_vouch_for_the_steps_after_a_window(self, record):
        def train(late_factor):
            fit(6, prepare=lambda step, inputs: inputs * (late_factor if step == 4 else 1))

        first, again, other = (record(train, factor, steps="0:2") for factor in (1, 1, 2))
        assert bisect_repro.compare(first, again).verdict == "identical"
        report = bisect_repro.compare(first, other)
        assert report.verdict == "diverged"
        assert "--steps" in " ".join(report.findings[0].fix)

    def test_a_window_with_no_last_weights(self):
        for name in ("a.h5", "b.h5"):
            with bisect_repro.capture(name, steps="0:2") as run:
                for step in range(4):
                    run.step({"weights": np.full(3, step)})
        assert reasons(bisect_repro.compare("a.h5", "b.h5")) == ["steps"]

    def test_a_model_with_a_finalizer_of_its_own(self, contrast):
        class Tidy(nn.Linear):
            def __del__(self):
                pass

        assert reasons(contrast(lambda _: fit(build=lambda: Tidy(8, 2)))) == ["freed"]


class TestTheScriptIsLeftAlone:
    @every_level
    def test_a_model_and_its_weights_are_freed_at_once(self, level):
        with bisect_repro.capture("a.h5", level=level):
            model = fit()
            references = [
                weakref.ref(model),
                weakref.ref(model[0].weight),
                weakref.ref(model[0].weight.untyped_storage()),
            ]
            gc.disable()
            try:
                del model
                assert [reference() for reference in references] == [None] * 3
            finally:
                gc.enable()
        assert not hasattr(nn.Module, "__del__")

    def test_when_the_collector_frees_a_model_makes_no_difference(self, contrast):
        def train(collects):
            first = fit()
            first.cycle = [first]
            shared = first[0]
            del first
            if collects:
                gc.collect()
            fit(build=lambda: nn.Sequential(shared, nn.Linear(16, 2)))

        gc.disable()
        try:
            assert contrast(train).exit_code == 0
        finally:
            gc.enable()

    def test_ctrl_c_during_a_last_look_reaches_the_script(self):
        class Model:
            pass

        def interrupted(_):
            raise KeyboardInterrupt

        add_finalizer(Patches(), Model, [interrupted])
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
        try:
            with pytest.raises(KeyboardInterrupt):
                Model()
                time.sleep(0)
        finally:
            signal.signal(signal.SIGINT, handler)
