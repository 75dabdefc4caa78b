"""Makes a baseline from the captures of one run."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bisect_repro.baselines.contents import Baseline, Events, Part
from bisect_repro.baselines.notes import NoteKeeper
from bisect_repro.baselines.portable import Portable
from bisect_repro.baselines.sources import Source, read_source
from bisect_repro.baselines.summaries import WIDTH, summarise
from bisect_repro.comparison.scan import LOOKS
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import Kind, Role, Site
from bisect_repro.trace.ranks import further_processes, rank_files
from bisect_repro.trace.reader import Reader


class Distilled(NamedTuple):
    baseline: Baseline
    sources: dict[str, Source]  # the user's files as they are now


def distil(capture: Path, root: Path | None = None) -> Distilled:
    """Takes in the other ranks, processes and threads too. Files are named from `root`, or from where each one ran."""
    keeper = NoteKeeper()
    parts = []
    sources = {}
    for label, file in _labelled_files(capture):
        with Reader(file) as run:
            portable = Portable(run, root)
            parts.append(_part(label, run, portable, keeper))
        for name, path in portable.files.items():
            if name not in sources and path.is_file():
                sources[name] = read_source(path, portable.text)
    line_digests = {name: sources[name].digests for name in sorted(sources)}
    return Distilled(Baseline(parts, line_digests), sources)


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
    event_sites = rows.sites.tolist()
    # Sites are numbered as they are first used, since a recording may define one twice or never use it.
    sites: dict[Site, int] = {}
    numbers = {old: sites.setdefault(portable.site(run.sites[old]), len(sites)) for old in dict.fromkeys(event_sites)}
    summaries = {int(rows.offsets[event]) + position: summary for event, position, summary in _summaries(run)}
    events = Events(
        sites=[numbers[old] for old in event_sites],
        links=rows.links.tolist(),
        digests=rows.digests.tolist(),
        sources=rows.sources.tolist(),
        summarised=list(summaries),
        summaries=np.array(list(summaries.values()), np.float64).reshape(-1, WIDTH),
    )
    step_ends = [(step, span.stop) for step, span in run.steps.items()]
    return Part(label, list(sites), keeper.notes_of(run, portable), step_ends, run.counts_updates, events)


def _summaries(run: Reader) -> Iterator[tuple[int, int, NDArray[np.float64]]]:
    """Those of the tensors that a tolerant comparison measures. Whole numbers must be equal, so need none."""
    for step in run.steps:
        for event in run.events(step, *LOOKS, Kind.STATE):
            for tensor in event.of_role(Role.OUTPUT):
                sketch = run.sketch(tensor) if is_inexact(tensor.slot.dtype) else None
                if sketch is not None:
                    yield event.index, tensor.position, summarise(sketch, tensor.slot)
