"""Turns the lines that run into visits of statements.

Only the first visits of each statement are recorded. The rest are covered by the visit of the loop or the call around
them, and an experiment can ask for more in the steps and the functions that turn out to matter.
"""

import itertools
import linecache
import os
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from bisect_repro.options import Grain
from bisect_repro.plan import process_name
from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.recording.hooking.imports import file_of
from bisect_repro.recording.hooking.signals import pass_on_if_theirs
from bisect_repro.recording.objects.inert import is_a
from bisect_repro.recording.statements import outline
from bisect_repro.recording.statements.callees import Callees
from bisect_repro.recording.statements.outline import Outline, Written
from bisect_repro.recording.statements.tracing import tracer_for
from bisect_repro.recording.statements.values import PLAIN, Digester, is_code
from bisect_repro.recording.statements.variables import can_be_read, find, variables_of
from bisect_repro.source.syntax import parse
from bisect_repro.trace.statements import BRANCH, RESULT, WRITTEN, Batch, Statement, Value, Visit

_VISITS = 16  # of one statement, and calls of one function, at the coarsest grain
_WORK = 50_000  # parts of values, for all the visits of one statement
_MOST_FILES = 16  # that one visit writes
_BATCH = 2_000
_TICK_OF_FILES = 0.02  # seconds; their times come from a coarser clock


class Open(NamedTuple):
    """A visit that has begun."""

    statement: Written
    visit: Visit
    skips: int  # how many had been passed over by then
    others: int  # the processor time that other threads had taken by then


@dataclass(eq=False, slots=True)
class Activation:
    """One call of one of the user's functions."""

    number: int
    file: str
    by_line: Mapping[int, Written]
    outer: Visit | None
    call: str
    scale: int
    loops: list[tuple[Written, Open | None]] = field(default_factory=list)
    statement: Written | None = None  # the one that is running
    current: Open | None = None  # its visit, if that is recorded
    giving_back: Open | None = None  # a `return`, after which the end of a `with` or a `finally` has run
    passed_over: range = range(0)  # the lines of a loop that has had all its visits

    @property
    def innermost(self) -> Visit | None:
        opened = (self.current, *(each for _, each in reversed(self.loops)))
        return next((each.visit for each in opened if each), self.outer)


class Surroundings(NamedTuple):
    """What the recorder of statements needs from the session around it."""

    stacks: Stacks
    adapters: Callable[[], Sequence[Any]]
    generators: Any  # whose `paused` is on while a compiler works
    count_events: Callable[[], int]  # those that the first thread has recorded


class Visits:
    def __init__(self, spool: Path, grain: Grain, around: Surroundings) -> None:
        self._spool = spool
        self._grain = grain
        self._around = around
        self._stacks = around.stacks
        self._callees = Callees(around.stacks)
        self.tracer = tracer_for(self)
        self._started = time.time() - _TICK_OF_FILES
        self._files: dict[CodeType, str | None] = {}
        self._outlines: dict[str, Mapping[int, Written]] = {}
        self._file_digests: dict[str, int] = {}
        self._is_own = cache(self._stacks.is_own)
        self._is_users = cache(self._is_users_class)
        self._numbers = itertools.count()
        self._further_shares = 0
        self._is_on = False
        self._runs_a_script = False  # and is no worker, which is only sent functions
        self._begin(is_forked=False)

    def _begin(self, *, is_forked: bool) -> None:
        self._is_forked = is_forked
        self._activations: dict[FrameType, Activation] = {}
        self._calls: Counter[CodeType] = Counter()
        self._described: set[int] = set()
        self._statements: dict[int, Statement] = {}
        self._visits: list[Visit] = []
        self._written: dict[int, list[object]] = defaultdict(list)  # files, by the visit that is running
        self._skips = 0
        self._last_skips: dict[str, int] = {}  # by function

    def start(self) -> None:
        frames, frame = [], sys._getframe().f_back
        while frame:
            frames.append(frame)
            frame = frame.f_back
        self._is_on = True
        os.register_at_fork(after_in_child=partial(self._begin, is_forked=True))
        running = [frame for frame in reversed(frames) if self.wants(frame.f_code)]
        self._runs_a_script = bool(running)
        self.tracer.start(running)

    def stop(self) -> None:
        """The statements that are still running, as when an experiment ends the script, end here."""
        if not self._is_on:
            return
        self.tracer.stop()
        for frame in reversed(list(self._activations)):
            self.left(frame, None)
        self._is_on = False
        self._flush()

    def step_begins(self, number: int) -> None:
        """In a step that is asked for, go back into the loops that have had all their visits."""
        if number in self._grain.steps and self._is_on and not self._is_concurrent():
            self._further_shares += 1
            for activation in list(self._activations.values()):
                activation.passed_over = range(0)
            self.tracer.report_every_line_again()

    def _shares(self, scale: int) -> int:
        """Another thread gets no further ones, since it is at another visit in each run when a step begins."""
        return scale + self._further_shares if self._further_shares and not self._is_concurrent() else scale

    def writes(self, name: object, caller: FrameType, _: int) -> None:
        """A file that a statement opens for writing is one of its outputs, though it may never name it."""
        visit = self._visit_around(caller)
        if visit and is_a(name, (str, Path)):
            self._written[visit.number].append(name)

    def is_own(self, file: str) -> bool:
        """Whether code from this file may be the user's. A function that is sent to a worker may lose its file."""
        return self._is_own(file) or (file.startswith("<") and not file.startswith("<frozen"))

    def wants(self, code: CodeType) -> bool:
        """A comprehension or a lambda is part of its statement."""
        is_part = code.co_name.startswith("<") and code.co_name != "<module>"
        return not is_part and self.is_own(code.co_filename) and can_be_read(code)

    def entered(self, frame: FrameType) -> bool:
        try:
            return self._is_on and self._enter(frame)
        except Exception as error:  # statements only locate a difference, so the run goes on without this one
            pass_on_if_theirs(error)
            return False

    def _enter(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code not in self._files:
            self._files[code] = self._file_of(frame)
        file = self._files[code]
        if file is None:
            return False
        scale = self._grain.scale if code.co_name in self._grain.functions else 1
        if self._calls[code] >= _VISITS * self._shares(scale) or self._around.generators.paused:
            self._skip(code.co_name)
            return False
        self._calls[code] += 1
        self._runs_a_script |= code.co_name == "<module>"
        outer = self._visit_around(frame.f_back)
        call = "" if outer else self._name_of_call(frame)
        self._activations[frame] = Activation(next(self._numbers), file, self._outlines[file], outer, call, scale)
        return True

    def at_line(self, frame: FrameType, line: int) -> bool:
        activation = self._activations.get(frame)
        if activation is None:
            return True
        if line in activation.passed_over:
            return line == activation.passed_over.start  # a loop's head may begin another visit of the whole loop
        statement = activation.by_line.get(line)
        if statement is not None and statement is not activation.statement:
            self._quietly(self._go_to, frame, activation, statement)
        return True

    def left(self, frame: FrameType, result: Any) -> None:
        activation = self._activations.pop(frame, None)
        if activation is not None:
            self._quietly(self._leave, frame, activation, result)

    def _skip(self, function: str) -> None:
        self._skips += 1
        self._last_skips[function] = self._skips

    def _quietly(self, action: Callable[..., None], frame: FrameType, *arguments: Any) -> None:
        """Whatever a library does when it is asked for its state is none of the script's work."""
        try:
            with self._around.generators.pausing():
                action(variables_of(frame), *arguments)
        except Exception as error:
            pass_on_if_theirs(error)

    def _go_to(self, variables: Mapping[str, Any], activation: Activation, to: Written) -> None:
        if activation.current and activation.current.statement.gives_back:
            activation.giving_back = activation.current
        arm = activation.statement.arm_of(to) if activation.statement else 0
        self._end_statement(variables, activation, {BRANCH: arm})
        self._end_loops(variables, activation, but=to.loops)
        for loop in to.loops[len(activation.loops) :]:
            activation.loops.append((loop, self._open(variables, activation, loop)))
        activation.statement, activation.current = to, self._open(variables, activation, to)
        if to.is_head_of_loop and activation.current is None:
            activation.passed_over = to.loops[-1].lines

    def _leave(self, variables: Mapping[str, Any], activation: Activation, result: Any) -> None:
        earlier = activation.giving_back
        if earlier and not (activation.statement and activation.statement.gives_back):
            earlier.visit.outputs[RESULT] = self._digest(earlier.statement, result, result)
        self._end_statement(variables, activation, {BRANCH: 0, RESULT: result})
        self._end_loops(variables, activation, but=())
        if not activation.outer and self._is_concurrent():  # a worker is killed without warning
            self._flush()

    def _end_statement(self, variables: Mapping[str, Any], activation: Activation, ways_out: dict[str, Any]) -> None:
        opened, activation.current, activation.passed_over = activation.current, None, range(0)
        if opened:
            has = {BRANCH: bool(opened.statement.arms), RESULT: opened.statement.gives_back}
            self._close(variables, activation, opened, {name: ways_out[name] for name in ways_out if has[name]})

    def _end_loops(self, variables: Mapping[str, Any], activation: Activation, but: tuple[Written, ...]) -> None:
        while activation.loops and activation.loops[-1][0] not in but:
            if opened := activation.loops.pop()[1]:
                self._close(variables, activation, opened, {})

    def _open(self, variables: Mapping[str, Any], activation: Activation, statement: Written) -> Open | None:
        """None if the statement has had its share."""
        shares = self._shares(activation.scale)
        if statement.visits >= _VISITS * shares or statement.work >= _WORK * shares:
            self._skip(statement.function)
            return None
        statement.visits += 1
        parent, is_concurrent = activation.innermost, self._is_concurrent()
        visit = Visit(
            number=next(self._numbers),
            statement=statement.key,
            parent=parent.number if parent else None,
            activation=activation.number,
            call="" if parent else activation.call,
            is_concurrent=is_concurrent,
            inputs=self._what_it_reads(statement, variables),
            is_in_focus=shares > activation.scale,
            events_before=0 if is_concurrent else self._around.count_events(),
            began=time.monotonic_ns(),
        )
        return Open(statement, visit, self._skips, _time_of_other_threads())

    def _close(self, variables: Mapping[str, Any], activation: Activation, opened: Open, more: dict[str, Any]) -> None:
        statement, visit = opened.statement, opened.visit
        visit.ended = time.monotonic_ns()
        visit.others_time = _time_of_other_threads() - opened.others
        visit.passed_over = [name for name, skip in self._last_skips.copy().items() if skip > opened.skips]
        # A statement may change an object that it only mentions.
        read = self._what_it_reads(statement, variables)
        changed = {name: value for name, value in read.items() if _has_changed(visit.inputs.get(name), value)}
        visit.outputs = changed | self._values(statement, statement.stores, variables)
        visit.outputs |= {name: self._digest(statement, value, value) for name, value in more.items()}
        files = [self._digest(statement, file, file) for file in self._written.pop(visit.number, [])[:_MOST_FILES]]
        visit.outputs |= {f"{WRITTEN} {number}": file for number, file in enumerate(files) if file.is_a_file}
        if statement.key not in self._described:
            self._describe(variables, activation, statement)
        self._visits.append(visit)
        if len(self._visits) > _BATCH:
            self._flush()

    def _describe(self, variables: Mapping[str, Any], activation: Activation, statement: Written) -> None:
        place = self._stacks.frame(activation.file, statement.lines[0], statement.function)
        callees = tuple(self._callees.of(statement, variables, activation.by_line))
        self._statements[statement.key] = Statement(
            place,
            statement.lines[-1],
            is_loop=statement.is_loop,
            has_calls=bool(statement.calls),
            has_constants=statement.has_constants,
            names_chance=statement.names_chance,
            is_incidental=statement.is_incidental,
            callees=callees,
            file_digest=self._file_digests[activation.file],
        )
        self._described.add(statement.key)

    def _what_it_reads(self, statement: Written, variables: Mapping[str, Any]) -> dict[str, Value]:
        files = {name: self._digest(statement, name, name) for name in statement.file_names}
        return self._values(statement, statement.reads, variables) | files

    def _values(self, statement: Written, paths: list[outline.Path], variables: Mapping[str, Any]) -> dict[str, Value]:
        values = {}
        for found in filter(None, (find(path, variables) for path in paths)):
            in_a_library = is_a(found.holder, ModuleType) and not self._is_users_module(found.holder)
            if found.name not in values and not (in_a_library or is_code(found.value)):
                values[found.name] = self._digest(statement, found.value, found.holder)
        return values

    def _digest(self, statement: Written, value: Any, holder: Any) -> Value:
        digester = Digester(self._around.adapters(), self._is_users, self._grain.scale, self._started)
        digested = digester.value(value, holder)
        statement.work += digester.work
        return digested

    def _is_users_module(self, module: object) -> bool:
        file = file_of(module)
        return self._is_own(file) if file else module is sys.modules.get("__main__")

    def _is_users_class(self, kind: type) -> bool:
        return self._is_users_module(sys.modules.get(kind.__module__, sys))

    def _file_of(self, frame: FrameType) -> str | None:
        """The user's file that holds a frame's code. None for generated code, as of a dataclass."""
        code = frame.f_code
        if self._is_own(code.co_filename) and self._outline_of(code.co_filename, frame):
            return code.co_filename
        file = frame.f_globals.get("__file__")
        if type(file) is not str or not self._is_own(file) or code.co_name == "<module>":
            return None
        by_line = self._outline_of(file, frame)
        last = by_line.get(max(line or 0 for *_, line in code.co_lines()))
        return file if last and last.function == code.co_name and code.co_firstlineno > 1 else None

    def _outline_of(self, file: str, frame: FrameType) -> Mapping[int, Written]:
        if file not in self._outlines:
            linecache.lazycache(file, frame.f_globals)
            tree = parse(file)
            self._file_digests[file] = xxh3_64_intdigest("".join(linecache.getlines(file)).encode(errors="replace"))
            self._outlines[file] = Outline(tree, str(frame.f_globals.get("__name__"))).by_line if tree else {}
        return self._outlines[file]

    def _visit_around(self, caller: FrameType | None) -> Visit | None:
        while caller and caller not in self._activations:
            caller = caller.f_back
        return self._activations[caller].innermost if caller else None

    def _name_of_call(self, frame: FrameType) -> str:
        """A pool calls a function in any order, so a call goes by those of its arguments that are numbers or text."""
        code, variables = frame.f_code, variables_of(frame)
        arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
        plain = [repr(each)[:200] for each in arguments if type(each) in PLAIN]
        return f"{code.co_name} {xxh3_64_hexdigest(str(plain).encode(errors='replace'))[:8]}"

    def _is_concurrent(self) -> bool:
        parent_process = getattr(sys.modules.get("multiprocessing"), "parent_process", None)
        in_thread = threading.get_ident() != threading.main_thread().ident
        return in_thread or self._is_forked or not self._runs_a_script or bool(parent_process and parent_process())

    def _flush(self) -> None:
        visits, self._visits = self._visits, []
        statements, self._statements = self._statements, {}
        if not (visits or statements):
            return
        rank = os.environ.get("RANK", "")
        batch = Batch(os.getpid(), int(rank) if rank.isdecimal() else 0, statements, visits)
        try:
            path = self._spool / f"statements-{process_name()}-{next(self._numbers)}"
            path.write_bytes(msgspec.msgpack.encode(batch))
        except (OSError, UnicodeError) as error:
            pass_on_if_theirs(error)


def _has_changed(before: Value | None, after: Value) -> bool:
    return before is None or before.digest != after.digest


def _time_of_other_threads() -> int:
    return time.process_time_ns() - time.thread_time_ns()
