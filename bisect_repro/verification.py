"""`bisect_repro.verify`: holds a block of code to a stored baseline."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from bisect_repro.baselines.verifier import CAPTURE_NAME, Choices, Verifier
from bisect_repro.comparison.tolerance import Tolerance, chosen_tolerance
from bisect_repro.errors import RunError
from bisect_repro.options import parse_steps
from bisect_repro.outputs import say
from bisect_repro.startup.library import Run
from bisect_repro.trace.events import Kind
from bisect_repro.trace.reader import Reader


def verify(
    baseline: str | os.PathLike[str],
    *,
    update: bool = False,
    tolerant: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    level: str | None = None,
    steps: str | int | range | None = None,
    inside: bool | None = None,
) -> contextlib.AbstractContextManager[Run]:
    """Record a `with` block, and raise AssertionError with the report unless it agrees with a baseline.

    Args:
        baseline: The stored run, a small file to keep in version control.
        update: Write this run as the baseline, and compare nothing.
        tolerant, rtol, atol: As for `compare`.
        level, steps, inside: As for `capture`. By default, as the baseline was recorded.
    """
    choices = Choices(level, None if steps is None else parse_steps(steps), inside)
    tolerance = chosen_tolerance(tolerant, rtol, atol)
    return verifying(Path(baseline), Path.cwd(), choices, tolerance, say if update else None, "pass update=True")


@contextlib.contextmanager
def verifying(
    baseline: Path,
    root: Path,
    choices: Choices,
    tolerance: Tolerance | None,
    on_update: Callable[[str], None] | None,
    how_to_update: str,
) -> Iterator[Run]:
    """Record a block and compare it with the baseline, naming the block's files from `root`.

    With `on_update`, write the baseline instead, and call it with a sentence that says what was written.
    """
    __tracebackhide__ = True
    # The block may change the working folder.
    verifier = Verifier(baseline.absolute(), choices, update=on_update is not None, how_to_update=how_to_update)
    with tempfile.TemporaryDirectory(prefix="bisect-repro-") as folder:
        capture = Path(folder, CAPTURE_NAME)
        with Run(capture, verifier.options, joins=False) as run:
            yield run
        _check_has_work(run)
        if on_update:
            on_update(verifier.update(capture, root))
            return
        report = verifier.compare(capture, root, tolerance)
    if report.exit_code:
        raise AssertionError(f"\n{report}\nIf this change is intended, {how_to_update}.")


def _check_has_work(run: Run) -> None:
    """Refuse a block that only seeds or draws, which would agree with any later block that does nothing either."""
    assert run.path is not None
    with Reader(run.path) as recorded:
        has_work = recorded.count and not recorded.sites_of(Kind.SEED, Kind.DRAW).all()
        if has_work or recorded.noted.other_processes:
            return
    raise RunError(
        "The block ran no op or model of PyTorch, JAX, TensorFlow or scikit-learn, so there is nothing to verify. "
        "For other arrays, write `with ... as run:` and call run.record(name, array)."
    )
