"""The one place that keeps a report from advising what the user has just done."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from bisect_repro.analysis.outcome import Outcome

_TOLERANT, _MAP = "--tolerant", "--map"
_CHECK = ("`bisect-repro check`", "use check")
_BETWEEN_SENTENCES = re.compile(r"(?<=\.) (?=[A-Z`])")
_BETWEEN_CLAUSES = re.compile(r"(, or |; )")


def options_given(*, is_tolerant: bool, has_names: bool) -> list[str]:
    return [option for option, is_given in {_TOLERANT: is_tolerant, _MAP: has_names}.items() if is_given]


def with_fitting_advice(outcome: Outcome) -> Outcome:
    tolerance = outcome.tolerance
    given = options_given(is_tolerant=tolerance is not None, has_names=bool(tolerance and tolerance["names"]))
    if outcome.check:  # it records the statements by itself
        given += [*_CHECK, "--lines"]
    if not given:
        return outcome
    findings = [replace(finding, fix=_each_without(finding.fix, given)) for finding in outcome.findings]
    missing = [entry | {"text": without_advice(entry["text"], given)} for entry in outcome.missing]
    if tolerance and (first := tolerance["first_bit_difference"]):
        tolerance = tolerance | {"first_bit_difference": first | {"fix": _each_without(first["fix"], given)}}
    unobserved = _each_without(outcome.unobserved, given)
    return replace(outcome, findings=findings, missing=missing, tolerance=tolerance, unobserved=unobserved)


def _each_without(texts: Iterable[str], given: Collection[str]) -> list[str]:
    return [fitting for text in texts if (fitting := without_advice(text, given))]


def without_advice(text: str, given: Collection[str]) -> str:
    """A text without the sentences, and the parts of them, that tell the user to give one of these options."""
    if not any(option in text for option in given):
        return text
    return " ".join(filter(None, (_sentence_without(sentence, given) for sentence in _BETWEEN_SENTENCES.split(text))))


def _sentence_without(sentence: str, given: Collection[str]) -> str:
    parts = ["", *_BETWEEN_CLAUSES.split(sentence.removesuffix("."))]
    clauses = zip(parts[::2], parts[1::2], strict=True)
    kept = [(joint, clause) for joint, clause in clauses if not any(option in clause for option in given)]
    if not kept:
        return ""
    (joint, first), *rest = kept
    first = first[:1].upper() + first[1:] if joint else first
    return first + "".join(joint + clause for joint, clause in rest) + "."
