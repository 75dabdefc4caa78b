"""One thing that the user has changed."""

from typing import NamedTuple

from bisect_repro.trace.events import Frame


class Edit(NamedTuple):
    """A value or a whole line in the source, or an argument of the command."""

    place: Frame | None  # today's line, or None for the command line
    old: str | None  # as it was written. Empty if it was not there, and None if that is not known
    new: str  # empty if it is gone
    name: str = ""  # what the source or the command calls the value
    is_value: bool = True  # as opposed to a whole line


def value_of(text: str | None) -> float | str | None:
    """What a literal, a word of the command or a recorded setting stands for, so that 1e-3 equals 0.001."""
    if not text or text == "None":
        return None
    try:
        return float(text)
    except ValueError:
        return text.strip("\"'")
