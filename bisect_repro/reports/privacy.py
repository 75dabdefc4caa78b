"""Takes home directories, user and host names and secrets out of text that is about to be shared."""

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

REDACTED = "<redacted>"

_HOME = re.compile(
    r"""(?:(?<![\w.~-])(?:/[\w.-]+)*?/(?:home\d*|homes|Users)/|\b[A-Za-z]:[\\/]+Users[\\/]+)([\w.@-]+)"""
    r"""|(?<![\w.~/-])/root(?![\w.-])"""
)
# These name nobody, and replacing them would garble ordinary code.
_COMMON_NAMES = frozenset(
    {"root", "user", "admin", "ubuntu", "runner", "localhost", "test", "dev", "app", "work", "data", "shared"}
    | {"train", "model", "python", "torch", "linux", "debian", "server", "worker", "node", "host", "gpu", "cuda"}
)
_DISTINCTIVE_LENGTH = 5
_SECRET_WORDS = frozenset(
    {"token", "secret", "secrets", "password", "passwd", "pass", "pwd", "passphrase", "key", "apikey", "auth"}
    | {"authorization", "credential", "credentials", "cookie", "dsn", "sig", "signature"}
)
_IDENTITY_WORDS = frozenset({"user", "username", "login", "email", "host", "hostname", "addr", "address", "endpoint"})
_NAME = r"[A-Za-z_][\w.-]{0,80}"
_QUOTED = r"""(?P<quote>["'])(?:(?!(?P=quote))[^\n])+(?:(?P=quote)|$)"""  # a recorded line may end inside it
_BARE = r"""[^\s"'&;,)]+"""
# Each finds a name and a value. The value goes if the name sounds like a secret's.
_ASSIGNMENTS = tuple(
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        rf"""(?<![\w.-])(?P<name>{_NAME})["']?\]?\s*(?::\s*str\s*)?[:=]\s*[rbf]?(?P<value>{_QUOTED})""",
        rf"""["'](?P<name>[A-Z][A-Z0-9_]+|--{_NAME})["']\s*,\s*(?:[^()\n]{{0,80}}default=)?(?P<value>{_QUOTED})""",
        rf"""(?<![\w-])--(?P<name>{_NAME})(?:=|[ ]+(?!-))(?P<value>{_QUOTED}|{_BARE})""",
        rf"""(?:(?<![\w.])(?=[A-Z][A-Z0-9_]*=)|(?<=[?&]))(?P<name>{_NAME})=(?P<value>[^\s"'&;,()\[]+)(?![^\s"'&;,])""",
    )
)
_TOKENS = re.compile(
    r"(?<![\w-])(?:hf_[A-Za-z0-9]{16,}|gh[pousr]_\w{16,}|github_pat_\w{16,}|(?:sk|glpat|xox[a-z])-[\w-]{16,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w.-]{8,}|[0-9a-fA-F]{32,})(?![\w-])"
    r"|(?<=://)[^\s/@\"']+(?=@)|(?<=Bearer )[\w.~+/=-]{8,}"
)
# A secret from the command line is sought everywhere else too, unless it could be a plain word or number.
_UNMISTAKABLE = re.compile(r"(?=.*[^A-Za-z_])(?=.*\D).{6,}|.{12,}")
# Our own words, on which renderers and other programs rely.
_VOCABULARY = frozenset({"verdict", "cause", "confidence", "phase", "alternatives", "state", "level", "status", "kind"})


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _is_secret(name: str, value: str = "") -> bool:
    """A number after a name such as --token-dim is a size."""
    words = _words(name)[-1:] if value.isdigit() else _words(name)
    return any(word in _SECRET_WORDS or word.endswith(("password", "secret", "token", "apikey")) for word in words)


def _is_private_argument(name: str, value: str) -> bool:
    names_someone = not _IDENTITY_WORDS.isdisjoint(_words(name)[-1:]) and value not in _COMMON_NAMES
    return _is_secret(name, value) or (names_someone and not value.isdigit())


class Scrubber:
    """Knows this machine's names, and learns those of the machines that made the captures from their paths."""

    def __init__(self, commands: Iterable[Sequence[str]] = (), paths: Iterable[str] = ()) -> None:
        commands = list(commands)
        texts = [*paths, *(word for command in commands for word in command)]
        users = {match[1] for text in texts for match in _HOME.finditer(text) if match[1]}
        with contextlib.suppress(OSError, KeyError, ImportError):
            users.add(getpass.getuser())
        host = socket.gethostname()
        home = os.path.expanduser("~").rstrip("/")
        secrets = {secret for command in commands for _, secret in _secret_arguments(command)}
        self._rules = [
            *((re.escape(secret), REDACTED) for secret in _longest_first(secrets) if _UNMISTAKABLE.fullmatch(secret)),
            *([(rf"(?<![\w.~/-]){re.escape(home)}(?![\w.-])", "~")] if len(home) > 1 else []),
            (_HOME.pattern, "~"),
            *_name_rules({host, host.partition(".")[0]}, "<host>"),
            *_name_rules(users, "<user>"),
        ]
        self.text = lru_cache(maxsize=2**16)(self._text)

    def _text(self, text: str) -> str:
        text = _TOKENS.sub(REDACTED, text)
        for assignment in _ASSIGNMENTS:
            text = assignment.sub(_without_secret, text)
        for pattern, replacement in self._rules:
            text = re.sub(pattern, replacement, text)
        return text

    def command(self, words: Sequence[str]) -> list[str]:
        secrets = dict(_secret_arguments(words))
        return [
            self.text(word.removesuffix(secrets[place]) + REDACTED if place in secrets else word)
            for place, word in enumerate(words)
        ]

    def json(self, value: Any, key: str = "") -> Any:
        """A copy with every string scrubbed. Tuples become lists."""
        if isinstance(value, dict):
            hidden = {"a", "b"} if _is_secret_variable(value.get("name")) else set(filter(_is_secret_variable, value))
            return {
                name: REDACTED if name in hidden and item is not None else self.json(item, name)
                for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            is_command = key == "command" and all(isinstance(word, str) for word in value)
            return self.command(value) if is_command else [self.json(item, key) for item in value]
        return self.text(str(value)) if isinstance(value, str) and key not in _VOCABULARY else value


def _is_secret_variable(name: object) -> bool:
    return isinstance(name, str) and name.isupper() and _is_secret(name)


def _secret_arguments(words: Sequence[str]) -> Iterable[tuple[int, str]]:
    """The place of each word that is or ends with a secret, and the secret."""
    for place, word in enumerate(words):
        name, _, value = word.partition("=")
        flag = words[place - 1] if place else ""
        if re.fullmatch(rf"--?{_NAME}", flag) and _is_private_argument(flag, word) and not word.startswith("--"):
            yield place, word
        elif value and re.fullmatch(rf"[-+]*{_NAME}", name) and _is_private_argument(name, value):
            yield place, value


def _without_secret(match: re.Match[str]) -> str:
    if not _is_secret(match["name"], match["value"]):
        return match[0]
    quote = match.groupdict().get("quote") or ""
    return f"{match.string[match.start() : match.start('value')]}{quote}{REDACTED}{quote}"


def _name_rules(names: set[str], replacement: str) -> list[tuple[str, str]]:
    """A short name such as max is also a word of the code, so it goes only from paths, addresses and arguments."""
    return [
        (
            rf"(?<![A-Za-z0-9<]){name}(?![A-Za-z0-9])"
            if len(name) >= _DISTINCTIVE_LENGTH
            else rf"(?<=[/\\@]){name}(?![\w(])|(?<![\w.]){name}(?=@)|(?<==){name}$",
            replacement,
        )
        for name in map(re.escape, _longest_first(names))
        if name and name.lower() not in _COMMON_NAMES
    ]


def _longest_first(texts: set[str]) -> list[str]:
    return sorted(texts, key=lambda text: (-len(text), text))
