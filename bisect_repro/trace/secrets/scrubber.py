"""The one place where secrets leave text: for captures, reports and bundles alike."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from bisect_repro.trace.events import Frame, Setting, Settings, Site, Slot, Stack
from bisect_repro.trace.secrets.finding import Span, find_secrets
from bisect_repro.trace.secrets.names import REDACTED, Suspicion, is_plain, is_secret, suspicion_of

_OPTION = re.compile(r"[-+]*[A-Za-z_][\w.-]*")
_NEXT_IN_LIST = re.compile(r"[,;&][-+]*[\w.-]{1,80}=")
_REMEMBERED = 2**14
_SHORTEST_SOUGHT = 8
_MOST_SOUGHT = 256


class SecretScrubber:
    """Replaces secrets with one fixed word, so two texts that differ only in a secret become equal.

    A secret is known by its name or its form. Those in this process's arguments and environment, and in each command
    that passes through, are also sought wherever else they turn up.
    """

    def __init__(self) -> None:
        self._sought: list[str] = []
        self._variable_count = 0
        self.text = lru_cache(maxsize=_REMEMBERED)(self._scrub)
        self._stack = lru_cache(maxsize=_REMEMBERED)(self._scrub_stack)
        self._changed_settings = lru_cache(maxsize=_REMEMBERED)(self._scrub_settings)
        self._names = lru_cache(maxsize=_REMEMBERED)(self._scrub_names)
        self.learn_from(sys.argv)
        self._follow_environment()

    def learn_from(self, command: Sequence[str]) -> None:
        self._seek(word[start:end] for word, spans in self._spans_by_word(command) for start, end in spans)

    def _follow_environment(self) -> None:
        """Learn from variables that were added since the last look, as a script does that loads a .env file."""
        if len(os.environ) == self._variable_count:
            return
        self._variable_count = len(os.environ)
        variables = [(name, os.environ.get(name, "")) for name in list(os.environ)]
        self._seek(value for name, value in variables if is_secret(name, value))

    def _seek(self, secrets: Iterable[str]) -> None:
        new = {secret for secret in secrets if self._is_unmistakable(secret)} - {*self._sought, REDACTED}
        if new:
            self._sought = sorted({*self._sought, *new}, key=lambda secret: (-len(secret), secret))[:_MOST_SOUGHT]
            for cache in (self.text, self._stack, self._changed_settings, self._names):
                cache.cache_clear()

    def _is_unmistakable(self, secret: str) -> bool:
        """Whether a secret can be replaced everywhere. An ordinary word, number or path would garble other text."""
        if len(secret) < _SHORTEST_SOUGHT or secret.isdigit() or secret.startswith("/"):
            return False
        return not is_plain(secret) or any(character.isdigit() for character in secret)

    def _scrub(self, text: str) -> str:
        for secret in self._sought:
            text = text.replace(secret, REDACTED)
        return _without(text, find_secrets(text))

    def _hides_argument(self, name: str, value: str) -> bool:
        return is_secret(name, value)

    def command(self, words: Sequence[str]) -> list[str]:
        self.learn_from(words)
        return [self.text(_without(word, spans)) for word, spans in self._spans_by_word(words)]

    def _spans_by_word(self, words: Sequence[str]) -> Iterator[tuple[str, list[Span]]]:
        previous = ""
        for word in words:
            yield word, self._spans_in_argument(previous, word)
            previous = word

    def _spans_in_argument(self, previous: str, word: str) -> list[Span]:
        """Unlike in other text, a value here is known to run to the end of its word, spaces and all."""
        # Some programs take `--opts NAME VALUE`, with no dashes before the name.
        names_it = previous.startswith("-") or suspicion_of(previous) is Suspicion.STRONG
        is_a_value = names_it and _OPTION.fullmatch(previous) and not word.startswith("--")
        if is_a_value and self._hides_argument(previous, word):
            return [(0, len(word))]
        name, _, value = word.partition("=")
        if _OPTION.fullmatch(name) and not _NEXT_IN_LIST.search(value) and self._hides_argument(name, value):
            return [(len(name) + 1, len(word))]
        return find_secrets(word)

    def setting(self, name: str, value: Setting) -> Setting:
        if type(value) is not float and is_secret(name, str(value)):
            return REDACTED
        return self.text(value) if isinstance(value, str) else value

    def capture(self, sites: list[Site], notes: dict[str, list[Any]]) -> tuple[list[Site], dict[str, list[Any]]]:
        """All the text of a capture. The notes go first, since the command among them names secrets to seek."""
        scrubbed_notes = {name: list(map(self.note, values)) for name, values in notes.items()}
        return list(map(self.site, sites)), scrubbed_notes

    def note(self, value: object) -> Any:
        self._follow_environment()
        return self.json(value)

    def json(self, value: Any, key: str = "") -> Any:
        """A copy of nested lists and mappings, with all text scrubbed. Tuples become lists."""
        if isinstance(value, dict):
            return {self._field_name(name): self.json(item, str(name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            if key == "command" and all(isinstance(word, str) for word in value):
                return self.command(value)
            return [item if type(item) is int else self.json(item) for item in value]
        if isinstance(value, str | PurePath | BaseException):
            return self.setting(key, str(value))
        return self.setting(key, value) if type(value) is int else value

    def _field_name(self, name: object) -> object:
        return self.text(name) if isinstance(name, str) else name

    def site(self, site: Site) -> Site:
        self._follow_environment()
        return site._replace(
            op=self.text(site.op),
            slots=self._slots(site.slots),
            stack=self._stack(site.stack),
            library=site.library and self._frame(site.library),
            module=site.module and self.text(site.module),
            model=site.model and self.text(site.model),
            via=self.text(site.via),
            arguments=self._changed_settings(site.arguments) or site.arguments,
            settings=self._changed_settings(site.settings) or site.settings,
        )

    def _scrub_stack(self, stack: Stack) -> Stack:
        return tuple(map(self._frame, stack))

    def _frame(self, frame: Frame) -> Frame:
        return Frame(self.text(frame.file), frame.line, self.text(frame.function), self.text(frame.source))

    def _slots(self, slots: tuple[Slot, ...]) -> tuple[Slot, ...]:
        names = tuple([slot.name for slot in slots])
        scrubbed = self._names(names)
        if scrubbed == names:
            return slots
        return tuple(slot._replace(name=name) for slot, name in zip(slots, scrubbed, strict=True))

    def _scrub_settings(self, settings: Settings) -> Settings | None:
        """None if nothing changes. A cached copy would not do, since a cache takes 1 and True for the same."""
        names = self._names(tuple(name for name, _ in settings))
        values = [self.setting(name, value) for name, value in settings]
        scrubbed = tuple(zip(names, values, strict=True))
        return None if scrubbed == settings else scrubbed

    def _scrub_names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Scrub the names of operands and keep them distinct, or a difference in one of two would go unseen."""
        scrubbed = tuple(map(self.text, names))
        if len(set(scrubbed)) == len(set(names)):
            return scrubbed
        changed = dict.fromkeys(name for name, new in zip(names, scrubbed, strict=True) if new != name)
        suffixes = {name: f" #{number}" for number, name in enumerate(changed, 1)}
        return tuple(new + suffixes.get(name, "") for name, new in zip(names, scrubbed, strict=True))


def _without(text: str, spans: list[Span]) -> str:
    if not spans:
        return text
    parts, position = [], 0
    for start, end in spans:
        parts += [text[position:start], REDACTED]
        position = end
    return "".join([*parts, text[position:]])
