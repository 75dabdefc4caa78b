"""Puts together what one run printed and wrote."""

import contextlib
import mmap
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from xxhash import xxh3_64_intdigest

from bisect_repro.collecting.finding import Search, is_out_of_sight, open_elsewhere, paths_in
from bisect_repro.collecting.formats import reading
from bisect_repro.collecting.formats.members import Members, Room
from bisect_repro.collecting.hiding import Hider, without_secret_columns
from bisect_repro.collecting.marks import MarkedLine, read_marks
from bisect_repro.collecting.origins import Origins
from bisect_repro.collecting.sources import Sources
from bisect_repro.collecting.text import Passages, read_text
from bisect_repro.launch.ended import Ended
from bisect_repro.launch.taps import MOST_LOGGED, Log, identity
from bisect_repro.outputs import is_capture_or_empty
from bisect_repro.trace.output import Document, Output
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.saved_names import digest_of_name
from bisect_repro.trace.secrets.scrubber import SecretScrubber

_MOST_PRINTED = 2**26  # bytes that are kept
_MOST_OF_A_FILE = 2**22
_A_DAY = 86_400 * 10**9  # nanoseconds
_HAS_A_DIGIT = re.compile(r"\d")


class Collector:
    def __init__(self, spool: Path, run: Reader, ended: Ended, edited: Mapping[str, str]) -> None:
        """`run` is the command's first capture. `edited` are the copies that ran in place of source files."""
        self._since = (spool / "plan.json").stat().st_mtime_ns
        self._ended = ended
        self._last_step = run.last_step
        self._saved = {save.file for save in run.noted.saves}
        self._marks = read_marks(spool, counts_updates=run.counts_updates)
        self._scrubber = SecretScrubber()
        self._scrubber.learn_from(ended.command)
        files = [(caller.folder, frame.file) for caller in self._marks.callers for frame in caller.stack]
        files += [(run.folder, frame.file) for site in run.sites for frame in site.stack]
        files += [(run.folder, word) for word in run.command if word.endswith(".py")]
        self._sources = Sources(files, edited, ended.command)
        self._origins = Origins(self._sources, self._scrubber)
        self._room = Room()
        self._unseen: list[str] = []
        self._written = self._find_written()
        self._hider = Hider(self._scrubber, self._made_up_names())
        self._hider_of_names = Hider(self._scrubber)
        self._passages = Passages(self._origins, self._hider)
        self._logged: dict[str, list[MarkedLine]] = defaultdict(list)  # by the log file, or "" if it was printed
        for line in self._marks.lines:
            self._logged[line.stream if line.stream.startswith("/") else ""].append(line)
        self._teed = list(filter(_went_through_a_tee, self._logged[""]))

    def output(self) -> Output:
        printed = self._printed(self._ended.logs)
        files = [self._file(path, Path(real)) for path, real in self._written.items()]
        return Output(
            origins=self._origins.all,
            printed=printed,
            files=files,
            started=self._since / 1e9,
            ended=time.time(),
            processes=self._marks.processes,
            code=self._sources.digest,
            unseen=self._unseen,
        )

    def _printed(self, logs: Sequence[Log]) -> Document:
        document = Document("", self._origins.unknown(), self._last_step)
        texts = []
        for log in logs:
            with open(log.path, "rb") as file:
                if log.is_ours and os.fstat(file.fileno()).st_size >= MOST_LOGGED:
                    document.problem = f"it is more than {MOST_LOGGED // 2**30} GiB"
                file.seek(log.start)
                texts.append(read_text(file, _MOST_PRINTED))
        if rests := [text.rest for text in texts if text.rest is not None]:
            document.rest = xxh3_64_intdigest(str(rests).encode())
        whole = "\n".join(text.kept for text in texts if text.kept)
        streams = {log.stream for log in logs}
        document.passages = self._passages.of(whole, self._logged[""], streams, (document.origin, 0))
        return document

    def _find_written(self) -> dict[str, str]:
        """Where each file lies, by the path that the run gave it. Those with marks come first, in their order."""
        search = Search(self._since)
        places = self._ended.written if self._ended.written is not None else self._search_for_files(search)
        known = {log.stream for log in self._ended.logs}
        written = {}
        for path in dict.fromkeys([*self._marks.files, *sorted(places)]):
            real = places.get(path) or places.get(os.path.realpath(path))
            if real is None or search.is_never_a_result(path):
                continue
            with contextlib.suppress(OSError):  # it has just been removed
                file = identity(Path(real))
                if file not in known and self._may_be_a_result(path, Path(real)):
                    known.add(file)
                    written[path] = real
        return written

    def _search_for_files(self, search: Search) -> dict[str, str]:
        marked = [path for path in self._marks.files if os.path.isfile(path)]
        # A file is often written under one name, and then given another.
        folders = {os.path.dirname(path) for path in self._marks.files.keys() - marked if not is_out_of_sight(path)}
        saved_folders = filter(os.path.isdir, self._marks.files)
        search.look_at([os.getcwd(), *saved_folders, *sorted(folders), *paths_in(self._sources.texts)])
        if search.gave_up:
            self._unseen.append("There were too many files to look at all of them for what native code wrote.")
        unmarked = {path for path in search.found.keys() - marked if not path.endswith(".py")}
        return {path: path for path in [*marked, *unmarked - open_elsewhere(unmarked)]}

    def _may_be_a_result(self, path: str, real: Path) -> bool:
        marked, status = self._marks.files.get(path), real.stat()
        # Another disk may have another clock. A file that is much older was only opened, and not changed.
        if status.st_mtime_ns <= self._since - (_A_DAY if marked and self._ended.written is None else 0):
            return False
        if status.st_size and is_capture_or_empty(real):
            return False
        is_users = bool(marked and marked.mark.caller.is_user) or self._sources.spells_out(os.path.basename(path))
        folders = [part for part in path.split("/")[2:-1] if self._sources.spells_out(part) and part[0] != "."]
        return is_users or bool(folders) or not is_out_of_sight(path)

    def _made_up_names(self) -> Iterator[str]:
        parts = (part for path in self._written for part in _from_here(path).split("/"))
        for part in dict.fromkeys(parts):
            if _HAS_A_DIGIT.search(part) and not (part.isdigit() or self._sources.spells_out(part)):
                yield part

    def _file(self, path: str, real: Path) -> Document:
        marked = self._marks.files.get(path) or self._marks.files.get(os.path.dirname(path))
        mark, start = marked or (None, 0)
        document = Document(
            name=self._hider_of_names.text(_from_here(path)),
            origin=self._origins.of_file(mark, path),
            step=mark.step if mark else self._last_step,
            is_appended=start > 0,
            saved_as=min(self._saved.intersection(map(digest_of_name, filter(None, path.split("/")))), default=None),
        )
        try:
            self._read(document, path, real, start)
        except OSError as error:
            document.problem = os.strerror(error.errno or 0).lower()
        return document

    def _read(self, document: Document, path: str, real: Path, start: int) -> None:
        with open(real, "rb") as file:
            if os.fstat(file.fileno()).st_size <= start:
                return
            # It is unmapped once the last array that looks into it is gone.
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[start:]
            if not reading.is_text(path, data):
                members = Members(self._hider, self._room)
                reading.read(os.path.basename(path), data, members, file=None if start else real)
                document.members, document.rest = members.kept, members.rest
                return
            file.seek(start)
            text, document.rest = read_text(file, min(_MOST_OF_A_FILE, self._room.text))
        self._room.text -= min(len(text), self._room.text)
        text = without_secret_columns(path, text, self._origins.passwords)
        marked = self._logged[path] or self._copied_by_a_tee(text)
        document.passages = self._passages.of(text, marked, (), (document.origin, document.step))

    def _copied_by_a_tee(self, text: str) -> list[MarkedLine]:
        """The lines that the script's own stand-in for a stream has printed, if a file begins with just those."""
        if not self._teed:
            return []
        lines = filter(None, text.replace("\r", "\n").split("\n"))
        is_a_copy = all(line.text == next(lines, None) for line in self._teed)
        return self._teed if is_a_copy else []


def _went_through_a_tee(line: MarkedLine) -> bool:
    stack = line.mark.caller.stack
    return bool(stack) and stack[0].function.rpartition(".")[2] == "write"


def _from_here(path: str) -> str:
    return path.removeprefix(os.getcwd().rstrip("/") + "/")
