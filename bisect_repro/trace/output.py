"""What a command printed and wrote, as its first capture holds it."""

from collections.abc import Callable
from enum import IntEnum, StrEnum
from typing import Self

import msgspec
from msgspec import Struct

from bisect_repro.trace.events import Stack


class Maker(StrEnum):
    USER = "user"  # the script chose the text, or named the file
    LIBRARY = "library"  # a library did, in a call by the script
    UNKNOWN = "unknown"  # native code, another program, or a line that was not marked


class Timing(IntEnum):
    """What the clock has to do with a line, going by the names in the source."""

    NONE = 0
    UNKNOWN = 1
    REACHES = 2  # a value on it is made from the time, or from the memory in use
    DECIDES = 3  # whether it runs


class Origin(Struct, frozen=True, omit_defaults=True):
    """The line that printed a text or wrote a file."""

    maker: Maker
    stack: Stack = ()
    writers: Stack = ()  # the lines that write to a file which the first frame opens
    rank: int = 0
    is_concurrent: bool = False
    timing: Timing = Timing.UNKNOWN
    timed_names: tuple[str, ...] = ()  # the words and keys that stand before values from the clock
    timed_places: tuple[tuple[bool | None, ...], ...] = ()  # for each statement, which of its values are from the clock
    is_only_stamped: bool = False  # all that the clock gives it is the date or the time of day
    has_no_clock: bool = False  # its own words name a time, though nothing in the source reads one
    has_ids: bool = False  # a random name, a host or a temporary path reaches it
    is_constant: bool = False  # the source spells out all that it prints


class Passage(Struct, frozen=True, array_like=True):
    """Lines of text from one origin in one step."""

    origin: int  # its place among the origins
    step: int
    text: str


class Member(Struct, frozen=True, omit_defaults=True):
    """One array, number or text in a file of a known format, or bytes whose format is not known."""

    path: str
    digest: int
    type: str = ""  # of an array or a number, with its shape
    size: int = 0  # how many numbers it has
    values: bytes = b""  # the first of them, as float64
    bounds: tuple[float, float] | None = None
    sketch: bytes = b""
    text: str | None = None


class Document(Struct, omit_defaults=True):
    """A file, or with no name all that was printed."""

    name: str
    origin: int
    step: int
    passages: list[Passage] = []
    members: list[Member] = []
    rest: int | None = None  # the digest of all that there was no room to keep
    is_appended: bool = False
    saved_as: int | None = None  # if its tensors are among the events too, the digest by which their save names it
    problem: str = ""  # why it could not be read


class Output(Struct):
    origins: list[Origin]
    printed: Document
    files: list[Document]
    started: float
    ended: float
    processes: list[int]
    code: int  # a digest of the user's source files
    unseen: list[str] = []  # sentences about what may have been missed

    def renumber(self, new_step: Callable[[int], int]) -> None:
        for document in (self.printed, *self.files):
            document.step = new_step(document.step)
            document.passages = [Passage(each.origin, new_step(each.step), each.text) for each in document.passages]

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: memoryview) -> Self:
        """Raises ValueError if the bytes are malformed."""
        try:
            output = msgspec.msgpack.decode(data, type=cls)
        except msgspec.MsgspecError as error:
            raise ValueError("its output is malformed") from error
        for document in (output.printed, *output.files):
            origins = [document.origin, *(passage.origin for passage in document.passages)]
            has_whole_numbers = not any(len(each.values) % 8 or len(each.sketch) % 8 for each in document.members)
            if not (has_whole_numbers and all(0 <= origin < len(output.origins) for origin in origins)):
                raise ValueError("its output is malformed")
        return output


def delimiter_of(file: str) -> str | None:
    """What stands between the cells of a table with this name. None if it is no such table."""
    return {"csv": ",", "tsv": "\t"}.get(file.rpartition(".")[2].lower())
