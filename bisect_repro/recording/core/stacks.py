"""The user's own frames at the moment of an event, and the innermost frame of a library beneath them."""

import contextlib
import copy
import functools
import io
import linecache
import os
import sys
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from types import FrameType, ModuleType

from bisect_repro import version
from bisect_repro.trace.events import Frame, Stack

_OUR_FOLDER = os.path.dirname(version.__file__) + os.sep
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_TYPED_IN = ("<stdin>", "<string>", "<ipython-input", "<python-input", "<console>")
_MAX_DEPTH = 32
_MAX_SOURCE = 300
_MAX_NODES = 100_000


class Owner(Enum):
    USER = "user"
    LIBRARY = "library"
    STANDARD = "standard library"
    OURS = "bisect-repro"


class Node:
    """One distinct stack. Nodes are shared, so identity is a cheap key."""

    __slots__ = ("callees", "frames", "library", "users")

    def __init__(self, frames: Stack, library: Frame | None = None, users: "Node | None" = None) -> None:
        self.frames = frames
        self.library = library
        self.users = users or self  # the node for the user's frames, whatever library runs beneath them
        self.callees: dict[tuple[str, int, str], Node] = {}


class Stacks:
    def __init__(self, frameworks: Collection[str] = ()) -> None:
        """A line inside one of `frameworks` says no more than the op does, so it is never a node's library."""
        self._frameworks = frameworks
        self._library_files: dict[str, str] = {}  # each with its name from the folder that it is installed in
        self._unshown_files: set[str] = set()  # the frameworks', the standard library's and ours
        self.library_folders: list[str] = []
        # A frame whose stack is known. Walks stop there, which keeps them short inside deep models.
        self.anchor: tuple[FrameType | None, Node]
        # For frameworks that run a rewritten copy of the user's function.
        self.original_line: Callable[[tuple[str, int, str]], tuple[str, int, str]] = lambda line: line
        self._root = Node(())
        self._full_names: dict[str, str] = {}
        self._owners: dict[str, Owner] = {}
        self.folder = os.getcwd() + os.sep
        self._nodes = 0
        self.anchor = None, self._root

    def for_another_thread(self) -> "Stacks":
        """The same knowledge of files and stacks, with an anchor of its own."""
        other = copy.copy(self)
        other.anchor = None, self._root
        return other

    def at(self, frame: FrameType | None) -> Node:
        stop, node = self.anchor
        while frame is not stop and frame and frame.f_code.co_filename in self._unshown_files:
            frame = frame.f_back
        if frame is stop:
            return node
        owners, user, library_files = self._owners, Owner.USER, self._library_files
        lines: list[tuple[str, int, str]] = []
        in_library = None
        while frame is not stop:
            if frame is None:
                node = self._root
                break
            code = frame.f_code
            file = code.co_filename
            if (owners.get(file) or self.owner(file)) is user:
                lines.append((file, frame.f_lineno, code.co_name))
            elif file in library_files and not (lines or in_library):
                in_library = file, frame.f_lineno, code.co_qualname
            frame = frame.f_back
        while lines:
            line = lines.pop()
            node = node.users.callees.get(line) or self._extend(node.users, line)
        if in_library:
            node = node.users.callees.get(in_library) or self._enter_library(node.users, in_library)
        return node

    def anchor_deeper(self, frame: FrameType, node: Node) -> None:
        """Let later walks stop at a frame that adds nothing to the anchor's stack. This keeps the frame's variables."""
        stop, known = self.anchor
        if node is known and stop and frame.f_back is not stop and frame.f_code.co_filename in self._unshown_files:
            self.anchor = frame, node

    def within(self, caller: Node | None, lines: Sequence[tuple[str, int, str]]) -> Node:
        """The stack of work that runs under `caller`, and that a compiler traced at these lines, innermost first."""
        node = caller.users if caller else self._root
        for line in reversed(lines):
            if self.owner(line[0]) is Owner.USER:
                node = node.users.callees.get(line) or self._extend(node.users, line)
            elif line[0] in self._library_files:
                node = node.users.callees.get(line) or self._enter_library(node.users, line)
        return node

    def via(self, frame: FrameType | None) -> str:
        """The name of the library function running in a frame, or "" for the user's own code."""
        if frame is None or self.owner(frame.f_code.co_filename) is not Owner.LIBRARY:
            return ""
        return frame.f_code.co_qualname

    def owner(self, file: str) -> Owner:
        owner = self._owners.get(file)
        if owner is None:
            owner = self._owners[file] = self._classify(file)
            if owner is Owner.LIBRARY and (parts := split_installed(file)):
                name = parts[1].replace(os.sep, "/")
                if name.partition("/")[0] not in self._frameworks:
                    self._library_files[file] = name
            if owner is not Owner.USER and file not in self._library_files:
                self._unshown_files.add(file)
        return owner

    def is_plain_library(self, file: str) -> bool:
        """Whether a file belongs to an installed library other than a framework."""
        return self.owner(file) is Owner.LIBRARY and file in self._library_files

    def is_own(self, file: str) -> bool:
        """As `owner`, for a file that has not been on a stack."""
        return self._classify(file) is Owner.USER

    def own_modules(self) -> list[ModuleType]:
        """The imported modules that are the user's own.

        One file decides for its whole package, since a framework has thousands.
        """
        is_users = {"__main__": True}
        found = []
        for name, module in sys.modules.copy().items():
            package = name.partition(".")[0]
            if is_users.get(package) is False or type(module) is not ModuleType:
                continue
            file = vars(module).get("__file__")
            if package not in is_users and type(file) is str:
                is_users[package] = self.is_own(file)
            if is_users.get(package):
                found.append(module)
        return found

    def importing_a_library(self, frame: FrameType | None) -> bool:
        while frame and self.owner(frame.f_code.co_filename) is not Owner.USER:
            if frame.f_code.co_filename.startswith("<frozen importlib"):
                return True
            frame = frame.f_back
        return False

    def frame(self, file: str, line: int, function: str) -> Frame:
        source = linecache.getline(file, line).strip()[:_MAX_SOURCE]
        name = _name_of_cell(file) or file.removeprefix(self.folder)
        self._full_names[name] = file
        return Frame(name, line, function, source)

    def short_frame(self, file: str, line: int, function: str) -> Frame:
        """A library's file goes by its name from the folder that it is installed in."""
        frame = self.frame(file, line, function)
        return frame._replace(file=self._library_files[file]) if self.is_plain_library(file) else frame

    def full_name(self, name: str) -> str:
        """The file that a frame's name stands for."""
        return self._full_names.get(name, name)

    def _extend(self, caller: Node, line: tuple[str, int, str]) -> Node:
        self._nodes += 1
        if self._nodes > _MAX_NODES:  # generated code can make new stacks forever
            self._nodes = 0
            self._root.callees.clear()
        file, number, function = self.original_line(line)
        frames = (self.frame(file, number or 0, function), *caller.frames[: _MAX_DEPTH - 1])
        # Code run from a string is a launcher's or a generated method, unless it is all there is.
        node = caller.callees[line] = Node(tuple(frame for frame in frames if frame.file != "<string>") or frames)
        return node

    def _enter_library(self, caller: Node, line: tuple[str, int, str]) -> Node:
        file, number, function = line
        frame = self.short_frame(file, number or 0, function)
        node = caller.callees[line] = Node(caller.frames, frame, caller)
        return node

    def _classify(self, file: str) -> Owner:
        if file.startswith("<"):
            if file.startswith(_TYPED_IN):
                return Owner.USER
            return Owner.STANDARD if file.startswith("<frozen") else Owner.LIBRARY
        if file.startswith(_OUR_FOLDER):
            return Owner.OURS
        if file.startswith(tuple(self.library_folders)):
            return Owner.LIBRARY
        if parts := split_installed(file):
            return Owner.USER if _in_main_package(parts[1]) else Owner.LIBRARY
        return Owner.STANDARD if file.startswith(_STANDARD_FOLDER) else Owner.USER


def _name_of_cell(file: str) -> str | None:
    """A notebook's cell as IPython's own tracebacks name it, such as "Cell In[3]". None for any other file."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    describe = getattr(getattr(get_shell and get_shell(), "compile", None), "format_code_name", None)
    parts = describe(file) if describe else None
    return " ".join(parts) if parts else None


def split_installed(file: str) -> tuple[str, str] | None:
    """The folder that a file is installed in, and its name from there."""
    for marker in _INSTALLED:
        before, found, name = file.rpartition(marker)
        if found:
            return before + marker, name
    for entry in sys.path:  # as after `pip install --target`
        folder = os.path.join(entry, "") if type(entry) is str and os.path.isabs(entry) else None
        if folder and file.startswith(folder) and file.removeprefix(folder).split(os.sep)[0] in _installed_in(folder):
            return folder, file.removeprefix(folder)
    return None


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """The packages and modules that pip has put in a folder, which may hold the user's own code too."""
    names = set()
    with contextlib.suppress(OSError):
        for entry in os.listdir(folder):
            if entry.endswith(".dist-info"):
                with contextlib.suppress(OSError), io.FileIO(os.path.join(folder, entry, "RECORD")) as record:
                    lines = record.readall().decode(errors="replace").splitlines()
                    names |= {line.partition(",")[0].partition("/")[0] for line in lines}
    return frozenset(names)


_LAUNCHERS = frozenset(
    {"pytest", "_pytest", "IPython", "ipykernel", "ipykernel_launcher", "torch", "coverage", "debugpy", "pip", "joblib"}
)


def _in_main_package(installed_name: str) -> bool:
    """An installed package is the user's code when `python -m` or its console script started the process."""
    package = installed_name.split(os.sep)[0].removesuffix(".py")
    main = vars(sys.modules["__main__"]) if "__main__" in sys.modules else {}
    if main.get("__spec__"):
        started = [main["__spec__"].name]
    elif os.path.dirname(main.get("__file__") or "") == os.path.dirname(sys.executable):
        started = [getattr(value, "__module__", None) for value in main.values() if callable(value)]
    else:
        return False
    return package not in _LAUNCHERS and any(str(name).split(".")[0] == package for name in started)
