"""Finds the capture of each rank of a run."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from bisect_repro.errors import CaptureFileError
from bisect_repro.outputs import other_ranks
from bisect_repro.trace.reader import Reader

_RANK_IN_NAME = re.compile(r"(?:^|[._-])rank([0-9]{1,9})$")
_PROCESS_IN_NAME = re.compile(
    r"(?:\.rank(?P<rank>[0-9]{1,9}))?\.(?P<label>(?:process|thread)(?P<number>[0-9]{1,9}))(?:\.[^.]*)?$"
)
_OTHER_PROCESS = re.compile(r"\.(process|thread)[0-9]+$")


def rank_files(path: Path) -> dict[int, Path]:
    """A file stands for itself and the ranks beside it, and a folder for every capture beneath it."""
    if os.path.isdir(path):
        return _in_folder(path)
    others = other_ranks(path)
    return others if others and not os.path.exists(path) else {0: path} | others


def has_further_processes(path: Path) -> bool:
    """Whether any capture of a further training process or thread lies beside this one."""
    nearby = path.parent.glob(f"{glob.escape(path.stem)}.*{glob.escape(path.suffix)}") if path.name else ()
    return any(_PROCESS_IN_NAME.search(file.name) for file in nearby)


def is_first_of_its_command(path: Path) -> bool:
    return not _PROCESS_IN_NAME.search(path.name)


def further_processes(first: Mapping[int, Path]) -> list[dict[int, Path]]:
    """The captures of the further training processes and threads, each by rank. One that is gone is empty.

    The first capture lists them. Only the numbers in those names are used, so the files can be renamed together.
    """
    main = first[min(first)]
    if not has_further_processes(main):  # opening a long capture takes a while
        return []
    with Reader(main) as run:
        names = [] if run.trimmed else run.noted.other_processes
    labels: dict[int, dict[int, str]] = defaultdict(dict)  # by rank and number
    for name in names:
        if listed := _PROCESS_IN_NAME.search(name):
            labels[int(listed["rank"] or min(first))][int(listed["number"])] = listed["label"]
    processes: dict[int, dict[int, Path]] = defaultdict(dict)
    for rank in labels.keys() & first.keys():
        for place, (_, label) in enumerate(sorted(labels[rank].items())):
            file = first[rank].with_name(f"{first[rank].stem}.{label}{first[rank].suffix}")
            processes[place] |= {rank: file} if os.path.isfile(file) else {}
    return [dict(sorted(processes[place].items())) for place in sorted(processes)]


def _in_folder(folder: Path) -> dict[int, Path]:
    found: dict[int, Path] = {}
    for file in sorted(folder.rglob("*.h5")):
        if _OTHER_PROCESS.search(file.stem) or file.parent.name.startswith(".bisect-repro-"):
            continue
        rank = _rank_of(file)
        if found.setdefault(rank, file) != file:
            raise CaptureFileError(
                f"{folder} is a folder with two captures of rank {rank}: {found[rank]} and {file}. "
                "A folder must hold the ranks of one run."
            )
    if not found:
        raise CaptureFileError(f"{folder} is a folder with no .h5 file in it, not a capture.")
    return dict(sorted(found.items()))


def rank_in_name(file: Path) -> int | None:
    named = _RANK_IN_NAME.search(file.stem)
    return int(named[1]) if named else None


def _rank_of(file: Path) -> int:
    if (named := rank_in_name(file)) is not None:
        return named
    with Reader(file) as run:
        return run.rank
