"""Takes out of a capture's text whatever tells of the machine, the user or the place of the checkout."""

import os
import re
import sys
import zlib
from pathlib import Path
from typing import Any

from bisect_repro.baselines.frames import changed_stack, with_frames_changed
from bisect_repro.baselines.imported_files import files_imported_by
from bisect_repro.reports.privacy import Scrubber
from bisect_repro.trace.events import Frame, Settings, Site
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.secrets.harmless import MASK, masked
from bisect_repro.trace.secrets.scrubber import SecretScrubber

# A slash begins a path unless it follows a name, a bracket, or the dots of ./ and ../.
_BEGINS_A_PATH = r"(?<![\w~…/<>*)\]}])(?<!\W\.)(?<!^\.)"
_FOLDERS = rf"/(?:(?:[\w.@+=-]|{MASK})+/)+"
# Where a path begins a text, a quotation or an option's value, its folders may have spaces and brackets too.
_LOOSE_FOLDERS = r"""(?:^|(?<=["'=]))/(?:[^\s/:"'](?:[^\n/:"']*[^\s/:"'])?/)+"""
# As in file:///data/x and -I/data/x. Arithmetic such as -a/b/c loses its middle too, which is the lesser harm.
_AFTER_A_PREFIX = r"""(?:(?<=file://)|(?<=^-\w)|(?<=[\s"'=]-\w))"""
_ABSOLUTE_PATH = re.compile(
    rf"(?:{_LOOSE_FOLDERS}|(?:{_BEGINS_A_PATH}|{_AFTER_A_PREFIX}){_FOLDERS})(?P<name>[\w.@+=-]*)"
)
_PYTHON = re.compile(r"python[\d.]*")
_NAMES_OF_FILES = ("file", "into")  # fields of notes


class Portable:
    """Rewrites the text of one capture. Paths are given from `root`, and those outside it lose their folders."""

    def __init__(self, run: Reader, root: Path | None = None) -> None:
        self.files: dict[str, Path] = {}  # the user's source files so far, by their new names
        self._folder = run.folder
        self._root = str(root or run.folder).rstrip("/")
        self._spellings_of_root = (self._root, masked(self._root))  # in the names of files, and in the user's text
        self._scrubber = Scrubber([run.command], [run.folder])
        self._in_a_capture = SecretScrubber()
        self._from_start = run.from_start

    def text(self, text: str) -> str:
        return self._scrubber.text(self._without_folders(text))

    def source_line(self, line: str) -> str:
        """A line of a file, as a frame in a baseline has it."""
        return self.text(self._in_a_capture.user_text(line))

    def command(self, words: list[str]) -> list[str]:
        if not (words and self._from_start):  # a block does the same work whichever command runs it
            return []
        program = os.path.basename(words[0])
        arguments = self._scrubber.command([self._without_folders(word) for word in words[1:]])
        return ["python" if _PYTHON.fullmatch(program) else program, *arguments]

    def add_imported_files(self) -> None:
        """Count among the source files those that the ones so far import."""
        for path in list(self.files.values()):
            for imported in files_imported_by(path, Path(self._root)):
                self._file(str(imported))

    def site(self, site: Site) -> Site:
        return site._replace(
            op=self._name(site.op),
            slots=tuple(slot._replace(name=self._name(slot.name)) for slot in site.slots),
            stack=changed_stack(site.stack, self._frame),
            library=site.library and site.library._replace(source=self.text(site.library.source)),
            module=site.module and self._name(site.module),
            arguments=self._settings(site.arguments),
            settings=self._settings(site.settings),
        )

    def note(self, note: Any) -> Any:
        return self._json(with_frames_changed(note, self._frame))

    def _json(self, value: Any, field: str = "") -> Any:
        if isinstance(value, dict):
            return {name: self._json(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._json(item) for item in value]
        if not isinstance(value, str):
            return value
        return self._file(value) if field in _NAMES_OF_FILES else self.text(value)

    def _frame(self, frame: Frame) -> Frame | None:
        if not self._from_start and self._starts_the_process(frame):
            return None
        return frame._replace(file=self._file(frame.file), source=self.text(frame.source))

    def _starts_the_process(self, frame: Frame) -> bool:
        """Whether a frame is of a program such as pytest, or of the line that starts one of its workers."""
        folder = os.path.dirname(os.path.join(self._folder, frame.file))
        return frame.file == "<string>" or folder == os.path.dirname(sys.executable)

    def _file(self, file: str) -> str:
        path = os.path.normpath(os.path.join(self._folder, file))
        if not (os.path.isabs(file) or os.path.isfile(path)):  # a notebook's cell, or a library's file
            return file
        name = path.removeprefix(f"{self._root}/")
        if os.path.isabs(name):
            name = f"…/{os.path.basename(path)}"
        self.files.setdefault(name, Path(path))
        return name

    def _settings(self, settings: Settings) -> Settings:
        return tuple((name, self.text(value) if isinstance(value, str) else value) for name, value in settings)

    def _name(self, name: str) -> str:
        """The name of a tensor, an op or a layer, with the folders of any path in it replaced by their checksum.

        Tensors are paired by name, so two names must stay two, and must not depend on who reads them.
        """
        return _ABSOLUTE_PATH.sub(_distinct_stand_in, self._from_root(name))

    def _without_folders(self, text: str) -> str:
        return _ABSOLUTE_PATH.sub(r"…/\g<name>", self._from_root(text))

    def _from_root(self, text: str) -> str:
        for spelling in self._spellings_of_root:
            if spelling and spelling in text:
                root = _BEGINS_A_PATH + re.escape(spelling)
                text = re.sub(rf"{root}(?![\w./-])", ".", re.sub(f"{root}/", "", text))
        return text


def _distinct_stand_in(path: re.Match[str]) -> str:
    return f"…{zlib.crc32(path[0].encode()):08x}/{path['name']}"
