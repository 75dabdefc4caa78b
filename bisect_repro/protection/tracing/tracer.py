"""Runs a command under ptrace, and hands its system calls to a function that may change them."""

import contextlib
import errno
import os
import resource
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NoReturn, Protocol

from bisect_repro.errors import RunError
from bisect_repro.protection.tracing import kernel, seccomp
from bisect_repro.protection.tracing.calls import Call, NoScratchError, Thread
from bisect_repro.protection.tracing.kernel import ptrace
from bisect_repro.protection.tracing.machines import Machine
from bisect_repro.protection.tracing.pacing import Pacing

_TO_NEXT_TRAP, _TO_NEXT_CALL, _SEIZE, _INTERRUPT, _LISTEN = 7, 24, 0x4206, 0x4207, 0x4208
_MARK_CALLS, _FOLLOW_CHILDREN, _REPORT_EXEC, _REPORT_TRAPS, _KILL_WITH_US = 0x1, 0xE, 0x10, 0x80, 0x100000
_OPTIONS = _MARK_CALLS | _FOLLOW_CHILDREN | _REPORT_EXEC | _REPORT_TRAPS | _KILL_WITH_US
_MADE_A_CHILD, _EXECUTED, _TRAPPED, _STOPPED = (1, 2, 3), 4, 7, 128
_AT_A_CALL = signal.SIGTRAP | 0x80
_THREADS_TOO = 0x40000000
# Calls come in bursts, as during imports, and waking from sleep takes longer than handling one.
_LOOKS_BEFORE_SLEEP = 200
_CANNOT_RUN = 127


class Handler(Protocol):
    traps: Sequence[seccomp.Trap]
    late_traps: Sequence[seccomp.Trap]  # see pacing.py

    def handle(self, call: Call) -> None:
        """Gets every trapped call, and may get others. An OSError from it becomes the call's result."""

    def made_child(self, parent: int, child: int) -> None: ...

    def began_program(self, thread: Thread) -> None: ...

    def needs_late_traps(self, *, is_at_rest: bool) -> bool:
        """`is_at_rest` says that every call that was changed has returned."""


class Tracer:
    """If this process dies, Linux kills the command and its descendants, so none ever runs unwatched."""

    def __init__(self, machine: Machine, handler: Handler) -> None:
        self._machine = machine
        self._handler = handler
        self._threads: dict[int, Thread] = {}
        self._in_a_call: dict[int, Call | None] = {}  # threads that will pause again as their call returns
        self._command = 0

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        kernel.set_for_process(kernel.ADOPT_ORPHANS, 1)
        ours, theirs = socket.socketpair()
        self._command = os.fork()
        if self._command == 0:
            ours.close()
            self._become(command, environment, theirs)
        theirs.close()
        with ours:
            needs_late_traps = self._handler.needs_late_traps(is_at_rest=True)
            self._pacing = Pacing(is_filtered=ours.recv(1) == b"\1", needs_late_traps=needs_late_traps)
            try:
                ptrace(_SEIZE, self._command, 0, _OPTIONS)
            except OSError as error:
                raise RunError(f"ptrace is not allowed here ({error.strerror})") from error
            ptrace(_INTERRUPT, self._command)
            ours.send(b"\1")
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # we hold one open for each thread
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def _become(self, command: Sequence[str], environment: Mapping[str, str], to_tracer: socket.socket) -> NoReturn:
        try:
            os.setpgid(0, 0)  # as a shell would. What the script sends to its whole group must not reach us
            os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a program would inherit that
                signal.signal(number, signal.SIG_DFL)
            is_filtered = seccomp.install(self._machine, self._handler.traps)
            to_tracer.send(bytes([is_filtered]))
            if to_tracer.recv(1):
                os.execvpe(command[0], list(command), environment)
        except OSError as error:
            print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        finally:
            os._exit(_CANNOT_RUN)

    def kill_command(self) -> None:
        if self._command:
            os.kill(self._command, signal.SIGKILL)

    def ask_command_to_end(self) -> None:
        if self._command:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._command, signal.SIGTERM)

    def run(self) -> int:
        """Serve the command until it ends, and then kill what it left. Returns its status, or minus the signal."""
        try:
            while True:
                thread, status = _next_event()
                if os.WIFSTOPPED(status):
                    with contextlib.suppress(ProcessLookupError):  # it was killed while it was paused
                        self._serve(thread, status)
                    continue
                self._forget(thread)
                self._pacing.ended(thread)
                if thread == self._command:
                    self._command = 0
                    return os.waitstatus_to_exitcode(status)
        finally:
            self._kill_all()

    def _serve(self, identity: int, status: int) -> None:
        """Deal with one pause of a thread, and let it go on."""
        if identity not in self._threads:
            self._threads[identity] = Thread(identity, self._machine)
        event, number = status >> 16, os.WSTOPSIG(status)
        is_mid_call, signal_to_pass = True, 0
        if number == _AT_A_CALL and identity in self._in_a_call:
            self._end_call(identity)
            is_mid_call = False
        elif number == _AT_A_CALL or (event == _TRAPPED and identity not in self._in_a_call):
            self._begin_call(self._threads[identity])
        elif event in _MADE_A_CHILD:
            child = kernel.message_of(identity)
            self._pacing.made_child(identity, child)
            self._handler.made_child(identity, child)
        elif event == _EXECUTED:
            self._began_new_program(identity)
        elif event == _STOPPED and number != signal.SIGTRAP:  # as by SIGSTOP, so it must stay stopped
            ptrace(_LISTEN, identity)
            return
        elif event != _TRAPPED:
            is_mid_call, signal_to_pass = False, 0 if event else number
        if signal_to_pass:
            _forbid_core_dump(identity)
        steps = self._pacing.steps(identity)
        if steps and is_mid_call:
            self._in_a_call.setdefault(identity, None)
        ptrace(_TO_NEXT_CALL if steps or identity in self._in_a_call else _TO_NEXT_TRAP, identity, 0, signal_to_pass)

    def _begin_call(self, thread: Thread) -> None:
        call = Call(thread)
        try:
            if self._pacing.is_settled and self._pacing.lacks_late_traps(thread.id):
                seccomp.install_before(call, self._handler.late_traps, partial(self._pacing.added_filter, thread.id))
            else:
                self._handler.handle(call)
        except NoScratchError:
            call.map_scratch_first()
        except OSError as error:
            call.answer(-(error.errno or errno.EIO))
        if call.is_changed:
            call.begin()
            self._in_a_call[thread.id] = call
            self._follow_the_need()

    def _end_call(self, identity: int) -> None:
        if call := self._in_a_call.pop(identity):
            call.end()
            self._follow_the_need()
        self._pacing.count_step()

    def _follow_the_need(self) -> None:
        """As the late traps become needed, stop the threads that run freely, so that they go on by steps."""
        pacing = self._pacing
        if pacing.is_settled:
            return
        was_needed = pacing.needs_late_traps
        pacing.needs_late_traps = self._handler.needs_late_traps(is_at_rest=not any(self._in_a_call.values()))
        if was_needed or not pacing.needs_late_traps:
            return
        for identity in self._threads.keys() - self._in_a_call.keys():
            if pacing.lacks_late_traps(identity):
                with contextlib.suppress(ProcessLookupError):
                    ptrace(_INTERRUPT, identity)

    def _began_new_program(self, identity: int) -> None:
        """The process has new memory and registers. Whichever thread asked for that now has the process's id."""
        former = kernel.message_of(identity)
        self._forget(former)
        self._forget(identity)
        self._threads[identity] = Thread(identity, self._machine)
        self._pacing.changed_id(former, identity)
        self._handler.began_program(self._threads[identity])

    def _forget(self, identity: int) -> None:
        self._in_a_call.pop(identity, None)
        if thread := self._threads.pop(identity, None):
            thread.close()

    def _kill_all(self) -> None:
        """Returns once they are gone. One that we have not met yet shows itself by its first pause."""
        self.kill_command()
        self._command = 0
        for thread in self._threads:
            _kill(thread)
        with contextlib.suppress(ChildProcessError):
            while True:
                thread, status = os.waitpid(-1, _THREADS_TOO)
                if os.WIFSTOPPED(status):
                    _kill(thread)


def _next_event() -> tuple[int, int]:
    for _ in range(_LOOKS_BEFORE_SLEEP):
        thread, status = os.waitpid(-1, _THREADS_TOO | os.WNOHANG)
        if thread:
            return thread, status
        os.sched_yield()
    return os.waitpid(-1, _THREADS_TOO)


def _forbid_core_dump(thread: int) -> None:
    """Linux writes a dump without any call that we could change. A script may raise the limit at any time."""
    with contextlib.suppress(PermissionError):  # it has become another user
        _, hard_limit = resource.prlimit(thread, resource.RLIMIT_CORE)
        resource.prlimit(thread, resource.RLIMIT_CORE, (0, hard_limit))


def _kill(thread: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(thread, signal.SIGKILL)
