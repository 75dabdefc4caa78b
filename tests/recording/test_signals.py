"""Each signal reaches the script once, however it was sent, and a terminal works as it does without `capture`."""

import os
import pty
import select
import signal
import sys
import time

import pytest
from support import PROGRAM, script, start

# Python would merge two signals into one call of a handler. The wake-up pipe gets a byte for each.
LISTENER = """
    import os, signal, sys
    signal.alarm(120)  # a lost signal then fails the test, which would wait for ever
    if "apart" in sys.argv:
        os.setpgid(0, 0)
    received, pipe = os.pipe()
    os.set_blocking(pipe, False)
    signal.set_wakeup_fd(pipe)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), lambda *_: None)
    if "asks" in sys.argv:
        print("heard", input().upper())
    print("ready", flush=True)
    while (number := os.read(received, 1)[0]) != signal.SIGUSR2:
        print(signal.Signals(number).name, flush=True)
    sys.exit(5)
"""


def next_line(process):
    return process.stdout.readline().strip()


@pytest.mark.parametrize("script_group", ["shared", "apart"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_the_group_or_to_capture_alone_comes_once(number, script_group):
    with start("capture", "-o", "a.h5", script(LISTENER), script_group) as process:
        assert next_line(process) == "ready"
        heard = []
        for send in (os.kill, os.killpg, os.killpg, os.kill):
            # Two signals that wait together are handled by number, so the first marker may overtake.
            # The second cannot: by then `capture` has dealt with the signal, and any copy of it has come.
            for each, by in ((number, send), (signal.SIGUSR1, os.kill), (signal.SIGUSR1, os.kill)):
                by(process.pid, each)
                heard.append(next_line(process))
        process.send_signal(signal.SIGUSR2)
        assert heard + process.stdout.readlines() == [number.name, "SIGUSR1", "SIGUSR1"] * 4
        assert process.wait(60) == 5
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)  # no process is left in the group


class Terminal:
    """An interactive shell on a terminal of its own."""

    def __init__(self):
        self.shell, self._descriptor = pty.fork()
        if not self.shell:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.execvpe("bash", ["bash", "--norc", "--noediting", "-i"], os.environ | {"HISTFILE": os.devnull})
        self._unread = ""

    def type(self, keys, until):
        """Returns what was shown before the awaited text."""
        os.write(self._descriptor, keys.encode())
        while until not in self._unread:
            assert select.select([self._descriptor], [], [], 60)[0], self._unread
            self._unread += os.read(self._descriptor, 4096).decode()
        shown, _, self._unread = self._unread.partition(until)
        return shown

    def wait_for_job(self):
        while os.tcgetpgrp(self._descriptor) == self.shell:
            time.sleep(0.01)

    def signal_the_leader(self, number):
        os.kill(os.tcgetpgrp(self._descriptor), number)

    def close(self):
        os.close(self._descriptor)
        os.waitpid(self.shell, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_typing_ctrl_c_and_job_control_in_a_terminal():
    terminal = Terminal()
    try:
        terminal.type(f"{PROGRAM} capture -o a.h5 -- {sys.executable} {script(LISTENER)} asks\nhello\n", "heard HELLO")
        terminal.type("", "ready")
        terminal.type("\x1a", "Stopped")
        terminal.type("fg\n", "asks")  # the end of the line that says so
        terminal.type("", "asks")  # the job that goes on
        terminal.wait_for_job()
        terminal.type("\x03", "SIGINT")
        terminal.signal_the_leader(signal.SIGUSR1)
        assert "SIGINT" not in terminal.type("", "SIGUSR1")
        terminal.signal_the_leader(signal.SIGINT)
        terminal.type("", "SIGINT")
        terminal.signal_the_leader(signal.SIGUSR2)
        assert "SIGINT" not in terminal.type("echo status $?\n", "status 5")
    finally:
        terminal.close()
