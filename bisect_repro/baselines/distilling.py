"""Makes a baseline from the captures of one run."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bisect_repro.baselines.contents import Baseline, Events, Notes, Part
from bisect_repro.baselines.edits.literals import kept_values
from bisect_repro.baselines.notes import NoteKeeper
from bisect_repro.baselines.portable import Portable
from bisect_repro.baselines.sources import Source, read_source
from bisect_repro.baselines.summaries import summarise
from bisect_repro.baselines.tallies import Tallier
from bisect_repro.comparison.scan import LOOKS
from bisect_repro.errors import CaptureFileError
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import Event, Kind, Role, Site
from bisect_repro.trace.notes import FileRead, OutputPlace, VaryingOutput
from bisect_repro.trace.ranks import further_processes, is_first_of_its_command, rank_files
from bisect_repro.trace.reader import Reader

_MEASURED = (*LOOKS, Kind.STATE)


class Distilled(NamedTuple):
    baseline: Baseline
    sources: dict[str, Source]  # the user's files as they are now
    files_read: list[FileRead]  # those that were written not long before the run


def distil(capture: Path, root: Path | None = None, varying: Collection[str] = ()) -> Distilled:
    """Reduce a capture, with its other ranks, processes and threads, to a baseline.

    Files are named from `root`, or else from the folder in which each process ran. `varying` are the spots in its
    output that are known to hold times.
    """
    keeper = NoteKeeper()
    parts = []
    sources = {}
    files_read = []
    for label, file in _labelled_files(capture):
        with Reader(file) as run:
            portable = Portable(run, root)
            parts.append(_part(label, run, portable, keeper))
            parts[-1].notes.update(_notes_on_output(run, portable, varying))
            files_read += run.noted.of(FileRead)
        portable.add_imported_files()
        for name, path in portable.files.items():
            if name not in sources and path.is_file():
                sources[name] = read_source(path, portable.source_line)
    line_digests = {name: sources[name].digests for name in sorted(sources)}
    line_values = {name: _values_by_line(sources[name]) for name in sorted(sources)}
    return Distilled(Baseline(parts, line_digests, line_values), sources, files_read)


def _values_by_line(source: Source) -> dict[int, list[str]]:
    return {line: values for line, values in enumerate(map(kept_values, source.code), 1) if values}


def _notes_on_output(run: Reader, portable: Portable, varying: Collection[str]) -> Notes:
    output = run.output()
    if output is None:
        if run.looks_at_output and run.finished and not run.rank and is_first_of_its_command(run.path):
            raise CaptureFileError("What the command printed and wrote could not be stored. The disk may be full.")
        return {}
    for document in (output.printed, *output.files):
        if document.problem:
            raise CaptureFileError(f"{document.name or 'What the command printed'} cannot be read: {document.problem}.")
    places = [json.loads(json.dumps(place.stored()[1])) for place in Tallier(run, output, varying).places()]
    return {OutputPlace.stored_name: portable.note(places), VaryingOutput.stored_name: [sorted(varying)]}


def _labelled_files(capture: Path) -> Iterator[tuple[str, Path]]:
    first = rank_files(capture)
    for rank, file in first.items():
        yield _rank_label(rank), file
    for files in further_processes(first):
        for rank, file in files.items():
            yield _rank_label(rank) + file.stem.removeprefix(first[rank].stem), file


def _rank_label(rank: int) -> str:
    return f".rank{rank}" if rank else ""


def _part(label: str, run: Reader, portable: Portable, keeper: NoteKeeper) -> Part:
    rows = run.rows(0, run.count)
    recorded, first_events, of_each_event = np.unique(rows.sized, return_index=True, return_inverse=True)
    sites: dict[Site, int] = {}  # numbered as they are first used, since a recording may define one twice
    numbers = np.empty(len(recorded), np.intp)
    for place in np.argsort(first_events).tolist():
        site = portable.site(run.event(int(first_events[place])).site)
        numbers[place] = sites.setdefault(site, len(sites))
    summaries = {}
    for index in np.flatnonzero(run.sites_of(*_MEASURED)[rows.sites]).tolist():
        first_operand = int(rows.offsets[index])
        summaries.update({first_operand + position: summary for position, summary in _summaries(run, run.event(index))})
    site_numbers = numbers[of_each_event].tolist()
    events = Events(site_numbers, rows.links.tolist(), rows.digests.tolist(), rows.sources.tolist(), summaries)
    step_ends = [(step, span.stop) for step, span in run.steps.items()]
    return Part(label, list(sites), keeper.notes_of(run, portable), step_ends, run.counts_updates, events)


def _summaries(run: Reader, event: Event) -> Iterator[tuple[int, NDArray[np.float64]]]:
    """The summary of each output that a tolerant comparison measures. Whole numbers must be equal, so have none."""
    for tensor in event.of_role(Role.OUTPUT):
        sketch = run.sketch(tensor) if is_inexact(tensor.slot.dtype) else None
        if sketch is not None:
            yield tensor.position, summarise(sketch, tensor.slot)
