"""The changes that an experiment makes to a run from outside, with no edit to the script."""

import builtins
import io
import os
import sys
import time
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from bisect_repro.adapters.registry import ADAPTERS, adapter_module
from bisect_repro.plan import Plan, Snippet
from bisect_repro.startup.session import Session
from bisect_repro.trace.events import Stack

if TYPE_CHECKING:
    from bisect_repro.recording.recorder import Recorder


def before_recording(plan: Plan, session: Session) -> None:
    session.generators.pinned_lines = dict.fromkeys(plan.seed_at, 0)
    if plan.zero_at:
        for framework in ADAPTERS:
            session.imports.when_imported(framework, partial(_zero_fresh_memory, framework, plan, session))
    if plan.note_files_since is not None:
        LeftoverFiles(plan.note_files_since, session).install()


def after_recording_began(plan: Plan, session: Session) -> None:
    for snippet in plan.snippets:
        session.imports.when_imported(snippet.module, partial(_run, snippet, session))
    if plan.save_op:
        for framework in ADAPTERS:
            session.imports.when_imported(framework, partial(_save_op, plan, session))


def _zero_fresh_memory(framework: str, plan: Plan, session: Session, _: ModuleType) -> None:
    if find_spec(f"bisect_repro.adapters.{ADAPTERS[framework]}.fresh_memory"):  # few hand out unfilled memory
        adapter_module(framework, "fresh_memory").zero_at(set(plan.zero_at), session.stacks)


def _save_op(plan: Plan, session: Session, _: ModuleType) -> None:
    from bisect_repro.recording.context import SavesOps

    if plan.save_op and session.adapters and isinstance(session.adapters[-1], SavesOps):
        session.adapters[-1].save_op(plan.save_op)


def _run(snippet: Snippet, session: Session, _: ModuleType) -> None:
    run = partial(exec, compile(snippet.code, "<remedy>", "exec"), {})
    run()
    if snippet.repeat:
        session.recorder.training.on_begin.append(run)
        session.recorder.steps.on_begin.append(run)


class LeftoverFiles:
    """Notes each file that this run reads and an earlier run wrote."""

    def __init__(self, since: float, session: Session) -> None:
        self._since, self._started = since, time.time()
        self._session = session
        self._open = builtins.open
        self._seen: set[str] = set()
        self._notes: list[tuple[str, Stack]] = []

    def install(self) -> None:
        builtins.open = io.open = self
        self._session.on_recorder.append(
            lambda recorder: recorder.commits.before.insert(0, partial(self._write, recorder))
        )

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opened = self._open(file, mode, *args, **kwargs)
        if "r" in mode and isinstance(file, str | os.PathLike):
            self._note(os.fsdecode(file), opened)
        return opened

    def _note(self, path: str, opened: Any) -> None:
        if path in self._seen or path.endswith((".py", ".pyc")) or path.startswith(("/proc/", "/sys/", "/dev/")):
            return
        if self._since <= os.fstat(opened.fileno()).st_mtime < self._started:
            self._seen.add(path)
            stack = self._session.stacks.at(sys._getframe()).frames
            if stack:
                self._notes.append((path, stack))

    def _write(self, recorder: "Recorder") -> None:
        while self._notes:
            path, stack = self._notes.pop(0)
            recorder.note("leftover file", {"path": path, "stack": stack})
            recorder.lines_to_follow.append(stack[0])
