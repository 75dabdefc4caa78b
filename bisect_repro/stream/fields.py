"""Reads one line of a stream as typed fields. Nothing is taken on trust, and nothing unknown is passed over."""

import json
import reprlib
from collections import Counter
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from bisect_repro.trace.events import Frame, Setting, Stack

MAX_TEXT = 4096
MAX_ENTRIES = 2**16
MAX_FRAMES = 64


class LineError(Exception):
    """What is wrong with the line being read."""


class NotJsonError(LineError):
    """As the last line, with no line end, this is a write that was cut short."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise LineError(f"the key {show(repeated)} appears twice in one object")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def parse(line: str) -> "Fields":
    try:
        return Fields(_DECODER.decode(line), "the line")
    except json.JSONDecodeError as error:
        raise NotJsonError(
            f"it is not one JSON object: {error.msg.removesuffix(' at')} at column {error.pos + 1}"
        ) from None
    except RecursionError:
        raise LineError("it is nested too deeply") from None
    except ValueError:
        raise LineError("it holds a number with too many digits") from None


def show(value: object) -> str:
    """A short, printable form of anything that a line can hold."""
    return reprlib.repr(value).encode(errors="backslashreplace").decode()


def _one_of(value: str, choices: Collection[str]) -> str:
    close = get_close_matches(value[:40].lower(), choices, 1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(choices)}."


def as_text(value: Any, what: str) -> str:
    if type(value) is not str:
        raise LineError(f"{what} must be a string, not {show(value)}")
    if len(value) > MAX_TEXT:
        raise LineError(f"{what} is longer than {MAX_TEXT:,} characters")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise LineError(f"{what} is not valid Unicode. Write the stream as UTF-8") from None
    return value


def as_count(value: Any, what: str) -> int:
    whole = type(value) is int or (type(value) is float and value.is_integer())  # some languages have only floats
    if not (whole and 0 <= value < 2**63):
        raise LineError(f"{what} must be a whole number from 0 to 2**63, not {show(value)}")
    return int(value)


def as_setting(value: Any, what: str) -> Setting:
    if isinstance(value, list | dict):
        raise LineError(f"{what} must be a number, a string, true, false or null, not {show(value)}")
    return as_text(value, what) if isinstance(value, str) else value


class Fields:
    """One JSON object. An optional field that is null counts as left out."""

    def __init__(self, value: Any, what: str) -> None:
        if type(value) is not dict:
            raise LineError(f"{what} must be a JSON object, not {show(value)}")
        self._fields: dict[str, Any] = value
        self.what = what

    def only(self, *known: str) -> None:
        for name in self._fields:
            if name not in known:
                raise LineError(f"{self.what} has the unknown field {show(name)}. {_one_of(name, known)}")

    def get(self, name: str) -> Any:
        return self._fields.get(name)

    def need(self, name: str) -> Any:
        value = self._fields.get(name)
        if value is None:
            raise LineError(f"{self.what} needs the field {name!r}")
        return value

    def name(self, field: str = "name") -> str:
        if not (text := as_text(self.need(field), field)):
            raise LineError(f"{field} must not be empty")
        return text

    def text(self, name: str, default: str = "") -> str:
        value = self._fields.get(name)
        return default if value is None else as_text(value, name)

    def flag(self, name: str) -> bool:
        value = self._fields.get(name)
        if value is not None and type(value) is not bool:
            raise LineError(f"{name} must be true or false, not {show(value)}")
        return bool(value)

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        value = as_text(self.need(name), name) if default is None else self.text(name, default)
        if value not in choices:
            raise LineError(f"the {name} {show(value)} is unknown. {_one_of(value, choices)}")
        return value

    def array(self, name: str, most: int) -> list[Any]:
        value = self._fields.get(name)
        if value is not None and type(value) is not list:
            raise LineError(f"{name} must be a list, not {show(value)}")
        if value and len(value) > most:
            raise LineError(f"{name} has more than {most:,} entries")
        return value or []

    def entries(self, name: str) -> list[tuple[str, Any]]:
        """Sorted, because many languages keep an object's keys in no fixed order."""
        value = self._fields.get(name)
        items = {} if value is None else Fields(value, name)._fields
        if len(items) > MAX_ENTRIES:
            raise LineError(f"{name} has more than {MAX_ENTRIES:,} entries")
        return [(as_text(key, f"a key of {name}"), items[key]) for key in sorted(items)]

    def stack(self) -> Stack:
        return tuple(_frame(Fields(frame, "a frame of stack")) for frame in self.array("stack", MAX_FRAMES))


def _frame(fields: Fields) -> Frame:
    fields.only("file", "line", "function", "source")
    line = as_count(fields.need("line"), "line")
    return Frame(fields.name("file"), line, fields.text("function"), fields.text("source"))
