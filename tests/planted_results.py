"""Checks that runs agree only if their results do, on generated programs.

    python tests/planted_results.py COUNT [pytorch|jax|tensorflow|keras ...]

Each program is recorded twice as it is, and once with a change planted at a random place. Plain runs say whether the
change alters a result. Set KERAS_BACKEND to try Keras on another back end.
"""

import contextlib
import importlib
import random
import sys
import tempfile
from collections import Counter

from generated.choices import Choices

import bisect_repro

FRAMEWORKS = ("pytorch", "jax", "tensorflow", "keras")
LEVELS = ("ops", "layers", "steps")


def plain_results(module, choices):
    results = []
    module.program(choices, lambda tensors: results.extend(map(module.as_bytes, tensors)))
    return results


def recorded(module, choices, level, path):
    with bisect_repro.capture(path, level=level, force=True):
        module.program(choices, lambda tensors: None)
    return path


def try_program(framework, seed):
    """Returns what became of the planted change, and raises AssertionError on a false verdict."""
    module, level = importlib.import_module(f"generated.in_{framework}"), LEVELS[seed % len(LEVELS)]
    usual = Choices(seed)
    results = plain_results(module, usual)
    place = random.Random(f"place {seed}").choice(usual.places)
    alters_results = plain_results(module, Choices(seed, place)) != results
    described = f"{framework} program {seed} at the {level} level, with {usual.picked}"

    first = recorded(module, Choices(seed), level, "first.h5")
    again = bisect_repro.compare(first, recorded(module, Choices(seed), level, "again.h5"))
    assert again.exit_code == 0, f"{described} differs from itself:\n{again}"

    changed = bisect_repro.compare(first, recorded(module, Choices(seed, place), level, "changed.h5"))
    if not alters_results:
        return "altered no result"
    assert changed.exit_code != 0, f"{described} agrees, though {place!r} alters its results:\n{changed}"
    return str(changed.verdict)


def main(count, frameworks):
    failed = False
    for framework in frameworks:
        outcomes = Counter()
        for seed in range(count):
            try:
                outcomes[try_program(framework, seed)] += 1
            except AssertionError as error:
                print(error)
                outcomes["FALSE"] += 1
                failed = True
        print(framework, dict(outcomes), flush=True)
    return failed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        sys.exit(main(int(sys.argv[1]), sys.argv[2:] or FRAMEWORKS))
