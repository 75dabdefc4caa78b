"""A difference in what the runs print or write, in words."""

from bisect_repro.comparison.output.differences import Difference, Weight
from bisect_repro.diagnosis import wording

_LONGEST = 160


def what(difference: Difference) -> str:
    """The thing that differs, as the subject of a sentence."""
    if difference.file:
        return difference.file
    stack = difference.origin.stack
    return f"what {wording.line(stack)} prints" if stack else "what the command prints"


def both_values(difference: Difference) -> list[str]:
    """Sentences that show the value in each run."""
    a, b = (_cut(value) for value in (difference.a, difference.b))
    if difference.weight is Weight.UNREAD and not (a or b):
        return [wording.sentence(f"{what(difference)} could not be read: {difference.part}")]
    if difference.a is None or difference.b is None:
        return [_only_in_one_run(difference)]
    if difference.line_a and difference.a == difference.line_a:
        return [_where(difference, "differs."), *_lines(difference)]
    value = f"`{difference.part}`" if difference.part and not difference.part.startswith("the ") else difference.part
    sentences = [_where(difference, f"has {wording.both(a, b)}{f', for {value}' if value else ''}.")]
    if difference.is_reordered:
        sentences.append("Both runs have the same lines, in another order.")
    return [*sentences, *_lines(difference)]


def _where(difference: Difference, rest: str) -> str:
    subject = what(difference)
    return f"{subject if difference.file else subject[0].upper() + subject[1:]} {rest}"


def _lines(difference: Difference) -> list[str]:
    if not difference.line_a or (difference.file and difference.part and difference.line_a == difference.a):
        return []
    return [f"Run A: {_cut(difference.line_a)}", f"Run B: {_cut(difference.line_b)}"]


def _only_in_one_run(difference: Difference) -> str:
    side, value = ("A", difference.a) if difference.b is None else ("B", difference.b)
    if not difference.file:
        return f"Only run {side} prints: {_cut(value)}"
    if difference.part:
        return f"Only run {side} has `{difference.part}` in {difference.file}."
    if difference.line_a or difference.line_b:
        return f"Only run {side} writes to {difference.file}: {_cut(value)}"
    return f"Only run {side} writes {difference.file}."


def why_set_aside(difference: Difference) -> str:
    """One sentence on a difference that is neither a result nor a time."""
    if difference.a is None or difference.b is None:
        return _only_in_one_run(difference)
    values = wording.both(_cut(difference.a, 40), _cut(difference.b, 40))
    where = difference.file or "the printed text"
    if difference.weight is Weight.EXTRA:
        return f"A library's message in {where} differs: {values}."
    return f"Something in {where} differs, and is not taken for a result: {values}."


def _cut(text: str | None, longest: int = _LONGEST) -> str:
    text = (text or "").strip()
    return text if len(text) <= longest else f"{text[: longest - 1]}…"
