"""The one place where secrets leave text: for captures, reports and bundles alike."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from bisect_repro.trace.events import Frame, Setting, Settings, Site, Slot, Stack, is_frame
from bisect_repro.trace.secrets.harmless import REDACTED, is_harmless, mask_of, masked
from bisect_repro.trace.secrets.names import Span, Suspicion, is_secret, secrets_in, suspicion_of

# A capture's `scrubbed` field. It is True in those of the releases that masked nothing.
SCRUBBING = 2

# The notes, and fields of notes and reports, that hold text of the user's or of an error.
_USERS_FIELDS = frozenset({"reason", "problem", "blind spot", "equations", "diff"})
_COMMAND_FIELDS = ("command", "against")

_OPTION = re.compile(r"[-+]*[A-Za-z_][\w.-]*")
_NEXT_IN_LIST = re.compile(r"[,;&][-+]*[\w.-]{1,80}=")
_PLAIN_WORDS = re.compile(r"[A-Za-z_./: ~-]*")
_LONG_NAME = re.compile(r"(?<![\w-])[\w-]*?[A-Za-z0-9]{20}[\w-]*+")
_REMEMBERED = 2**14
_SHORTEST_PASSWORD = 4
_SHORTEST_SOUGHT = 8
_MOST_SOUGHT = 256
_MOST_ROUNDS = 4


class SecretScrubber:
    """Hides secrets in two ways.

    A value that is known to be a secret becomes one fixed word, in all text, so two texts that differ only in it become
    equal. It is known by its name, or from this process's arguments and environment, or from a command that passed
    through. In the user's own text, whatever else is not harmless is masked. The names of files, ops and layers and the
    facts about the machine are not, since they are of use only as they are.
    """

    def __init__(self) -> None:
        self.sought: list[str] = []  # the values that are taken out of all text
        self._known: set[str] = set()  # with those that are too plain to be sought in all text
        self._variable_count = 0
        self.text = lru_cache(maxsize=_REMEMBERED)(self._scrub)
        self.user_text = lru_cache(maxsize=_REMEMBERED)(self._scrub_and_mask)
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
        unknown = set(secrets) - self._known - {REDACTED}
        self._known |= unknown
        if new := set(filter(self._is_unmistakable, unknown)):
            self.sought = sorted({*self.sought, *new}, key=lambda secret: (-len(secret), secret))[:_MOST_SOUGHT]
            for cache in (self.text, self.user_text, self._stack, self._changed_settings, self._names):
                cache.cache_clear()

    def _is_unmistakable(self, secret: str) -> bool:
        """Whether a secret can be replaced everywhere. An ordinary word, number or path would garble other text."""
        if len(secret) < _SHORTEST_SOUGHT or secret.isdigit() or secret.startswith("/"):
            return False
        return not (is_harmless(secret) and _PLAIN_WORDS.fullmatch(secret))

    def _scrub(self, text: str) -> str:
        text = self.without_known(text)
        return _without(text, secrets_in(text))

    def without_known(self, text: str) -> str:
        """Take out only the values that are known to be secrets. This is quick, however long the text."""
        for secret in self.sought:
            text = text.replace(secret, REDACTED)
        return text

    def result_text(self, text: str) -> str:
        """Scrub text that may be a result. What only looks like a secret gets a mask, so that a difference shows."""
        text = self.without_known(text)
        for start, end in reversed(secrets_in(text)):
            text = text[:start] + mask_of(text[start:end]) + text[end:]
        return masked(text)

    def _scrub_and_mask(self, text: str) -> str:
        # A mask changes how the text beside it reads. The result must be final, since it is scrubbed again later.
        for _ in range(_MOST_ROUNDS):
            before, text = text, masked(self._scrub(text))
            if text == before:
                break
        return text

    def error_text(self, text: str) -> str:
        """Scrub a log or an error. It may quote a password, so even a secret that is a plain word is sought."""
        passwords = [secret for secret in self._known if len(secret) >= _SHORTEST_PASSWORD]
        for password in sorted(passwords, key=len, reverse=True)[:_MOST_SOUGHT]:
            text = re.sub(rf"(?<![A-Za-z0-9<]){re.escape(password)}(?![A-Za-z0-9])", REDACTED, text)
        return self.user_text(text)

    def _hides_argument(self, name: str, value: str) -> bool:
        return is_secret(name, value)

    def command(self, words: Sequence[str]) -> list[str]:
        self.learn_from(words)
        return [self.user_text(_without(word, spans)) for word, spans in self._spans_by_word(words)]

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
        return secrets_in(word)

    def _setting(self, name: str, value: Setting, is_users: bool) -> Setting:
        if type(value) is not float and is_secret(name, str(value)):
            return REDACTED
        if not isinstance(value, str):
            return value
        return self.user_text(value) if is_users else self.text(value)

    def capture(self, sites: list[Site], notes: dict[str, list[Any]]) -> tuple[list[Site], dict[str, list[Any]]]:
        """All the text of a capture. The notes go first, since the command among them names secrets to seek."""
        scrubbed_notes = {name: [self.note(name, value) for value in values] for name, values in notes.items()}
        return list(map(self.site, sites)), scrubbed_notes

    def note(self, name: str, value: object) -> Any:
        self._follow_environment()
        return self.json(value, is_users=name in _USERS_FIELDS)

    def json(self, value: Any, key: str = "", is_users: bool = False) -> Any:
        """A copy of nested lists and mappings, with all text scrubbed. Tuples become lists."""
        is_variable = key.isupper() and len(key) > 1  # A and B are the runs
        is_users = is_users or is_variable or key in _USERS_FIELDS
        if isinstance(value, dict):
            return {self._field_name(name): self.json(item, str(name), is_users) for name, item in value.items()}
        if is_frame(value):
            return list(self._frame(Frame(*value)))
        if isinstance(value, list | tuple):
            if key in _COMMAND_FIELDS and all(isinstance(word, str) for word in value):
                return self.command(value)
            return [item if type(item) is int else self.json(item, "", is_users) for item in value]
        if isinstance(value, str | PurePath | BaseException):
            return self._setting(key, str(value), is_users)
        return self._setting(key, value, is_users) if type(value) is int else value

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
            arguments=self._changed_settings(site.arguments, True) or site.arguments,
            settings=self._changed_settings(site.settings, False) or site.settings,
        )

    def _scrub_stack(self, stack: Stack) -> Stack:
        return tuple(map(self._frame, stack))

    def _frame(self, frame: Frame) -> Frame:
        return Frame(self.text(frame.file), frame.line, self.text(frame.function), self.user_text(frame.source))

    def _slots(self, slots: tuple[Slot, ...]) -> tuple[Slot, ...]:
        names = tuple([slot.name for slot in slots])
        scrubbed = self._names(names)
        if scrubbed == names:
            return slots
        return tuple(slot._replace(name=name) for slot, name in zip(slots, scrubbed, strict=True))

    def _scrub_settings(self, settings: Settings, is_users: bool) -> Settings | None:
        """None if nothing changes. A cached copy would not do, since a cache takes 1 and True for the same."""
        names = self._names(tuple(name for name, _ in settings))
        values = [self._setting(name, value, is_users) for name, value in settings]
        scrubbed = tuple(zip(names, values, strict=True))
        return None if scrubbed == settings else scrubbed

    def _scrub_names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Scrub the names of operands and keep them distinct, or a difference in one of two would go unseen."""
        scrubbed = tuple(_LONG_NAME.sub(_unless_harmless, self.text(name)) for name in names)
        if len(set(scrubbed)) == len(set(names)):
            return scrubbed
        changed = dict.fromkeys(name for name, new in zip(names, scrubbed, strict=True) if new != name)
        suffixes = {name: f" #{number}" for number, name in enumerate(changed, 1)}
        return tuple(new + suffixes.get(name, "") for name, new in zip(names, scrubbed, strict=True))


def _unless_harmless(name: re.Match[str]) -> str:
    return name[0] if is_harmless(name[0]) else REDACTED


def _without(text: str, spans: list[Span]) -> str:
    if not spans:
        return text
    parts, position = [], 0
    for start, end in spans:
        parts += [text[position:start], REDACTED]
        position = end
    return "".join([*parts, text[position:]])
