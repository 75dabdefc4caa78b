"""Turns a system call on the user's files into one on the run's view of them."""

import errno
import itertools
import os
import socket
import stat
import struct
from collections.abc import Callable
from typing import NamedTuple

from bisect_repro.protection.listings import Listings
from bisect_repro.protection.lookup import Found, Lookup
from bisect_repro.protection.statuses import Layout
from bisect_repro.protection.tracing.calls import Call
from bisect_repro.protection.view import View

WORKING_FOLDER = -100
_NO_REPLACE = 1
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_PATH_ONLY, _NAMELESS_FILE = 0o10000000, 0o20000000  # O_PATH and O_TMPFILE
_FAMILY, _POINTER = struct.Struct("H"), struct.Struct("Q")
_LONGEST_FIRST_LINE = 256


class Name(NamedTuple):
    """The positions of the arguments that give a path: its text, and the open folder at which it starts."""

    text: int
    folder: int | None = None


class Redirection:
    """Each method handles one kind of call. A call that would change a file never reaches the user's own."""

    def __init__(self, view: View, mailbox: str, deliver: Callable[[str], None]) -> None:
        self.listings = Listings(view)
        self._view = view
        self._lookup = Lookup(view)
        self._mailbox = mailbox + "/"
        self._deliver = deliver
        self._socket_folders: dict[tuple[int, int], int] = {}

    # Calls that change nothing

    def looks(self, call: Call, name: Name, *, follows: bool = True) -> Found | None:
        """Returns what the call will find, unless it names no path."""
        text = call.text(name.text) if call.arguments[name.text] else ""
        if not text:
            return None
        if text.startswith(self._mailbox):
            self._deliver(text.removeprefix(self._mailbox))
            call.answer(0)
            return None
        found = self._find(call, name, text, follows or text.endswith("/"))
        if found.is_diverted:
            _raise_error_of(found)
            self._send(call, name, self._view.real(found.path), text)
        return found

    def reads_status(self, call: Call, name: Name, layout: Layout, buffer: int, *, follows: bool = True) -> None:
        """`buffer` is the position of the argument that points to where the status goes."""
        found = self.looks(call, name, follows=follows)
        if not found or found.error:
            return
        if changed := self._view.time_of_change(found.path):
            fields = layout.time(changed)
        elif original := self._view.folder_copied_to(found.path):
            # `chmod -R` gives up if a folder's inode changes while it is inside.
            fields = layout.identity(os.stat(original))
        else:
            return

        def put_fields(result: int) -> int:
            if result == 0:
                for offset, data in fields.items():
                    call.thread.write(call.arguments[buffer] + offset, data)
            return result

        call.on_return(put_fields)

    def reads_link(self, call: Call, name: Name) -> None:
        """The links in /proc name a process's files by where they really are."""
        found = self.looks(call, name, follows=False)
        if not found or found.error or not found.path.startswith("/proc/"):
            return
        real = os.readlink(found.path)
        path = self._view.name_of(real) if real.startswith("/") else real
        buffer, size = call.arguments[name.text + 1], call.integer(name.text + 2)
        if path != real and size > 0:
            text = os.fsencode(path)[:size]
            call.thread.write(buffer, text)
            call.answer(len(text))

    def gets_working_folder(self, call: Call) -> None:
        real = os.readlink(f"/proc/{call.thread.id}/cwd")
        path = self._view.name_of(real)
        if path == real:
            return
        os.stat(self._view.real(path))  # it may have been removed
        text = os.fsencode(path) + b"\0"
        if len(text) > call.arguments[1]:
            raise OSError(errno.ERANGE, "the buffer is too small")
        call.thread.write(call.arguments[0], text)
        call.answer(len(text))

    def executes(self, call: Call) -> None:
        """Linux finds a script's interpreter by itself, outside the view, so we start that in the script's place."""
        script = call.arguments[0]
        program = self.looks(call, Name(0))
        words = _interpreter_of(self._view.real(program.path)) if program and not program.error else []
        if not (program and words):
            return
        interpreter = self._find(call, Name(0), words[0], True)
        if program.is_diverted or interpreter.is_diverted:
            _raise_error_of(interpreter)
            arguments = [*map(call.place_text, words), script, *_pointers_at(call, call.arguments[1])[1:], 0]
            call.set_argument(0, call.place_text(self._view.real(interpreter.path)))
            call.set_argument(1, call.place(b"".join(map(_POINTER.pack, arguments))))

    # Calls that may change a file

    def opens(self, call: Call, name: Name, flags: int) -> None:
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        follows = not (flags & os.O_NOFOLLOW or is_exclusive)
        if flags & _NAMELESS_FILE:
            self.looks(call, name, follows=follows)
            return
        if flags & _PATH_ONLY or not flags & (_WRITES | os.O_CREAT):
            self._opens_to_read(call, name, follows)
            return
        found = self._find_to_change(call, name, follows)
        if flags & os.O_CREAT and call.text(name.text).endswith("/"):
            raise OSError(errno.EISDIR, "a folder cannot be written")
        self._check_slash(call, name, found.path)
        status = self._view.status(found.path)
        if is_exclusive or (status is None and flags & os.O_CREAT):
            real = self._view.to_create(found.path)
        elif status is None:
            raise OSError(errno.ENOENT, "no such file")
        elif flags & _WRITES and stat.S_ISREG(status.st_mode):
            real = self._view.to_write(found.path, empties=bool(flags & os.O_TRUNC))
        else:
            real = self._view.real(found.path)
        self._change_at(call, name, found, real)

    def _opens_to_read(self, call: Call, name: Name, follows: bool) -> None:
        found = self.looks(call, name, follows=follows)
        if not found or found.error:
            return
        self._view.note_reading(found.path)
        original = self._view.folder_copied_to(found.path)
        if original and os.access(self._view.real(found.path), os.R_OK):
            # `fstat` is never paused, and must give the inode that `reads_status` does.
            call.set_argument(name.text, call.place_text(original))

    def truncates(self, call: Call) -> None:
        self.opens(call, Name(0), os.O_WRONLY | (0 if call.arguments[1] else os.O_TRUNC))

    def creates(self, call: Call, name: Name, *, may_share: bool = True) -> None:
        found = self._find_to_change(call, name, False)
        self._change_at(call, name, found, self._view.to_create(found.path, may_share=may_share))

    def links(self, call: Call, old: Name, new: Name, *, follows: bool = False) -> None:
        """A second name for an original would be a way to write to it, so it becomes one for a private copy."""
        if not call.text(old.text):  # the file is given by its descriptor, which ordinary users may not do either
            raise OSError(errno.ENOENT, "no such file")
        found = self._find_to_change(call, old, follows)
        is_folder = stat.S_ISDIR(os.lstat(self._view.real(found.path)).st_mode)
        if self._view.status(self._find_to_change(call, new, False).path):
            raise OSError(errno.EEXIST, "the file exists")
        if is_folder:
            raise OSError(errno.EPERM, "a folder has one name")
        real = self._view.to_set_attributes(found.path)
        self._change_at(call, old, found, real)
        self.creates(call, new, may_share=real == found.path)

    def sets_attributes(self, call: Call, name: Name, *, follows: bool = True) -> None:
        if name.folder is not None and not (call.arguments[name.text] and call.text(name.text)):
            if private := self.copy_of_open_file(call, name.folder):
                call.set_argument(name.folder, WORKING_FOLDER)
                call.set_argument(name.text, private)
            return
        found = self._find_to_change(call, name, follows)
        self._change_at(call, name, found, self._view.to_set_attributes(found.path))

    def copy_of_open_file(self, call: Call, position: int) -> int | None:
        """If a descriptor leads to one of the user's files, copy that, and return the address of the copy's path."""
        real = self.open_original(call, position)
        if real is None:
            return None
        return call.place_text(self._view.to_set_attributes(self._view.name_of(real)))

    def open_original(self, call: Call, position: int) -> str | None:
        """The user's file that a descriptor leads to, if it does."""
        real = self._open_path(call, call.integer(position))
        is_original = real.startswith("/") and self._view.is_original(real) and os.path.lexists(real)
        return real if is_original else None

    def removes(self, call: Call, name: Name, *, as_folder: bool) -> None:
        path = self._find_to_change(call, name, False).path
        if as_folder and _last_name(call, name) == ".":
            raise OSError(errno.EINVAL, "not an entry of a folder")
        self._check_slash(call, name, path)
        self._view.remove(path, as_folder=as_folder)
        call.answer(0)

    def renames(self, call: Call, old: Name, new: Name, flags: int = 0) -> None:
        if flags & ~_NO_REPLACE:  # as many file systems answer
            raise OSError(errno.EINVAL, "two names cannot be exchanged")
        path, to = (self._find_to_change(call, name, False).path for name in (old, new))
        if {_last_name(call, old), _last_name(call, new)} & {".", ".."}:
            raise OSError(errno.EBUSY, "not an entry of a folder")
        if flags and self._view.status(to):
            raise OSError(errno.EEXIST, "the file exists")
        for name in (old, new):
            self._check_slash(call, name, path)
        self._view.rename(path, to)
        call.answer(0)

    def names_socket(self, call: Call, *, binds: bool) -> None:
        address = call.thread.read(call.arguments[1], max(call.integer(2), 0))
        family, text = address[: _FAMILY.size], os.fsdecode(address[_FAMILY.size :].partition(b"\0")[0])
        if family != _FAMILY.pack(socket.AF_UNIX) or not text:
            return
        found = self._find(call, Name(1), text, not binds)
        _raise_error_of(found)
        if binds and self._view.status(found.path):
            raise OSError(errno.EADDRINUSE, "the file exists")
        real = self._view.to_create(found.path) if binds else self._view.real(found.path)
        if found.is_diverted or real != found.path:
            address = family + os.fsencode(self._short_path(real)) + b"\0"
            call.set_argument(1, call.place(address))
            call.set_argument(2, len(address))

    def _short_path(self, real: str) -> str:
        """A socket's path has room for 107 bytes, which one in the store may exceed. This one lasts as we do."""
        folder, name = os.path.split(real)
        status = os.stat(folder)
        identity = status.st_dev, status.st_ino
        if identity not in self._socket_folders:
            self._socket_folders[identity] = os.open(folder, os.O_PATH)
        return f"/proc/{os.getpid()}/fd/{self._socket_folders[identity]}/{name}"

    # Paths

    def _find(self, call: Call, name: Name, text: str, follows: bool) -> Found:
        if text.startswith("/"):
            return self._lookup.find(text.rstrip("/") or "/", call.thread.id, follows=follows)
        real = self._open_path(call, WORKING_FOLDER if name.folder is None else call.integer(name.folder))
        if not real.startswith("/"):
            raise OSError(errno.ENOTDIR, "not a folder")
        start = self._view.name_of(real)
        found = self._lookup.find(os.path.join(start, text.rstrip("/")), call.thread.id, follows=follows)
        return found._replace(is_diverted=True) if start != real else found

    def _find_to_change(self, call: Call, name: Name, follows: bool) -> Found:
        text = call.text(name.text)
        if not text:
            raise OSError(errno.ENOENT, "no such file")
        found = self._find(call, name, text, follows)
        _raise_error_of(found)
        return found

    def _check_slash(self, call: Call, name: Name, path: str) -> None:
        """A slash at the end of a name asks for a folder. Linux would say so only after we have changed the file."""
        if not call.text(name.text).endswith("/"):
            return
        status = self._view.status(path)
        if status and not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.ENOTDIR, "not a folder")

    def _open_path(self, call: Call, descriptor: int) -> str:
        link = "cwd" if descriptor == WORKING_FOLDER else f"fd/{descriptor}"
        try:
            return os.readlink(f"/proc/{call.thread.id}/{link}")
        except FileNotFoundError as error:
            raise OSError(errno.EBADF, "no such descriptor") from error

    def _change_at(self, call: Call, name: Name, found: Found, real: str) -> None:
        if found.is_diverted or real != found.path:
            self._send(call, name, real, call.text(name.text))

    def _send(self, call: Call, name: Name, real: str, text: str) -> None:
        """Give the call another path. A slash at the end stays, since it asks for a folder."""
        call.set_argument(name.text, call.place_text(real + "/" if text.endswith("/") else real))


def _last_name(call: Call, name: Name) -> str:
    return os.path.basename(call.text(name.text).rstrip("/"))


def _raise_error_of(found: Found) -> None:
    if found.error:
        raise OSError(found.error, os.strerror(found.error))


def _interpreter_of(program: str) -> list[str]:
    """The interpreter that a script's first line names, with its argument if it has one."""
    if not (os.path.isfile(program) and os.access(program, os.R_OK | os.X_OK)):
        return []
    with open(program, "rb") as file:
        line = file.readline(_LONGEST_FIRST_LINE)
    return os.fsdecode(line[2:]).strip().split(maxsplit=1) if line.startswith(b"#!") else []


def _pointers_at(call: Call, address: int) -> list[int]:
    """A list that ends with a null pointer."""
    places = itertools.count(address, _POINTER.size)
    pointers = (int.from_bytes(call.thread.read(place, _POINTER.size), "little") for place in places)
    return list(itertools.takewhile(bool, pointers))
