"""Writes a baseline out as ordinary captures, which is what a comparison reads."""

import contextlib
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

from bisect_repro.baselines.contents import Baseline, Part
from bisect_repro.baselines.notes import RANDOM_HASH_SEED
from bisect_repro.baselines.summaries import as_sketch
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.layout import Clock, Form
from bisect_repro.trace.notes import Environment
from bisect_repro.trace.writer import Writer

_EVENTS_IN_A_COMMIT = 50_000


def unpack(baseline: Baseline, path: Path) -> None:
    """Write the first process's capture to `path`, and those of the others beside it."""
    for part in baseline.parts:
        with contextlib.closing(Writer(path.with_stem(path.stem + part.label))) as writer:
            _write_notes(part, writer, path.stem)
            _write_events(part, writer)
            writer.commit()


def _write_notes(part: Part, writer: Writer, run_name: str) -> None:
    for name, notes in part.notes.items():
        for note in notes:
            writer.copy_note(name, note)
    if part.note("environment").get(Fact.STRING_HASH) == RANDOM_HASH_SEED:
        # Two runs with random seeds have different ones, and the diagnosis must know that.
        writer.note(Environment({Fact.STRING_HASH: f"{RANDOM_HASH_SEED} in {run_name}"}))


def _write_events(part: Part, writer: Writer) -> None:
    events = part.events
    handles = [writer.define(site) for site in part.sites]
    clock = Clock.UPDATES if part.counts_updates else Clock.MODEL_CALLS
    starts = [0, *accumulate(len(part.sites[site].slots) for site in events.sites)]  # of each event's operands
    for operand, summary in events.summaries.items():
        index = bisect_right(starts, operand) - 1
        writer.keep(index, operand - starts[index], Form.SKETCH, as_sketch(summary))
    for step, end in part.step_ends:
        writer.begin_step(step, clock)
        for index in range(writer.count, end):
            operands = slice(starts[index], starts[index + 1])
            writer.add(
                handles[events.sites[index]], events.digests[operands], events.sources[operands], events.links[index]
            )
        if writer.pending > _EVENTS_IN_A_COMMIT:
            writer.commit()
