"""Finds the values whose names say that they are secrets. Nothing else gives away a password that is a plain word.

In machine learning `key` and `token` are everyday words, so they need a second sign: a word before them such as `api`,
or a value that is not harmless.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise

from bisect_repro.trace.secrets.harmless import REDACTED, is_harmless

Span = tuple[int, int]

_SECRET_WORDS = frozenset(
    {"secret", "secrets", "password", "passwords", "passwd", "passphrase", "credential", "credentials", "creds"}
    | {"authorization", "cookie", "cookies", "dsn", "webhook"}
)
_SECRET_ENDINGS = ("password", "secret", "apikey", "apitoken", "authtoken", "accesstoken", "accesskey", "secretkey")
_AMBIGUOUS_WORDS = frozenset({"key", "keys", "token", "auth", "pass", "pw", "pwd", "pat", "sig", "signature"})
_SECRET_WHEN_ALONE = frozenset({"token", "auth", "pass", "pw", "pwd"})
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
_LONG_VALUE = 256
_FEWEST_DIGITS = 4

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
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
    """The words of a name, in lower case."""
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
    """Whether the name says that this value is a secret."""
    suspicion = suspicion_of(name)
    if suspicion is Suspicion.NONE:
        return False
    value = value.strip("'\"")  # an estimator's parameters are stored as Python writes them
    is_path = value.startswith(("/", "./", "~/")) and is_harmless(value)
    if is_path or _NO_VALUE.fullmatch(value):
        return False
    if value.isdigit():
        return suspicion is Suspicion.STRONG and len(value) >= _FEWEST_DIGITS
    if suspicion is Suspicion.WEAK:
        return not is_harmless(value)
    return suspicion is Suspicion.STRONG or not _SPECIAL_TOKEN.fullmatch(value)


# The limits on how far these look keep the time linear in the length of a stranger's text.
# A password may hold any character, so a login runs to the last @ that a host follows.
_LOGIN = re.compile(
    r"""
    ://(?P<value>
        [^\s/:"']{0,256}:(?!\d{1,5}[/\s])(?:(?!://|["'][,)\]}]?\s)[^\n]){1,512}
        | [^\s/:"']{0,256}:\d{1,5}/[^\s"']{0,512}  # this may be a port, so a space ends it
        | [^\s/:"']{1,512}
    )@(?=[\w\[{$<])
    | (?:login|authenticate)\((?:\w{1,40}=)?(?P<quote>["'])(?P<argument>[^\n"']{1,512})(?P=quote)
    """,
    re.VERBOSE,
)
_NAME = re.compile(r"(?<![\w.-])[-.]*+[A-Za-z_][\w.-]*+")
_STRING_AFTER_NAME = re.compile(
    r"""
    (?:
        (?:\\?["']\]?)?(?::[ ]*+(?:str|bytes|Optional|Final)[\w\[\] |]{0,20}?)?[ ]{0,40}+[=:][ ]*+
        (?:                                               # name = "x", "name": "x", or one of these after it:
            [\w.]{0,40}(?:(?<=get)|(?<=getenv)|(?<![\w.]))
            \(["'][^\n"']{0,80}["'],[ ]*+                 # ("user", "x"), getenv("T", "x")
            | [\w.]{1,80}+(?:\([^()\n]{0,80}\))?[ ]or[ ]  # get("T") or "x"
        )?
        | ["'](?:,[ ]None)?[)\]][ ]or[ ]                  # get("name") or "x"
        | ["'],[^()\n]{0,120}default=                     # add("--name", default="x")
        | (?P<next_item>["'],[ ]*+)(?!["']-)              # get("name", "x")
        | (?P<space>[ ]++)                                # --name "x"
    )
    [rbfu]{0,2}(?P<quote>"{3}|'{3}|\\?["'])
    (?P<value>(?:\\.|.){0,4096}?)(?:(?P=quote)|$)         # a recorded line may be cut off inside a string
    """,
    re.VERBOSE | re.MULTILINE,
)
_WORD_AFTER_NAME = re.compile(
    r"""
    (?P<link>=|:[ ]?|[ ]++(?!-))(?:(?:Basic|Bearer|Token)[ ])?
    (?![=:(\[]|\{["'])
    # It ends at a space, at the end of the string that holds it, or where the next `name=value` of a list begins.
    (?P<value>(?:(?![,;&][-+]*+[\w.-]{1,80}[=:]|\\["']|<masked)[^\s"'`]|(?<=\w)["'](?=\w)){1,4096})
    """,
    re.VERBOSE,
)
_LOOK_UPS = ("get(", "setdefault(", "pop(")
_EXPRESSION = re.compile(r"[A-Za-z_][\w.]*+(?:[(\[].*|[,)].*)|(?:self|args|cfg|config)\.[\w.]++|str|bytes|int|bool")


def secrets_in(text: str) -> list[Span]:
    """Where each login and each named secret begins and ends, in order and with no overlaps."""
    merged: list[Span] = []
    for start, end in sorted([*_logins(text), *_named_values(text)]):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _logins(text: str) -> Iterator[Span]:
    for login in _LOGIN.finditer(text):
        yield login.span("value" if login["value"] else "argument")


def _named_values(text: str) -> Iterator[Span]:
    covered = 0
    for name in _NAME.finditer(text):
        if name.start() < covered or suspicion_of(name[0]) is Suspicion.NONE:
            continue
        given = _string_after(name) or _word_after(name)
        if given is None:
            continue
        is_bare = given.re is _WORD_AFTER_NAME
        value = given["value"].rstrip(",;)]}") if is_bare else given["value"]
        start = given.start("value")
        if is_secret(name[0], value) and not (is_bare and _is_code_or_prose(name[0], given)):
            covered = start + len(value)
            yield start, covered
        elif len(value) > _LONG_VALUE:
            covered = start + len(value)  # reading it again for each name in it would take too long


def _string_after(name: re.Match[str]) -> re.Match[str] | None:
    """The string that is given as the name's value."""
    text, is_flag = name.string, name[0].startswith("-")
    string = _STRING_AFTER_NAME.match(text, name.end())
    if string is None or (string["space"] and not is_flag) or _closes_a_string(string):
        return None
    # Any other pair of strings is more likely a list of columns.
    can_have_default = is_flag or name[0].isupper() or text.endswith(_LOOK_UPS, 0, name.start() - 1)
    if string["next_item"] and not can_have_default:
        return None
    return string


def _closes_a_string(string: re.Match[str]) -> bool:
    """Whether what looks like the start of a string is the end of one, as in `print("token:", token)`."""
    start = string.start("quote")
    line_before = string.string[max(0, start - _LONG_VALUE) : start].rpartition("\n")[2]
    return line_before.count(string["quote"]) % 2 == 1 and string["value"][:1] in " ,)].+%"


def _word_after(name: re.Match[str]) -> re.Match[str] | None:
    """The value with no quotes that follows the name. Only a flag's value can follow a mere space."""
    word = _WORD_AFTER_NAME.match(name.string, name.end())
    if word and word["link"].isspace() and not name[0].startswith("-"):
        return None
    return word


def _is_code_or_prose(name: str, word: re.Match[str]) -> bool:
    """Whether a value with no quotes is an expression, as in `load(token=args.token)`, or a sentence's next word."""
    if name.startswith("-") or not is_harmless(word["value"]):
        return False
    if _EXPRESSION.fullmatch(word["value"]):
        return True
    return word["link"] == ": " and not name.lower().endswith(("password", "authorization"))
