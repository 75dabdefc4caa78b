"""Whenever plain runs end with other results, the verdict is no agreement. With no change, it is one."""

import os
import subprocess
import sys

import pytest
from planted_results import try_program
from support import ROOT

SEEDS = {"pytorch": 30, "jax": 9, "tensorflow": 6, "keras": 3}


@pytest.mark.parametrize(
    ("framework", "seed"), [(name, seed) for name, count in SEEDS.items() for seed in range(count)]
)
def test_a_generated_program(framework, seed):
    assert try_program(framework, seed) in ("diverged", "incomplete", "altered no result")


def test_an_average_that_a_tf_function_last_updates_in_one_run_only():
    assert try_program("tensorflow", 50) == "diverged"


@pytest.mark.parametrize("back_end", ["jax", "torch"])
def test_keras_on_another_back_end(back_end):
    command = [sys.executable, ROOT / "tests" / "planted_results.py", "3", "keras"]
    done = subprocess.run(command, env=os.environ | {"KERAS_BACKEND": back_end}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "'diverged': " in done.stdout
