"""The values that are written out in one line of code, and the names that the line gives them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from bisect_repro.trace.secrets.harmless import hides_something
from bisect_repro.trace.secrets.names import Suspicion, suspicion_of

# Python's own tokenizer refuses a line that is part of a statement, or that has been scrubbed.
_TOKEN = re.compile(
    r"""
    (?P<text>"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')
    | (?P<constant>(?:True|False|None)\b)
    | (?P<number>(?:(?<![\w)\]])-)?(?:\d[\d_]*+(?:\.[\d_]*+)?|\.\d++)(?:[eE][-+]?\d++)?(?!\w))
    | \w++ | \S
    """,
    re.VERBOSE,
)
# What stands just before a value that has a name: `lr=`, `lr: float =`, `"lr":` or `["lr"] =`. Perhaps a tuple opens.
_NAMING = re.compile(
    r"""
    (?: (?P<variable>\w++) (?:\s*:\s*[\w.\[\]| ]+?)? \s*=
      | ["'](?P<key>[\w.-]++)["'] (?:\s*:|\]\s*=)
    )
    \s* (?P<opened>[(\[][^()\[\]=]*)? $
    """,
    re.VERBOSE,
)
_ENDS_A_VALUE = re.compile(r"\s*(?:[,)\]};]|$)")
_REST_OF_A_TUPLE = re.compile(r"[^()\[\]]*[)\]]")
_DECLARED = re.compile(r"""["']--(?P<option>\w[\w-]*)["']|^(?P<field>\w+)\s*:[^=]+=""")
_MOST_DIGITS_KEPT = 7  # a longer number may be an account or a key


class Literal(NamedTuple):
    text: str
    start: int
    stop: int


class Named(NamedTuple):
    name: str  # empty if the line gives it none
    text: str  # the literal, or the whole tuple that has the name


def literals_in(code: str) -> list[Literal]:
    """The numbers, strings, True, False and None of a line."""
    return [Literal(token[0], *token.span()) for token in _TOKEN.finditer(code) if token.lastgroup]


def kept_values(code: str) -> list[str]:
    """What a baseline keeps of a line: its short numbers, True, False and None, and nothing beside a secret."""
    suspicions = set(map(suspicion_of, re.findall(r"\w+", code)))
    if hides_something(code) or suspicions & {Suspicion.LIKELY, Suspicion.STRONG}:
        return []
    return [literal.text for literal in _keepable(code)]


def with_values(code: str, values: Sequence[str]) -> str | None:
    """The line with other kept values in place of its own. None if it has room for more or fewer."""
    literals = _keepable(code)
    if len(literals) != len(values):
        return None
    for literal, value in reversed(list(zip(literals, values, strict=True))):
        code = code[: literal.start] + value + code[literal.stop :]
    return code


def differ_only_in_values(old: str, new: str) -> bool:
    return _outline(old) == _outline(new)


def named(code: str, literal: Literal, lines_before: Sequence[str] = ()) -> Named:
    """A literal with the variable, keyword or key that it is given to. `lines_before` may begin its statement."""
    naming = _NAMING.search(code, 0, literal.start)
    if naming is None or not _ENDS_A_VALUE.match(code, literal.stop):
        return Named("", literal.text)
    name = naming["variable"] or naming["key"]
    if name == "default":
        name = _declared_name([*lines_before, code[: literal.start]]) or name
    if not naming["opened"]:
        return Named(name, literal.text)
    rest = _REST_OF_A_TUPLE.match(code, literal.stop)
    return Named(name, code[naming.start("opened") : rest.end()]) if rest else Named("", literal.text)


def tokens_of(code: str) -> list[str]:
    return [token[0] for token in _TOKEN.finditer(code)]


def _declared_name(lines: Sequence[str]) -> str:
    """The option or field whose default is being given, from the last line of its statement that names one."""
    for line in reversed(lines):
        if declared := _DECLARED.search(line):
            return f"--{declared['option']}" if declared["option"] else declared["field"]
        if line.count("(") > line.count(")"):
            break
    return ""


def _keepable(code: str) -> list[Literal]:
    plain = (literal for literal in literals_in(code) if literal.text[0] not in "\"'")
    return [literal for literal in plain if sum(map(str.isdigit, literal.text)) <= _MOST_DIGITS_KEPT]


def _outline(code: str) -> list[str]:
    return ["" if token.lastgroup else token[0] for token in _TOKEN.finditer(code)]
