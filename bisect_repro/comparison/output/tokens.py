"""Splits a line into words and numbers, and says of each whether it comes from the run's surroundings."""

import datetime
import re
from enum import IntEnum, auto
from typing import NamedTuple

from bisect_repro.trace.output import Maker, Origin, Output
from bisect_repro.trace.secrets.harmless import MASK
from bisect_repro.trace.times import SECONDS_IN, Period, Quantity, is_an_address, quantity_of


class Looks(IntEnum):
    """What one value seems to be, from the least to the most like a result."""

    SURROUNDINGS = auto()  # a date, an address, the name of the run
    TIME = auto()  # by its unit or its label. Speeds and memory count as times
    TRACED_TIME = auto()  # by the names in the source
    UNKNOWN = auto()
    RESULT = auto()  # it cannot be a time


class Token(NamedTuple):
    text: str
    looks: Looks
    number: float | None = None
    label: str = ""

    @property
    def may_be_a_result(self) -> bool:
        return self.looks > Looks.TRACED_TIME


_TOKEN = re.compile(
    rf"""
    (?P<mark><(?:id|host|name|temporary|redacted|time)>)
    | (?P<number>
        (?<![\w.])[-+]?(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)(?![.\d]*,\d)|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d+)?
      )
      (?:
        [ ]?(?P<speed>(?:[A-Za-z]+[ ]?){{0,2}}?(?:/|[ ]per[ ])(?:s|sec|second|min)|fps|FPS|Hz|[KMGTk]i?B|[TG]FLOP[Ss]?)
        | [ ]?(?P<unit>{"|".join(SECONDS_IN)})(?:/[a-z]+)?
      )?(?!\w)
    | (?P<word>{MASK.replace(" ", "[ ]")}|\w+)
    | (?P<symbol>\S)(?P=symbol)*
    """,
    re.VERBOSE,
)
_TIME_OF_DAY = (
    r"\d\d?[-:_.h]?\d\d(?:[-:_.m]?\d\d)?(?:[-.,_:]\d{3,9})?(?:Z|[+-]\d\d:?\d\d|[ ]?[AP]M)?(?:[ ][A-Z]{3,4}\b)?"
)
_DAY_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%Y_%m_%d", "%Y.%m.%d", "%y-%m-%d"),
    *("%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%m/%d/%y"),
    *("%b%d", "%b %d", "%b %e", "%d %b", "%B %d", "%d %B", "%d-%b"),
)
_DAYS_BEFORE_A_TIME = ("%y%m%d", "%m%d", "%m-%d", "%m/%d")
_SURELY_SURROUNDINGS = re.compile(
    r"""
    (?<!\d{4}-\d\d-\d\d[T ])                                        # on another day than the run's, it is data
    (?<![\d:])\d+:\d\d:\d\d(?!\d)(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?        # a time of day, or a duration
    | (?<=[\[(<])\d\d:\d\d(?=[<,\])]) | (?i:(?<=\beta\W)\W*\d+:\d\d)   # those of a progress bar
    | \b0x[0-9a-fA-F]{6,}                                           # an address
    | (?<![\w.])\d+(?:\.\d+){2,}[\w+]*(?::\d+)?                     # a version, or a host with its port
    | (?<=localhost:)\d+
    | \b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b
    """,
    re.VERBOSE,
)
_IN_BRACES = re.compile(r"\{([^{}\[\]()]*,[^{}\[\]()]*)\}")
_NAMES_A_PROCESS = re.compile(r"(?i)(?:\b|_)(?:p?pid|tid|host(?:name)?|port|uuid|ident|(?:process|thread)[ _]?id)$")
_NAMES_A_RUN = re.compile(r"(?i)(?:\b|_)(?:run|job|exp|experiment|session|study)(?P<kind>[ _.]?(?:id|uid|name))?$")
_LIKE_AN_ID = re.compile(rf"{MASK}|(?=.*\d)\w{{6,}}")
_SLUG = re.compile(r"\b[a-z]+[-_][a-z]+[-_]\d+\b")  # as trackers name a run
_LONGEST_LABEL = 4
_MOST_DAYS = 100
_LEAST_PID = 300


class Lexer:
    """Reads the lines of one run."""

    def __init__(self, output: Output) -> None:
        self.period = Period(output.started, output.ended)
        self.processes = {str(process) for process in output.processes if process >= _LEAST_PID}
        self._dates = _dates_in(self.period)

    def tokens(self, line: str, origin: Origin, label: str = "") -> list[Token]:
        """`label` is that of the line's first value, as a column's name is."""
        line = _SURELY_SURROUNDINGS.sub("<time>", self._dates.sub("<time>", line))
        if origin.has_ids:
            line = _SLUG.sub("<name>", line)
        if "{" in line:  # the order of a set or a dict means nothing
            line = _IN_BRACES.sub(lambda items: f"{{{', '.join(sorted(map(str.strip, items[1].split(','))))}}}", line)
        tokens: list[Token] = []
        words: list[str] = []
        depth = 0
        for match in _TOKEN.finditer(line):
            if words:
                label = " ".join(words[-_LONGEST_LABEL:])
            if match["number"] is not None:
                tokens.append(self._number(match, label, origin, follows_a_time=_ends_with_a_mark(tokens)))
                words = []
                # It labels the numbers in brackets after it too, as in "time 0.1 (0.2)".
                label = label if depth or line[match.end() :].lstrip()[:1] in ("(", "±") else ""
            elif match["word"]:
                tokens.append(_word(match, label, origin, tokens))
                words.append(match["word"])
            elif match["mark"]:
                tokens.append(Token(match["mark"], Looks.SURROUNDINGS))
                words, label = [], ""
            else:
                tokens.append(Token(match["symbol"], Looks.RESULT))
                depth = max(depth + (match["symbol"] in "([") - (match["symbol"] in ")]"), 0)
                if match["symbol"] in ",;":
                    words = []
                elif match["symbol"] == "/" and words:
                    words[-1] += "/"
        return tokens

    def _number(self, match: re.Match[str], label: str, origin: Origin, *, follows_a_time: bool) -> Token:
        text = match["number"]
        number = float(text.replace(",", ""))
        # Native logs put the thread's id right after the time.
        is_a_thread = follows_a_time and origin.maker is not Maker.USER and text.isdecimal()
        if self.period.holds(number) or text in self.processes or is_a_thread or _NAMES_A_PROCESS.search(label):
            looks = Looks.SURROUNDINGS
        elif match["speed"] or (match["unit"] and self.period.could_last(number * SECONDS_IN[match["unit"]])):
            looks = Looks.TIME
        elif text.isalnum() and len(text) > 3 and _is_an_id(text, label, origin, in_a_path=False):
            looks = Looks.SURROUNDINGS
        else:
            looks = self.looks_of(label, number, number, origin)
        return Token(match[0], looks, number, label)

    def looks_of(self, label: str, low: float, high: float, origin: Origin) -> Looks:
        """What numbers within these bounds seem to be, from their name."""
        if self.period.holds(low) and self.period.holds(high):
            return Looks.SURROUNDINGS
        if self.period.explains(label, low, high):
            return Looks.TIME
        # Only a library's column is sure to mean a time by so short a name.
        if origin.maker is not Maker.USER and label in ("t", "dt") and self.period.explains("time", low, high):
            return Looks.TIME
        if _NAMES_A_PROCESS.search(label) or (is_an_address(low) and is_an_address(high)):
            return Looks.SURROUNDINGS
        if not low >= 0 or quantity_of(label) is Quantity.RESULT:
            return Looks.RESULT
        names = [name for name in re.split(r"[ ./]", label) if name and not name.isdecimal()]
        return Looks.TRACED_TIME if names and names[-1] in origin.timed_names else Looks.UNKNOWN


def with_places(tokens: list[Token], origin: Origin) -> list[Token]:
    """Tell the times among a line's numbers by counting them off against the values in the statement."""
    values = [place for place, token in enumerate(tokens) if token.number is not None or token.text == "<time>"]
    fitting = {places for places in origin.timed_places if len(places) == len(values)}
    if len(fitting) == 1:
        is_timed = dict(zip(values, fitting.pop(), strict=True))
    elif len(origin.timed_places) == 1 and 0 < len(values) < len(
        origin.timed_places[0]
    ):  # some values are text, but those at the ends are known
        (places,) = origin.timed_places
        is_timed = {values[end]: True for end in (0, -1) if places[end]}
    else:
        return tokens
    placed = list(tokens)
    for place, timed in is_timed.items():
        if tokens[place].looks is Looks.UNKNOWN and timed is not None:
            placed[place] = tokens[place]._replace(looks=Looks.TRACED_TIME if timed else Looks.RESULT)
    return placed


def _word(match: re.Match[str], label: str, origin: Origin, before: list[Token]) -> Token:
    word, line = match["word"], match.string
    in_a_path = "/" in (line[match.start() - 1 : match.start()], line[match.end() : match.end() + 1])
    # A made-up name has several parts, as brave-otter-12 has.
    continues_a_name = (
        line[match.start() - 1 : match.start()] == "-" and before[-2:-1] and not before[-2].may_be_a_result
    )
    if continues_a_name or _NAMES_A_PROCESS.search(label) or _is_an_id(word, label, origin, in_a_path=in_a_path):
        return Token(word, Looks.SURROUNDINGS)
    return Token(word, Looks.RESULT, label=label)


def _is_an_id(text: str, label: str, origin: Origin, *, in_a_path: bool) -> bool:
    named = _NAMES_A_RUN.search(label)
    if named and (named["kind"] or text.isdecimal()):
        return True
    if not _LIKE_AN_ID.fullmatch(text) or quantity_of(label) is Quantity.RESULT:
        return False
    is_made_up = origin.has_ids or (origin.maker is Maker.LIBRARY and not text.isdecimal())
    is_in_a_made_up_path = in_a_path and re.fullmatch(MASK, text) is not None
    return bool(named or is_made_up or is_in_a_made_up_path or _NAMES_A_RUN.search(text.rstrip("0123456789_")))


def _ends_with_a_mark(tokens: list[Token]) -> bool:
    return bool(tokens) and tokens[-1].text == "<time>"


def _dates_in(period: Period) -> re.Pattern[str]:
    """Matches the days of a run in any time zone, with the time of day after them. Another date may be a result."""
    first = datetime.datetime.fromtimestamp(min(max(period.started, 0), 2**33), datetime.UTC)
    count = int(min(max(period.ended - period.started, 0) / 86_400, _MOST_DAYS)) + 3
    days = [first + datetime.timedelta(days=number - 1) for number in range(count)]

    def any_of(formats: tuple[str, ...]) -> str:
        spellings = {day.strftime(form.replace("%e", f"{day.day:2}")) for day in days for form in formats}
        spellings |= {spelling.replace("  ", " ") for spelling in spellings}
        return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))

    as_python = "|".join(rf"{day.year}, {day.month}, {day.day}" for day in days)
    year = rf"(?:,? (?:{any_of(('%Y',))}))?"
    weekday = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?"
    whole = rf"{weekday}(?:{any_of(_DAY_FORMATS)}){year}(?:[T_ -]?{_TIME_OF_DAY})?{year}"
    whole += rf"|(?<=\()(?:{as_python})(?:, \d+){{0,4}}"
    return re.compile(rf"(?<![\d.])(?:{whole}|(?:{any_of(_DAYS_BEFORE_A_TIME)})[T_ -]{_TIME_OF_DAY})(?!\d)")
