"""The changes that an experiment makes to a run from outside, with no edit to the script."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from bisect_repro.adapters.registry import ADAPTERS, adapter_module
from bisect_repro.plan import VIEW_VARIABLE, Plan, Snippet, StatePins
from bisect_repro.recording.chance.extremes import Extremes
from bisect_repro.startup.session import Session

if TYPE_CHECKING:
    from bisect_repro.startup.recording import Recording


class _TopOfTheScript:
    """The moment at which pasted code would run. A worker that is only sent functions never gets there."""

    def __init__(self) -> None:
        self._has_come = False

    def then(self, session: Session, action: Callable[[], None]) -> None:
        def watch(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "exec" and not self._has_come and _is_a_script(session, arguments[0]):
                self._has_come = True
                action()

        if self._has_come:  # in the parent of this forked child
            action()
        else:
            sys.addaudithook(watch)


def _is_a_script(session: Session, code: object) -> bool:
    """The standard library runs generated code from strings, as `python -c` does."""
    file = code.co_filename if isinstance(code, CodeType) else "<unknown>"
    if os.path.basename(file) in ("sitecustomize.py", "usercustomize.py"):
        return False
    return session.stacks.is_own(file) and (not file.startswith("<") or sys.argv[0] in ("-c", "-", ""))


_top_of_the_script = _TopOfTheScript()


def for_the_process(plan: Plan, session: Session, spool: Path) -> None:
    if store := os.environ.get(VIEW_VARIABLE):
        from bisect_repro.startup.protecting import help_the_keeper

        help_the_keeper(store, session.imports)
    if plan.steady_clock:
        from bisect_repro.startup.steady_clock import SteadyClock

        SteadyClock(plan.steady_clock, session.stacks).install(session.imports)
    if plan.steady_names:
        session.imports.when_imported("tempfile", _hold_names)
    if plan.pinned_results:
        from bisect_repro.startup.pinned_results import PinnedResults

        PinnedResults(Path(plan.pinned_results)).install()
    if plan.edited:
        from bisect_repro.startup.edited_sources import EditedSources

        EditedSources(dict(plan.edited), spool).install(session.imports)


def _hold_names(tempfile: ModuleType) -> None:
    """It goes on to the next name if one is taken."""
    vars(tempfile).update(_Random=partial(sys.modules["random"].Random, 0), _name_sequence=None)


def before_recording(plan: Plan, session: Session) -> None:
    session.generators.pinned_lines = dict.fromkeys(plan.seed_at, 0)
    if plan.low_at or plan.high_at:
        session.generators.extremes = Extremes(session.stacks, plan.low_at, plan.high_at)
    if plan.state_pins:
        session.on_recording.append(partial(_pin_state, plan.state_pins))
    if plan.undone_calls:
        session.on_recording.append(partial(_undo_calls, plan))
    if plan.zero_at:
        for framework in ADAPTERS:
            session.imports.when_imported(framework, partial(_zero_fresh_memory, framework, plan, session))


def _pin_state(pins: StatePins, recording: "Recording") -> None:
    from bisect_repro.startup.pinned_state import PinnedState

    if not recording.is_of_a_thread:
        PinnedState(pins, recording).install()


def _undo_calls(plan: Plan, recording: "Recording") -> None:
    from bisect_repro.startup.undone_calls import UndoneCalls

    UndoneCalls(plan.undone_calls, recording.context.attributes)


def after_recording_began(plan: Plan, session: Session) -> None:
    if plan.snippets:
        _top_of_the_script.then(session, partial(_paste, plan, session))
    if plan.save_op or plan.grafts or plan.most_bits:
        for framework in ADAPTERS:
            session.imports.when_imported(framework, partial(_instruct_adapter, plan, session))


def _paste(plan: Plan, session: Session) -> None:
    for snippet in plan.snippets:
        session.imports.when_imported(snippet.module, partial(_run, snippet, session))


def _zero_fresh_memory(framework: str, plan: Plan, session: Session, _: ModuleType) -> None:
    if find_spec(f"bisect_repro.adapters.{ADAPTERS[framework]}.fresh_memory"):  # few hand out unfilled memory
        adapter_module(framework, "fresh_memory").zero_at(set(plan.zero_at), session.stacks)


def _instruct_adapter(plan: Plan, session: Session, _: ModuleType) -> None:
    """The last adapter is that of the framework which has just been imported."""
    from bisect_repro.recording.context import SavesOps, TestsRounding

    adapter = next(reversed(session.first.adapters), None)
    if plan.save_op and isinstance(adapter, SavesOps):
        adapter.save_op(plan.save_op)
    if plan.grafts and isinstance(adapter, TestsRounding):
        adapter.take_grafts(Path(plan.grafts))
    if plan.most_bits and isinstance(adapter, TestsRounding):
        adapter.coarsen(plan.most_bits)


def _run(snippet: Snippet, session: Session, _: ModuleType) -> None:
    run = partial(exec, compile(snippet.code, "<remedy>", "exec"), {})
    run()
    if not snippet.repeat:
        return

    def run_at_each_step(recording: "Recording") -> None:
        recording.recorder.training.on_begin.append(run)
        recording.recorder.steps.on_begin.append(run)

    run_at_each_step(session.first)
    session.on_recording.append(run_at_each_step)
