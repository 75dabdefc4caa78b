"""Decides from a name and its value whether the value is a secret.

In machine learning `key` and `token` are everyday words, so they need a second sign: a word before them such as `api`,
or a value that no person would think up.
"""

import re
from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise

REDACTED = "<redacted>"

_SECRET_WORDS = frozenset(
    {"secret", "secrets", "password", "passwords", "passwd", "passphrase", "credential", "credentials", "creds"}
    | {"authorization", "cookie", "cookies", "dsn", "webhook"}
)
_SECRET_ENDINGS = ("password", "secret", "apikey", "apitoken", "authtoken", "accesstoken", "accesskey", "secretkey")
_AMBIGUOUS_WORDS = frozenset({"key", "keys", "token", "auth", "pass", "pwd", "sig", "signature"})
_SECRET_WHEN_ALONE = frozenset({"token", "auth", "pass", "pwd"})
# Before an ambiguous word, any of these makes it a secret.
_QUALIFIERS = frozenset(
    {"api", "access", "auth", "oauth", "bearer", "refresh", "private", "license", "encryption", "signing", "ssh"}
    | {"account", "admin", "db", "smtp", "sas", "hf", "hub", "huggingface", "wandb", "comet", "neptune", "mlflow"}
    | {"openai", "anthropic", "github", "gh", "gitlab", "slack", "kaggle", "aws", "azure"}
)
# A name that ends in one of these says something about a secret, as `password_file` does, and holds none.
_DESCRIBING_WORDS = frozenset(
    {"file", "path", "dir", "folder", "py", "name", "var", "type", "kind", "mode", "method", "column", "field"}
    | {"size", "dim", "len", "length", "bits", "count", "weight", "loss", "encoder", "decoder", "pattern"}
)
_LONGEST_NAME = 120
_FEWEST_DIGITS = 4

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PLAIN_PART = re.compile(r"(?:[a-z]{1,16}|[A-Z]{1,16}|[a-z]{0,16}(?:[A-Z][a-z]{2,15}){1,4})?\d{0,4}")
_CHARACTERS_OF_A_KEY = re.compile(r"[\w+/=.~%:-]{8,}")
_NO_VALUE = re.compile(
    rf"""
    | none | null | true | false | {REDACTED}\.?
    | \$(?-i:[A-Z_]+) | \$?\{{[a-z_][\w.:]*\}}? | %s     # a placeholder
    | [-+]?\d*\.\d+(?:e[-+]?\d+)? | [-+]?\d+e[-+]?\d{{1,2}} | -\d+
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SPECIAL_TOKEN = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\W*|.{1,2}", re.DOTALL)


class Suspicion(Enum):
    """How much a name alone says that its value is a secret."""

    NONE = auto()
    WEAK = auto()  # `sort_key`, `eos_token`
    LIKELY = auto()  # `token`
    STRONG = auto()  # `password`, `api_key`


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name[-_LONGEST_NAME:])]


@lru_cache(maxsize=4096)
def suspicion_of(name: str) -> Suspicion:
    words = words_of(name)
    if not words or words[-1] in _DESCRIBING_WORDS:
        return Suspicion.NONE
    if any(word in _SECRET_WORDS or word.endswith(_SECRET_ENDINGS) for word in words):
        return Suspicion.STRONG
    if any(first in _QUALIFIERS and second in _AMBIGUOUS_WORDS for first, second in pairwise(words)):
        return Suspicion.STRONG
    if words_of(name.rpartition(".")[2]) == words[-1:] and words[-1] in _SECRET_WHEN_ALONE:
        return Suspicion.LIKELY
    return Suspicion.WEAK if words[-1] in _AMBIGUOUS_WORDS else Suspicion.NONE


def is_secret(name: str, value: str) -> bool:
    suspicion = suspicion_of(name)
    if suspicion is Suspicion.NONE:
        return False
    value = value.strip("'\"")  # an estimator's parameters are stored as Python writes them
    if _NO_VALUE.fullmatch(value) or _is_path(value):
        return False
    if value.isdigit():
        return suspicion is Suspicion.STRONG and len(value) >= _FEWEST_DIGITS
    if suspicion is Suspicion.WEAK:
        return looks_generated(value)
    return suspicion is Suspicion.STRONG or not _SPECIAL_TOKEN.fullmatch(value)


def is_plain(text: str) -> bool:
    """Whether text is made of words and short numbers, as `val/top5_accuracy` is."""
    return all(_PLAIN_PART.fullmatch(part) for part in re.split(r"[_./: ~-]", text))


def looks_generated(text: str) -> bool:
    return bool(_CHARACTERS_OF_A_KEY.fullmatch(text)) and not is_plain(text)


def _is_path(value: str) -> bool:
    return value.startswith(("/", "./", "~/")) and is_plain(value)
