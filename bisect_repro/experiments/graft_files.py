"""The files through which a host gets its grafts. They may be large, and are removed once the runs are over."""

import json
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Self

import numpy as np

from bisect_repro.comparison.grafts.donations import Donation
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.remedy import Grafted, Remedy
from bisect_repro.experiments.bench import Bench
from bisect_repro.plan import Graft, Point, grafts_made_path, grafts_path


class GraftFiles:
    def __init__(self, bench: Bench) -> None:
        self._folder = bench.folder.absolute() / f"grafts{bench.runs}"
        self._by_rank: dict[int, list[Graft]] = {}
        self._lists = 0

    def __enter__(self) -> Self:
        self._folder.mkdir()
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def points(self) -> set[Point]:
        return {graft.point for grafts in self._by_rank.values() for graft in grafts}

    def add(self, rank: int, donations: Iterable[Donation]) -> None:
        grafts = self._by_rank.setdefault(rank, [])
        for donation in donations:
            file = self._folder / f"{rank}-{len(grafts)}.npy"
            np.save(file, np.asarray(donation.values, order="C"))
            grafts.append(Graft(donation.point, str(file), donation.is_apart))

    def remedy(self, points: Collection[Point]) -> Remedy:
        """What makes a run take the grafts at these points."""
        self._lists += 1
        self._last_list.mkdir()
        for rank, grafts in self._by_rank.items():
            grafts_path(self._last_list, rank).write_text(json.dumps([each for each in grafts if each.point in points]))
        return Remedy(Cause.UNEXPLAINED, "grafts", Grafted(str(self._last_list)))

    def made(self, rank: int) -> set[Point]:
        """The points that a rank has replaced, in the runs with the last remedy."""
        file = grafts_made_path(self._last_list, rank)
        return {Point(*json.loads(line)) for line in file.read_text().splitlines()} if file.exists() else set()

    @property
    def _last_list(self) -> Path:
        return self._folder / f"list{self._lists}"
