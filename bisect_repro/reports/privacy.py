"""Takes home directories and user and host names, as well as secrets, out of text that is about to be shared."""

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Iterable, Sequence
from typing import Any

from bisect_repro.trace.secrets.harmless import MASK, REDACTED
from bisect_repro.trace.secrets.names import words_of
from bisect_repro.trace.secrets.scrubber import SecretScrubber

_HOME = re.compile(
    rf"""(?:(?<![\w.~-])(?:/[\w.-]+)*?/(?:home\d*|homes|Users)/|\b[A-Za-z]:[\\/]+Users[\\/]+)([\w.@-]+|{MASK})"""
    r"""|(?<![\w.~/-])/root(?![\w.-])"""
)
# It may be a key or only a checksum. A capture keeps it in the name of a file, which must still lead to that file.
_LONG_HEXADECIMAL = r"(?<![\w-])[0-9a-fA-F]{32,}(?![\w-])"
# These name nobody, and replacing them would garble ordinary code.
_COMMON_NAMES = frozenset(
    {"root", "user", "admin", "ubuntu", "runner", "localhost", "test", "dev", "app", "work", "data", "shared"}
    | {"train", "model", "python", "torch", "linux", "debian", "server", "worker", "node", "host", "gpu", "cuda"}
)
_DISTINCTIVE_LENGTH = 5
_IDENTITY_WORDS = frozenset({"user", "username", "login", "email", "host", "hostname", "addr", "address", "endpoint"})
# A name from the command line is sought everywhere else too, unless it could be a plain word or number.
_UNMISTAKABLE = re.compile(r"(?=.*[^A-Za-z_])(?=.*\D).{6,}|.{12,}")
# Our own words, on which renderers and other programs rely.
_VOCABULARY = frozenset({"verdict", "cause", "confidence", "phase", "alternatives", "state", "level", "status", "kind"})


class Scrubber(SecretScrubber):
    """Knows this machine's names, and learns those of the machines that made the captures from their paths."""

    def __init__(self, commands: Iterable[Sequence[str]] = (), paths: Iterable[str] = ()) -> None:
        super().__init__()
        texts = list(paths)
        for command in commands:
            self.learn_from(command)
            texts += command
        self._rules = [(_LONG_HEXADECIMAL, REDACTED), *_rules_for_names_in(texts)]

    def json(self, value: Any, key: str = "", is_users: bool = False) -> Any:
        if key in _VOCABULARY and isinstance(value, str):
            return value
        if key in _VOCABULARY and isinstance(value, list) and all(isinstance(item, str) for item in value):
            return list(value)
        return super().json(value, key, is_users)

    def _field_name(self, name: object) -> object:
        """Take only secrets out of a field's name. A user who is called `steps` must not rename a field."""
        return super()._scrub(name) if isinstance(name, str) else name

    def _scrub(self, text: str) -> str:
        text = super()._scrub(text)
        for pattern, replacement in self._rules:
            text = re.sub(pattern, replacement, text)
        return text

    def _hides_argument(self, name: str, value: str) -> bool:
        return super()._hides_argument(name, value) or _names_someone(name, value)

    def _is_unmistakable(self, secret: str) -> bool:
        return not secret.startswith("/") and bool(_UNMISTAKABLE.fullmatch(secret))


def _names_someone(argument: str, value: str) -> bool:
    if not value or value.isdigit() or value in _COMMON_NAMES:
        return False
    return not _IDENTITY_WORDS.isdisjoint(words_of(argument)[-1:])


def _rules_for_names_in(texts: list[str]) -> list[tuple[str, str]]:
    """Patterns and their replacements for this machine and its user, and for the users whose homes the texts name."""
    users = {match[1] for text in texts for match in _HOME.finditer(text) if match[1]}
    with contextlib.suppress(OSError, KeyError, ImportError):
        users.add(getpass.getuser())
    host = socket.gethostname()
    rules = []
    home = os.path.expanduser("~").rstrip("/")
    if len(home) > 1:
        rules.append((rf"(?<![\w.~/-]){re.escape(home)}(?![\w.-])", "~"))
    rules.append((_HOME.pattern, "~"))
    return rules + _name_rules({host, host.partition(".")[0]}, "<host>") + _name_rules(users, "<user>")


def _name_rules(names: set[str], replacement: str) -> list[tuple[str, str]]:
    longest_first = sorted(names, key=lambda name: (-len(name), name))
    return [(_name_pattern(name), replacement) for name in longest_first if name and name.lower() not in _COMMON_NAMES]


def _name_pattern(name: str) -> str:
    name = re.escape(name)
    if len(name) >= _DISTINCTIVE_LENGTH:
        return rf"(?<![A-Za-z0-9<]){name}(?![A-Za-z0-9])"
    # A short name such as max is also a word of the code, so it goes only from paths, addresses and arguments.
    return rf"(?<=[/\\@]){name}(?![\w(])|(?<![\w.]){name}(?=@)|(?<==){name}$"
