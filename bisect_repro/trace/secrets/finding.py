"""Finds the secrets in a piece of text, which may be a line of code, a shell command, a URL or a message."""

import re
from collections.abc import Iterator

from bisect_repro.trace.secrets.names import Suspicion, is_plain, is_secret, looks_generated, suspicion_of, words_of

Span = tuple[int, int]

# Limits on how far a search looks keep the time linear in the length of a stranger's text.
_LONGEST_VALUE = 4096
_LOOK_BACK = 300

_KNOWN_FORMS = re.compile(
    r"""
    (?<![A-Za-z0-9])(?:
        (?:hf|gh[pousr]|npm|gsk|r8|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{16,}
        | (?:github_pat|wandb_v1)_\w{16,}
        | (?:sk|glpat|xox[a-z]|pypi)-[\w-]{16,}
        | A[KS]IA[A-Z0-9]{16} | AIza[\w-]{30,} | dapi[0-9a-f]{32}
    )
    | (?<![\w-])eyJ[\w-]{8,}+\.[\w.-]{8,}
    | (?<=[Bb]earer[ ])[\w.~+/=-]{8,}
    | (?<=hooks\.slack\.com/services/)[\w/]+ | (?<=discord\.com/api/webhooks/)[\w/-]+
    | (?<=PRIVATE[ ]KEY-----)(?:[\w+/=\s:,\\]|-(?!-))+
    """,
    re.VERBOSE,
)
_LOGIN_IN_URL = re.compile(r"""://([^\s/"'@:]{0,256}:[^\s/"']{1,512}|[^\s/"'@:]{20,512})@""")
_LOGIN_CALL = re.compile(r"(?:login|authenticate|save_token|set_token)\(\s*(?:\w+\s*=\s*)?", re.IGNORECASE)

_NAME = re.compile(r"(?<![\w.-])[-.]*+[A-Za-z_][\w.-]*+")
_ASSIGNS = re.compile(r"""(?:\\?["'])?\]?(?::[ ]*(?:str|bytes|Optional)[\w\[\] |]{0,20}?)?[ ]{0,40}[=:](?![=:])[ ]*""")
_NEXT_ARGUMENT = re.compile(r"""["'],[ ]*(?:[^()\n]{0,120}default=)?(?![ ]*["']-)""")
_LOOK_UP = re.compile(r"""(?:get|setdefault|pop)\(["']$""")
_AFTER_FLAG = re.compile(r"[ ]+(?![ -])")

# A recorded line may be cut off inside a string.
_QUOTED = re.compile(r"""[rbfu]{0,2}(?P<quote>"{3}|'{3}|\\?["'])(?P<value>(?:\\.|.)*?)(?:(?P=quote)|$)""", re.MULTILINE)
_BEFORE_ITEM = re.compile(r"""[(\[,][ ]*(?=[rbfu]{0,2}\\?["'])""")
_SCHEME = re.compile(r"(?:Basic|Bearer|Token|Digest)[ ]", re.IGNORECASE)
# It ends at a space, at the end of the string that holds it, or where the next `name=value` of a list begins.
_BARE = re.compile(r"""(?:(?![,;&][-+]*[\w.-]{1,80}[=:]|\\["'])[^\s"'`]|["'](?=\w))+""")
_FIRST_NAME = re.compile(r"[\w.]*")
_TYPES = frozenset({"str", "bytes", "int", "bool"})


def find_secrets(text: str) -> list[Span]:
    """Where each secret begins and ends, in order and with no overlaps."""
    spans = sorted([*_known_forms(text), *_named_values(text)])
    merged: list[Span] = []
    for start, end in spans:
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _known_forms(text: str) -> Iterator[Span]:
    """Secrets that need no name: the tokens of well-known services, and logins."""
    for match in _KNOWN_FORMS.finditer(text):
        if not is_plain(match[0]):  # such as sk-learn-experiments
            yield match.span()
    for match in _LOGIN_IN_URL.finditer(text):
        yield match.span(1)
    for match in _LOGIN_CALL.finditer(text):
        yield from _in_strings("password", text, match.end())


def _named_values(text: str) -> Iterator[Span]:
    covered = 0
    for name in _NAME.finditer(text):
        if name.start() < covered or suspicion_of(name[0]) is Suspicion.NONE:
            continue
        for span in _values_of(name):
            covered = span[1]
            yield span


def _values_of(name: re.Match[str]) -> Iterator[Span]:
    """The secrets in the value that follows a name, in any of the ways in which a value can follow one."""
    text, is_flag = name.string, name[0].startswith("-")
    separator = _ASSIGNS.match(text, name.end())
    if is_flag and not separator:
        separator = _AFTER_FLAG.match(text, name.end())
    if separator:
        start = separator.end()
        if _QUOTED.match(text, start, start + _LONGEST_VALUE) or _BEFORE_ITEM.match(text, start):
            yield from _in_strings(name[0], text, start)
        else:
            yield from _in_bare_value(name, separator)
        return
    # As in `os.getenv("TOKEN", "abc")`. Any other pair of strings is more likely a list of columns.
    can_have_default = is_flag or name[0].isupper() or _LOOK_UP.search(_line_before(text, name.start()))
    if can_have_default and (separator := _NEXT_ARGUMENT.match(text, name.end())):
        yield from _in_strings(name[0], text, separator.end())


def _in_strings(name: str, text: str, position: int) -> Iterator[Span]:
    """The secrets in the string, or in the tuple or list of strings, that begins here."""
    limit = position + _LONGEST_VALUE
    is_sequence = text.startswith(("(", "["), position)
    while True:
        if is_sequence:
            before = _BEFORE_ITEM.match(text, position, limit)
            if before is None:
                return
            position = before.end()
        string = _QUOTED.match(text, position, limit)
        if string is None or _closes_a_string(string):
            return
        if is_secret(name, string["value"]):
            yield string.span("value")
        if not is_sequence:
            return
        position = string.end()


def _closes_a_string(string: re.Match[str]) -> bool:
    """Whether what looks like the start of a string is the end of one, as in `print("token:", token)`."""
    quotes_before = _line_before(string.string, string.start()).count(string["quote"])
    return quotes_before % 2 == 1 and string["value"][:1] in " ,)].+%"


def _in_bare_value(name: re.Match[str], separator: re.Match[str]) -> Iterator[Span]:
    text, start = name.string, separator.end()
    if scheme := _SCHEME.match(text, start):
        start = scheme.end()
    bare = _BARE.match(text, start, start + _LONGEST_VALUE)
    if bare is None:
        return
    value = bare[0].rstrip(",;)]}")
    if value.startswith(('{"', "{'")) or value in ("{", "(", "["):
        return  # a mapping, whose own names tell, or a bracket that the line leaves open
    if is_secret(name[0], value) and not _is_code_or_prose(name, separator[0], bare[0]):
        yield start, start + len(value)


def _is_code_or_prose(name: re.Match[str], separator: str, value: str) -> bool:
    """Whether a value with no quotes is an expression, as in `load(token=args.token)`, or a sentence's next word."""
    first = _FIRST_NAME.findall(value)[0]
    if first.isdigit() or not is_plain(first) or name[0].startswith("-"):
        return False
    if first and value.startswith(("(", "["), len(first)):
        return True  # a call or a subscript
    if separator.endswith(": "):
        is_password = words_of(name[0])[-1] in ("password", "passwd") and "." not in first and first not in _TYPES
        return not (is_password or looks_generated(value.rstrip(".,;)]}")))
    if separator.endswith(" = "):
        return True
    before = _line_before(name.string, name.start())
    if not before.strip():
        return value.endswith(",")  # one line of a longer call
    is_in_string = before.count('"') % 2 == 1 or before.count("'") % 2 == 1
    is_in_call = before.count("(") > before.count(")") and before.endswith(("(", ", "))
    passes_on_a_variable = before.endswith(", ") and first.endswith(name[0])  # `token=self.token`
    return (is_in_call or passes_on_a_variable) and not is_in_string


def _line_before(text: str, position: int) -> str:
    return text[max(0, position - _LOOK_BACK) : position].rpartition("\n")[2]
