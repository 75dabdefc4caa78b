"""How a note is declared: a struct of typed fields, with its stored name and what a baseline keeps of it."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, ClassVar, Literal, Self, TypeVar

import msgspec


class Keeps(Enum):
    """What a baseline keeps of the notes of one name."""

    NOTHING = auto()
    ALL = auto()
    SORTED = auto()  # all, since the order in which they were written depends on timing
    MERGED = auto()  # one, in which the fields of later notes override those of earlier ones
    LAST = auto()


class CaptureNote(msgspec.Struct, frozen=True, rename=lambda field: field.replace("_", " ")):
    """A fact about a run that is no event. It is stored as an object, with spaces for the underscores in its fields."""

    stored_name: ClassVar[str]
    baseline_keeps: ClassVar[Keeps]
    set_order: ClassVar[Literal["deterministic"] | None] = None  # a note that holds sets has them sorted

    def stored(self) -> tuple[str, Any]:
        """Its name and value, for the json module. Unlike msgspec's JSON, that keeps NaN and lone surrogates."""
        return self.stored_name, msgspec.to_builtins(self, enc_hook=_plain, order=self.set_order)

    @classmethod
    def from_stored(cls, value: object) -> Self:
        """Raises ValueError for a value that does not fit the declaration."""
        return decode(value, cls, cls.stored_name)


class BareNote(CaptureNote, frozen=True, array_like=True):
    """A note with one field, which is stored with no object around it."""

    def stored(self) -> tuple[str, Any]:
        name, (value,) = super().stored()
        return name, value

    @classmethod
    def from_stored(cls, value: object) -> Self:
        return super().from_stored([value])


_Decoded = TypeVar("_Decoded")
_Note = TypeVar("_Note", bound=CaptureNote)

DECLARED: dict[str, type[CaptureNote]] = {}  # by stored name


def declare(name: str, baseline: Keeps = Keeps.NOTHING) -> Callable[[type[_Note]], type[_Note]]:
    """Give a note its stored name, and say what a baseline keeps of it."""

    def register(kind: type[_Note]) -> type[_Note]:
        kind.stored_name, kind.baseline_keeps = name, baseline
        DECLARED[name] = kind
        return kind

    return register


def decode(value: object, kind: type[_Decoded], name: str) -> _Decoded:
    """The JSON of a line of metadata, as a type. Raises ValueError if it does not fit."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise ValueError(f"a line of {name!r} is malformed") from error


def _plain(value: object) -> object:
    """What is stored for a value of another type than JSON's, such as NumPy's float or PyTorch's version."""
    if isinstance(value, float):
        return float(value)
    if isinstance(value, int):
        return int(value)
    return str(value)
