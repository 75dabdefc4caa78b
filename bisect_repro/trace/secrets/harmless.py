"""Decides whether text is harmless, and masks what is not.

People write words, numbers and punctuation in a few ways, and a generated key follows none of them. So each piece of a
text gets points for being odd and loses some for being ordinary, and a harmless text has no stretch with many points.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from itertools import pairwise

REDACTED = "<redacted>"
MASK = r"<masked [0-9a-f]{4}>"

_TOO_ODD = 3.7
_SHORTEST_KEY = 8
_SHORTEST_WORD = 3
_LONG_WORD = 12
_OTHER_PARTS_PER_WORD = 2

# The letters that often follow each letter in English and in code, and those that sometimes do.
_FOLLOWERS = {
    "a": ("bcdgilmnprstuvxy", "fhkwz"),
    "b": ("aeilou", "cdfjmrsty"),
    "c": ("aehiklorstu", "cdmpy"),
    "d": ("adeiosu", "cfglnprtxy"),
    "e": ("acdefgilmnpqrstvx", "bhkouwyz"),
    "f": ("aefilortu", "nsy"),
    "g": ("ehirs", "aglmnoptu"),
    "h": ("aeiot", "blmnrsuy"),
    "i": ("abcdefglmnoprstvz", "jkqux"),
    "j": ("", "aeiou"),
    "k": ("e", "ailnopstuw"),
    "l": ("adeilostuy", "bcfgmnprv"),
    "m": ("abeimopsu", "lnv"),
    "n": ("acdefginostuv", "bhklmpryz"),
    "o": ("abcdfglmnoprstuvw", "eijkxy"),
    "p": ("aeiloprstuy", "cdhm"),
    "q": ("u", "r"),
    "r": ("acdegimnorstuy", "bfklpvw"),
    "s": ("acehikopstu", "dfglmnqrvwy"),
    "t": ("acehiorstuy", "dflmnpwxz"),
    "u": ("abcelmnprst", "dfgikoxz"),
    "v": ("aei", "do"),
    "w": ("aei", "hnors"),
    "x": ("pt", "acei"),
    "y": ("p", "aeilmnorstu"),
    "z": ("e", "aiou"),
}
_COMMON_PAIR, _OCCASIONAL_PAIR, _RARE_PAIR = -0.6, 0.3, 1.2
_POINTS_OF_PAIRS = {
    first + second: points
    for first, followers in _FOLLOWERS.items()
    for letters, points in zip(followers, (_COMMON_PAIR, _OCCASIONAL_PAIR), strict=True)
    for second in letters
}
_FURTHER_LETTER = 0.4  # in a word that is longer than a long one
_JOINT = 1.0  # between letters and digits, or where the case changes
_JOINT_BEFORE_A_WORD = 0.3  # as in CamelCase
_SYMBOL = 0.8  # one that is seldom glued to what follows it
_SEPARATOR = -0.9
_AMONG_WORDS = 0.4  # a factor, for a name of which more than the following share is capitalised words
_SHARE_OF_WORDS = 0.35

_PIECE = re.compile(
    r"""
    (?P<notation>
        (?<![A-Za-z0-9])(?:
            [a-zA-Z.]{1,9}+(?:,[a-zA-Z.]{1,9}+){0,8}+->[a-zA-Z.]{0,9}+   # an einsum pattern
            | (?:a-[fz]|A-[FZ]|0-9){1,4}+                            # ranges in a regular expression
            | \d++(?:x\d++){1,8}+ | \d++e[-+]?\d{1,3}                # 3x224x224, 1e-4
            | 0x[0-9a-fA-F]{1,16}                                    # a constant or an address
            | \d\dT\d\d | e\dm\d(?:fn)?(?:uz)?                       # a time, a format of floats
            | [a-z]{1,3}\d++(?:e-\d{1,2})?                           # a setting in a run's name, as in bs32
            | [aA]?\d{1,3}(?:x\d{1,3})?[bBkKM]                       # a size, as in 8x7B
        )(?![A-Za-z0-9])
        | \\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[abdnrstwABDSWZ\W])   # an escape
        | (?:%[-+\d.]{0,6}[dfsrxmyYHMS]){1,8}+(?![A-Za-z0-9])        # a format
        | (?P<repeated>[^\w\s])(?P=repeated)++                       # a rule, or a traceback's carets
    )
    | (?P<name>[A-Za-z0-9]++)
    | (?P<symbol>[!#$%&;?@^~\\]|[*+<>|`)\]}](?=[A-Za-z0-9]))
    | (?P<separator>[_.,]|[^\x21-\x7e])
    | .
    """,
    re.VERBOSE,
)
_PART_OF_A_NAME = re.compile(r"ReLU|LoRA|[123][dD]$|[A-Z]?[a-z]++|[A-Z]+(?![a-z])|[0-9]++(?:x[0-9]++)*+")
_ABBREVIATIONS = frozenset({"tqdm", "xyxy", "xywh", "cxcywh", "nchw", "nhwc", "dqn", "sgd", "mlp"})


def is_harmless(text: str) -> bool:
    """Whether text is made of words, numbers and the usual notations of code, with nothing that could be a key."""
    if len(text) < _SHORTEST_KEY:
        return True
    stretch = 0.0
    for points in _points_of_pieces(text):
        stretch = max(0.0, stretch + points)
        if stretch >= _TOO_ODD:
            return False
    return True


def _points_of_pieces(text: str) -> Iterator[float]:
    for piece in _PIECE.finditer(text):
        if piece.lastgroup == "name":
            yield from _points_of_name(piece[0])
        elif piece.lastgroup == "symbol":
            yield _SYMBOL
        elif piece.lastgroup == "separator":
            yield _SEPARATOR


def _points_of_name(name: str) -> Iterator[float]:
    """The points of each part of a run of letters and digits, such as `Conv`, `3x3` and `Block`."""
    parts = _PART_OF_A_NAME.findall(name)
    # The name of a class is often words with abbreviations among them, as `SeamlessM4Tv2` is.
    letters_in_words = sum(map(len, filter(_is_capitalised_word, parts)))
    weight = _AMONG_WORDS if letters_in_words > len(name) * _SHARE_OF_WORDS else 1
    for position, part in enumerate(parts):
        points = _points_of_part(part)
        if position:
            points += _JOINT_BEFORE_A_WORD if _is_word(part) else _JOINT
        yield points * weight


@lru_cache(maxsize=2**12)
def _points_of_part(part: str) -> float:
    if part[0].isdigit() or part.lower() in _ABBREVIATIONS:
        return 0
    for_pairs = sum(_POINTS_OF_PAIRS.get(first + second, _RARE_PAIR) for first, second in pairwise(part.lower()))
    return for_pairs + max(0, len(part) - _LONG_WORD) * _FURTHER_LETTER


def _is_word(part: str) -> bool:
    return len(part) >= _SHORTEST_WORD and _points_of_part(part) < _COMMON_PAIR


def _is_capitalised_word(part: str) -> bool:
    return len(part) > _SHORTEST_WORD and part.istitle() and _is_word(part)


# What is judged as one: a string with no space in it, or else all up to a space or such a string. A key may hold any
# punctuation, so none ends it. Masks, and the digests by which estimators' objects are told apart, are our own.
_OWN_MARK = rf"{MASK}|{REDACTED}|(?<=[\w.][ ])\#[0-9a-f]{{16}}\b"
_OWN_MARKS = re.compile(f"({_OWN_MARK})")
_RUN = re.compile(rf"[\x21-\x7e]{{{_SHORTEST_KEY},}}")
_STRING = re.compile(
    r"""((?:^|(?<=[(\[{=,:]))[rbf]{0,2}(?:"(?:\\.|[^"\\]){0,4096}+"|'(?:\\.|[^'\\]){0,4096}+')(?=$|[)\]},:;.]))""",
)
_DELIMITERS = r"""\\=,:;&?"'()\[\]{}"""
_FIELD = re.compile(rf"(?<![^{_DELIMITERS}])[\w.@+~/-]++(?![^{_DELIMITERS}])")
_NAME = re.compile(r"[-+~._]*+(?:[A-Z]?[a-z]++|[A-Z]++)\d{0,4}(?:[-_.]++(?:[A-Z]?[a-z]*+|[A-Z]++)\d{0,4})*+")
_LETTERS = re.compile(r"[A-Za-z]+")
_SIGN_OF_A_PATH = re.compile(r"^[~.]*/[a-z]++\d*+/|/[^/]*\.[a-z][a-z0-9]{1,4}$")  # /tmp/..., or a file's ending
_OPENING = re.compile(
    r"""(?:(?:-{0,2}[a-z]{1,8}|[A-Z]++(?:_[A-Z]++)++)=(?!=|$))?(?:[/\\=,:(\[{]{0,3}(?:[rbf]{0,2}\\?["']{1,3})?)"""
)
# A whole string, argument or setting with no separator in it. Passwords look like this, so it must prove to be words.
_LONE_VALUE = re.compile(
    rf"""
    (?P<before>^(?:-{{0,2}}[A-Za-z_][\w.-]{{0,80}}=)?|(?P<quote>["']))
    (?P<value>[A-Za-z0-9!#$%&*+?@^~]{{{_SHORTEST_KEY},4096}}+)
    (?=(?(quote)(?P=quote)|\Z))
    """,
    re.VERBOSE,
)
_WORDS_ALONE = re.compile(r"[#$*+@~]*+(?P<name>[A-Za-z0-9]*+)(?:@\d++|[!?*+]*+)")  # as in recall@10 and Finished!
_VERSION = re.compile(r"[vV]\d(?![a-z\d])")
_CLOSING = re.compile(r"""(?:\\?["']{1,3}[)\]}]{0,4})?[/\\,;:&.()]?$""")


def masked(text: str) -> str:
    """The text with a mask in place of each piece that is not harmless. Equal pieces get equal masks."""
    parts = _OWN_MARKS.split(_LONE_VALUE.sub(_mask_unless_words, text))
    parts[::2] = [_RUN.sub(lambda run: _mask_run(run[0]), part) for part in parts[::2]]
    return "".join(parts)


def hides_something(text: str) -> bool:
    """Whether part of a text has been masked or redacted."""
    return REDACTED in text or re.search(MASK, text) is not None


def _mask_run(run: str) -> str:
    if is_harmless(run):
        return run
    return "".join(map(_mask_between_names, _STRING.split(run)))


def _mask_between_names(text: str) -> str:
    """Keep the names and paths that stand between delimiters, and judge all that lies between two of them as one."""
    parts = []
    position = 0
    for field in _FIELD.finditer(text):
        segments = field[0].split("/")
        if any(map(_is_surely_a_name, segments)) or _SIGN_OF_A_PATH.search(field[0]):
            parts.append(_mask_whole(text[position : field.start()]))
            parts.append("/".join(map(_mask_whole, segments)))
            position = field.end()
    parts.append(_mask_whole(text[position:]))
    return "".join(parts)


def _is_surely_a_name(text: str) -> bool:
    """A stricter test than `is_harmless`, which any short fragment of a key would pass."""
    if not (_NAME.fullmatch(text) and is_harmless(text)):
        return False
    words = filter(_is_word, _LETTERS.findall(text))
    return any(word.islower() or _is_capitalised_word(word) for word in words)


def _mask_whole(text: str) -> str:
    """One mask for the text, unless it is harmless. The quotes and brackets around it stay."""
    opening, closing = _OPENING.match(text), _CLOSING.search(text)
    assert opening and closing  # both match an empty string
    piece = text[opening.end() : closing.start()]
    if is_harmless(piece):
        return text
    return opening[0] + mask_of(piece) + closing[0]


def _mask_unless_words(lone: re.Match[str]) -> str:
    return lone[0] if _is_made_of_words(lone["value"]) else lone["before"] + mask_of(lone["value"])


def _is_made_of_words(value: str) -> bool:
    """Whether a value is a number or a notation, or words with no more than an abbreviation and a number among them."""
    if value.isdigit() or all(piece["notation"] for piece in _PIECE.finditer(value)):
        return True
    alone = _WORDS_ALONE.fullmatch(value)
    if alone is None:
        return False
    parts = _PART_OF_A_NAME.findall(_VERSION.sub("", alone["name"], count=1))
    if alone["name"] != value and "@" not in value and any(map(str.isdigit, parts)):
        return False  # as in Summer2024!
    words = list(filter(_is_word, parts))
    return len(parts) == 1 or len(parts) - len(words) <= _OTHER_PARTS_PER_WORD * len(words)


def mask_of(piece: str) -> str:
    """Two bytes tell two values apart, and are too few to give a key back."""
    return f"<masked {blake2b(piece.encode(), digest_size=2).hexdigest()}>"
