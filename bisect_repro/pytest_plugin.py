"""The pytest plugin. Every suite in the environment loads it, so it imports the rest of the package only when used."""

import contextlib
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from bisect_repro.errors import BisectReproError, UsageError

if TYPE_CHECKING:
    from bisect_repro.startup.library import Run

_UPDATE = "--repro-update"
_TOLERANT = "--repro-tolerant"
_UPDATED = "bisect-repro baseline"  # a property of a test's report, which also reaches us from a worker of xdist
_LONGEST_NAME = 100


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("bisect-repro")
    group.addoption(_UPDATE, action="store_true", help="Write the baselines of the tests that use repro_baseline.")
    group.addoption(_TOLERANT, action="store_true", help="Accept rounding in those tests, as on other hardware.")


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter", config: pytest.Config) -> None:
    if not config.getoption(_UPDATE):
        return
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, [])]
    sentences = {str(text) for report in reports for name, text in report.user_properties if name == _UPDATED}
    terminalreporter.section("bisect-repro baselines")
    for sentence in sorted(sentences) or ["No baseline was recorded."]:
        terminalreporter.line(sentence)


class Baselines:
    """What the fixture `repro_baseline` gives. Call it in a `with` statement."""

    def __init__(self, request: pytest.FixtureRequest) -> None:
        self.blocks_not_entered = 0
        self._test = request.node
        self._config = request.config
        self._used: set[Path] = set()

    def __call__(
        self,
        name: str = "",
        *,
        tolerant: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        level: str | None = None,
        steps: str | int | range | None = None,
        inside: bool | None = None,
    ) -> "contextlib.AbstractContextManager[Run]":
        """Record a block, and fail the test unless it agrees with its baseline.

        `name` tells apart the blocks of one test. The other arguments are those of `bisect_repro.verify`.
        """
        from bisect_repro.baselines.verifier import Choices
        from bisect_repro.comparison.tolerance import chosen_tolerance
        from bisect_repro.options import parse_steps
        from bisect_repro.verification import verifying

        block = verifying(
            self._path(name),
            self._config.rootpath,
            Choices(level, None if steps is None else parse_steps(steps), inside),
            chosen_tolerance(tolerant or self._config.getoption(_TOLERANT), rtol, atol),
            self._note_update if self._config.getoption(_UPDATE) else None,
            f"run pytest with {_UPDATE}",
        )
        self.blocks_not_entered += 1
        return self._failing_plainly(block)

    @contextlib.contextmanager
    def _failing_plainly(self, block: "contextlib.AbstractContextManager[Run]") -> "Iterator[Run]":
        """Our failures are shown without a traceback. Those of the block itself keep theirs."""
        __tracebackhide__ = True
        self.blocks_not_entered -= 1
        block_is_running = False
        try:
            with block as run:
                block_is_running = True
                yield run
                block_is_running = False
        except (AssertionError, BisectReproError) as error:
            if block_is_running:
                raise
            raise pytest.fail.Exception(self._from_root(str(error).strip()), pytrace=False) from None

    def _path(self, name: str) -> Path:
        test = self._test.nodeid.partition("::")[2]
        if self._config.getoption("loadgroup", False):  # xdist then adds a test's group to its id
            test = re.sub(r"@[^\]]*$", "", test)
        stem = _file_name(f"{test}.{name}" if name else test)
        path: Path = self._test.path.parent / "baselines" / self._test.path.stem / f"{stem}.h5"
        if path in self._used:
            raise UsageError("This test has several blocks. Give each a name of its own: repro_baseline('training').")
        self._used.add(path)
        return path

    def _note_update(self, sentence: str) -> None:
        self._test.user_properties.append((_UPDATED, self._from_root(sentence)))

    def _from_root(self, text: str) -> str:
        return text.replace(f"{self._config.rootpath}/", "")


def _file_name(test: str) -> str:
    """A file name for a test that is legal everywhere, and that no other test has even where case is ignored."""
    plain = test.replace("::", ".").replace("[", "-").removesuffix("]")
    legal = re.sub(r"[^A-Za-z0-9_.-]", "_", plain)[:_LONGEST_NAME]
    parameters = test.partition("[")[2]
    if legal == plain and parameters == parameters.lower():
        return legal
    return f"{legal}-{zlib.crc32(test.encode()):08x}"


@pytest.fixture
def repro_baseline(request: pytest.FixtureRequest) -> Iterator[Baselines]:
    """`with repro_baseline():` fails the test unless the block computes what it did under --repro-update."""
    baselines = Baselines(request)
    yield baselines
    if baselines.blocks_not_entered:
        pytest.fail("repro_baseline() verifies nothing by itself. Write `with repro_baseline():`.", pytrace=False)
