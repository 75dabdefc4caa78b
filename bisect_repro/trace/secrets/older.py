"""Lets a new capture agree with one of a release that masked nothing.

Those releases redacted the tokens of well-known services, of which a new capture has a mask. Nothing is left to
compare such a mask with, so the new capture's text is replaced by the old one's wherever it fits.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from bisect_repro.trace.events import Frame, Site, is_frame
from bisect_repro.trace.secrets.harmless import REDACTED

_Change = Callable[[Hashable, str], str]  # from a text's place and the text to a new text

_MOST_TRIED = 256


class Redactions:
    """The texts of an older capture in which something was redacted."""

    def __init__(self, sites: list[Site], notes: dict[str, list[Any]]) -> None:
        self._texts: set[tuple[Hashable, str]] = set()
        self._redacted: dict[Hashable, list[str]] = defaultdict(list)
        for site in sites:
            _changed_site(site, self._learn)
        _changed_note(notes, "", self._learn)
        self._older_form = cache(self._find_older_form)

    def __bool__(self) -> bool:
        return bool(self._redacted)

    def site(self, site: Site) -> Site:
        """A newer capture's site, with the older one's texts where they fit."""
        return _changed_site(site, self._older_form)

    def notes(self, notes: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """The same for its notes."""
        return dict(_changed_note(notes, "", self._older_form))

    def _learn(self, place: Hashable, text: str) -> str:
        if REDACTED in text and (place, text) not in self._texts:
            self._redacted[place].append(text)
        self._texts.add((place, text))
        return text

    def _find_older_form(self, place: Hashable, text: str) -> str:
        if (place, text) in self._texts:
            return text
        candidates = self._redacted.get(place, [])[:_MOST_TRIED]
        return next((older for older in candidates if _fits(text, older)), text)


def _fits(text: str, older: str) -> bool:
    """Whether the two are equal apart from what is redacted in the older."""
    first, *middle, last = older.split(REDACTED)
    if not text.startswith(first):
        return False
    rest = text.removeprefix(first)
    for part in filter(None, middle):
        _, found, rest = rest.partition(part)
        if not found:
            return False
    return rest.endswith(last)


def _changed_site(site: Site, change: _Change) -> Site:
    return site._replace(
        stack=tuple(_changed_frame(frame, change) for frame in site.stack),
        library=site.library and _changed_frame(site.library, change),
        arguments=tuple((name, _changed_note(value, name, change)) for name, value in site.arguments),
    )


def _changed_frame(frame: Frame, change: _Change) -> Frame:
    return frame._replace(source=change(("line in", frame.function), frame.source))


def _changed_note(value: Any, place: Hashable, change: _Change) -> Any:
    if isinstance(value, dict):
        return {name: _changed_note(item, name, change) for name, item in value.items()}
    if is_frame(value):
        return list(_changed_frame(Frame(*value), change))
    if isinstance(value, list):
        return [_changed_note(item, (place, position), change) for position, item in enumerate(value)]
    return change(place, value) if isinstance(value, str) else value
