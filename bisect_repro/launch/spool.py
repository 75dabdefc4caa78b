"""The folder through which the launcher and the recorded processes talk."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Self

from bisect_repro.errors import UsageError
from bisect_repro.launch.clients import stream_variables
from bisect_repro.launch.hooks import feed_variables
from bisect_repro.outputs import make_work_folder
from bisect_repro.plan import SPOOL_VARIABLE, STARTED, WORKER_SUFFIX, Claim, Plan

_HOOK_FOLDER = Path(__file__).resolve().parent.parent / "startup" / "hook"


def search_path(theirs: str | None) -> str:
    return os.pathsep.join(filter(None, [str(_HOOK_FOLDER), theirs]))


class Spool:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._output = Path(plan.output)

    def __enter__(self) -> Self:
        self.folder = make_work_folder(self._output)
        try:
            self._plan.save(self.folder)
            self.streams, self.feeds = self.folder / "streams", self.folder / "feeds"
            self.streams.mkdir()
            self.feeds.mkdir()
        except OSError as error:
            self.__exit__()
            raise UsageError(f"Cannot write {self._output}: {error.strerror}.") from error
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def environment(self) -> dict[str, str]:
        ours = {"PYTHONPATH": search_path(os.environ.get("PYTHONPATH")), SPOOL_VARIABLE: str(self.folder)}
        foreign = stream_variables(self._plan, self.streams) | feed_variables(self._plan, self.feeds)
        return {**os.environ, **ours, **foreign}

    def claimed(self) -> list[Path]:
        """The captures of the processes and threads that trained."""
        paths = (claim.path for claim in self._claims().values() if claim.path.is_file())
        return sorted(paths, key=lambda path: (path != self._output, len(path.name), path))

    def _claims(self) -> dict[Path, Claim]:
        """By the file that holds each claim. Its capture may have been withdrawn since."""
        claims = {file: Claim.load(file) for file in self.folder.glob("claim-*")}
        return {file: claim for file, claim in claims.items() if claim}

    def settle_names(self, trains: Callable[[Path], bool]) -> None:
        """Processes race for the names. Hand them out again: those that train first, in the order that they started."""
        by_rank: dict[str, dict[Path, Claim]] = defaultdict(dict)
        for file, claim in self._claims().items():
            by_rank[claim.first][file] = claim
        for claims in by_rank.values():
            if len(claims) > 1:
                self._renumber(claims, trains)

    def _renumber(self, claims: dict[Path, Claim], trains: Callable[[Path], bool]) -> None:
        numbers = sorted(claim.number for claim in claims.values())
        for file in [file for file, claim in claims.items() if not claim.path.is_file()]:
            del claims[file]
            file.unlink()
        ordered = sorted(claims, key=lambda file: (not trains(claims[file].path), claims[file].order))
        moving = {file: number for file, number in zip(ordered, numbers, strict=False) if claims[file].number != number}
        for file, number in moving.items():
            os.replace(claims[file].path, self.folder / f"moving-{number}")
        for file, number in moving.items():
            renumbered = claims[file]._replace(number=number)
            os.replace(self.folder / f"moving-{number}", renumbered.path)
            renumbered.save(file, "w")

    def workers(self) -> list[Path]:
        """The captures of workers that ran a model and never trained it, in the order that they started."""
        parts = (mark.with_suffix(".h5") for mark in self.folder.glob(f"*{WORKER_SUFFIX}"))
        return sorted(filter(Path.is_file, parts), key=lambda part: (len(part.name), part.name))

    def unclaimed(self) -> list[Path]:
        """The captures of processes that used a framework and had no model, the largest first."""
        return sorted(self.folder.glob("part-*.h5"), key=lambda part: (-part.stat().st_size, len(part.name), part))

    def why_nothing_was_recorded(self) -> str:
        if not self.folder.is_dir():
            return f"The command deleted or moved {self._output.parent}, or emptied it. Write to another folder."
        for note in self.folder.glob("missing-*"):
            python = note.read_text(errors="replace")
            return f"{python} cannot import bisect_repro. Install bisect-repro into that environment (Python 3.11+)."
        for note in self.folder.glob("failed-*"):
            return f"The recording failed at its start: {note.read_text(errors='replace') or 'the disk is full'}"
        streamed = any(self.streams.glob("*.jsonl"))
        if not (streamed or any(self.feeds.iterdir()) or (self.folder / STARTED).exists()):
            return (
                "No Python process loaded the recorder, and no other program wrote a stream. Python loads it through "
                "PYTHONPATH, so drop Python's -I, -E or -S flag, and have any wrapper add to the variable, "
                "as in PYTHONPATH=src:$PYTHONPATH. "
                "For Java or Julia, the command or its shell script must name java, mvn, gradle or julia. "
                "For a container, run bisect-repro inside it."
            )
        if self._plan.options.steps:
            return "The run did not reach the steps chosen with --steps."
        if streamed:
            return "The command started a stream and wrote no tensor to it."
        return (
            "The script printed nothing, wrote no file, and ran no op or model of a framework that is recorded. "
            "Have it print or save its result. If it does, have it end without os._exit."
        )
