"""Moves the statements that a run's processes left in the spool into its captures."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from bisect_repro.errors import CaptureFileError
from bisect_repro.trace.events import Frame
from bisect_repro.trace.journal import append_data
from bisect_repro.trace.notes import StatementsNote
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.secrets.names import Suspicion, suspicion_of
from bisect_repro.trace.secrets.scrubber import SecretScrubber
from bisect_repro.trace.statements import Batch, Statement, StatementLog, Value

# With all 64 bits, a short password could be found by trying. Thousands of passwords share these few.
_SHORT_DIGEST = 2**16


def add_statements(captures: Iterable[Path], spool: Path) -> None:
    """Give each closed capture the statements of its rank."""
    for capture in captures:
        with suppress(CaptureFileError):
            with Reader(capture) as run:
                rank = run.rank
            append_data(capture, StatementsNote, _read_statements(spool, rank).encode())


def _read_statements(spool: Path, rank: int) -> StatementLog:
    """Those of one rank's processes. A batch that a killed process left half written is passed over."""
    batches = []
    for file in spool.glob("statements-*"):
        with suppress(msgspec.MsgspecError):
            batches.append(msgspec.msgpack.decode(file.read_bytes(), type=Batch))
    batches = [batch for batch in batches if batch.rank == rank]
    known = {key for batch in batches for key in batch.statements}
    scrubber = SecretScrubber()
    for batch in batches:
        batch.statements = {key: _scrubbed(statement, scrubber) for key, statement in batch.statements.items()}
        batch.visits = [visit for visit in batch.visits if visit.statement in known]
        for visit in batch.visits:
            visit.inputs, visit.outputs = (_without_secrets(each, scrubber) for each in (visit.inputs, visit.outputs))
    return StatementLog(batches)


def _scrubbed(statement: Statement, scrubber: SecretScrubber) -> Statement:
    def frame(original: Frame) -> Frame:
        return Frame(*scrubber.json(original))

    callees = tuple(replace(callee, draws_at=tuple(map(frame, callee.draws_at))) for callee in statement.callees)
    return replace(statement, frame=frame(statement.frame), callees=callees)


def _without_secrets(values: dict[str, Value], scrubber: SecretScrubber) -> dict[str, Value]:
    """Any text may be a password, whatever its variable is called."""
    return {
        _scrubbed_name(name, value, scrubber): Value(value.digest % _SHORT_DIGEST, value.kind)
        if _may_be_secret(name, value)
        else value
        for name, value in values.items()
    }


def _scrubbed_name(name: str, value: Value, scrubber: SecretScrubber) -> str:
    """A file goes by the text that names it."""
    return scrubber.user_text(name) if value.kind.startswith("str") and "." in name else name


def _may_be_secret(name: str, value: Value) -> bool:
    return value.kind in ("str", "bytes") or (value.kind == "int" and suspicion_of(name) is Suspicion.STRONG)
