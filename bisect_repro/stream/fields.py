"""Reads the JSON of one line into the struct that declares its fields, and says in plain words why it does not fit."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Collection
from difflib import get_close_matches
from enum import EnumType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

MAX_TEXT = 4096
MAX_ENTRIES = 2**16

# An error says that a field "must be" its description.
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_UNICODE = r"\A[^\ud800-\udfff]*\Z"
Text = Annotated[str, Meta(max_length=MAX_TEXT, pattern=_UNICODE, description="a string")]
Name = Annotated[
    str, Meta(min_length=1, max_length=MAX_TEXT, pattern=_UNICODE, description="a string that is not empty")
]
Flag = Annotated[bool, Meta(description="true or false")]
Plain = Annotated[Text | int | float | bool | None, Meta(description="a number, a string, true, false or null")]
_WholeFloat = Annotated[float, Meta(ge=0, lt=2.0**63, multiple_of=1)]  # some languages have only floats
Count = Annotated[
    Annotated[int, Meta(ge=0, le=2**63 - 1)] | _WholeFloat, Meta(description="a whole number from 0 to 2**63")
]

_Fields = TypeVar("_Fields", bound=Struct)


def list_of(most: int) -> Meta:
    return Meta(max_length=most, description="a list")


def object_of(most: int) -> Meta:
    return Meta(max_length=most, description="a JSON object")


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


def parse(line: str) -> dict[str, Any]:
    try:
        return _as_object(_DECODER.decode(line), "the line")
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


def _as_object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise LineError(f"{what} must be a JSON object, not {show(value)}")
    return value


def read(kind: type[_Fields], value: object, what: str) -> _Fields:
    """One JSON object, as the struct that declares its fields. A field that is null counts as left out."""
    fields = _as_object(value, what)
    for name in fields:
        if name not in kind.__struct_fields__:
            raise LineError(f"{what} has the unknown field {show(name)}. {_one_of(name, kind.__struct_fields__)}")
    given = {name: item for name, item in fields.items() if item is not None}
    try:
        return msgspec.convert(given, kind)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        # msgspec words its errors for Python programmers, so find the field again and say it plainly.
        for field in msgspec.structs.fields(kind):
            if field.name in given:
                check(given[field.name], field.type, field.name)
            elif field.required:
                raise LineError(f"{what} needs the field {field.name!r}") from None
        raise LineError(str(error)) from None


def check(value: object, kind: Any, what: str) -> None:
    """Raise a LineError that gives the cause, unless the value is of this type."""
    try:
        msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeEncodeError):
        raise LineError(_fault(value, kind, what)) from None


def _fault(value: object, kind: Any, what: str) -> str:
    """Why a value is not of a type: one with a description, a set of choices, or either of these or None."""
    if isinstance(value, str) and len(value) > MAX_TEXT:
        return f"{what} is longer than {MAX_TEXT:,} characters"
    if isinstance(value, str) and _SURROGATE.search(value):
        return f"{what} is not valid Unicode. Write the stream as UTF-8"
    if isinstance(kind, EnumType):
        return unknown(value, list(map(str, kind)), what)
    if get_origin(kind) is Literal:
        return unknown(value, get_args(kind), what)
    if get_origin(kind) is not Annotated:
        return _fault(value, get_args(kind)[0], what)
    container, meta = get_args(kind)
    if isinstance(value, list | dict) and type(value) is get_origin(container):
        if len(value) > meta.max_length:
            return f"{what} has more than {meta.max_length:,} entries"
        _check_entries(value, get_args(container)[-1], what)
    return f"{what} must be {meta.description}, not {show(value)}"


def _check_entries(entries: list[Any] | dict[str, Any], kind: Any, what: str) -> None:
    if isinstance(entries, list):
        for entry in entries:
            check(entry, kind, f"each entry of {what}")
        return
    for key, entry in entries.items():
        check(key, Text, f"a key of {what}")
        check(entry, kind, f"{show(key)} in {what}")


def unknown(value: object, choices: Collection[str], what: str) -> str:
    return f"the {what} {show(value)} is unknown. {_one_of(str(value), choices)}"
