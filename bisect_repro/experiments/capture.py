"""One recorded run of a command. It starts before NumPy and HDF5 are loaded, which takes a third of a second."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from bisect_repro.experiments.streams import following_streams
from bisect_repro.launch import earlier
from bisect_repro.launch.ended import Captured, Ended
from bisect_repro.launch.revision import describe_revision
from bisect_repro.launch.spool import Spool
from bisect_repro.outputs import say
from bisect_repro.plan import Plan


def capture_command(plan: Plan, run: Callable[[Mapping[str, str]], Ended]) -> Captured:
    """Capture a command. `run` starts it with the given environment, and waits for its end."""
    with Spool(replace(plan, revision=describe_revision())) as spool:
        replaced = earlier.set_aside(Path(plan.output)) if plan.replace else []
        try:
            with following_streams(spool, plan, meanwhile=partial(import_module, "bisect_repro.experiments.finishing")):
                ended = run(spool.environment())
            from bisect_repro.experiments.finishing import finish

            captured = finish(spool, plan, ended)
            if captured.files:
                earlier.discard(replaced)
            return captured
        finally:
            _say_what_was_kept(replaced)


def _say_what_was_kept(replaced: Sequence[Path]) -> None:
    kept = [file.name for file in replaced if file.exists()]
    if kept:
        say(f"this run made no capture to replace the earlier one, which is now {', '.join(kept)}.")
