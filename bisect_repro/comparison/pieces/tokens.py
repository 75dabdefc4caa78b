"""How far apart two runs are at each token that they share."""

from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.pieces.overlap import Match, Overlap
from bisect_repro.comparison.pieces.tensors import Tensor
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.layout import Form

_NO_TOKEN = -1


class TokenGaps(NamedTuple):
    """One entry for each position that both runs score."""

    sequences: Array
    positions: Array  # in the sequence, less its padding
    errors: Array  # relative, of all its scores
    gaps: Array  # run B's log-probability of the next token, less run A's. NaN where that is not known


class Parting(NamedTuple):
    """The first token that two generations choose differently."""

    sequence: int
    position: int
    margin: float | None  # between the two in run A's scores, if each run chose its own best


def errors_by_row(tensor: Tensor) -> Array:
    a, b = (side.whole.data.reshape(len(side.whole.data), -1) for side in (tensor.fit.a, tensor.fit.b))
    with np.errstate(all="ignore"):
        finite_a, finite_b = np.isfinite(a), np.isfinite(b)
        a, b = (np.where(finite_a & finite_b, each, np.float32(0)) for each in (a, b))
        sizes = np.maximum(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
        errors = np.nan_to_num(np.linalg.norm(a - b, axis=1) / sizes)
    return np.where((finite_a != finite_b).any(1), np.inf, errors)


def in_sequences(overlap: Overlap, numbers: Array) -> tuple[Array, Array]:
    """The sequence that each of some shared tokens is in, and its position there."""
    sequences = overlap.match_numbers[numbers]
    firsts = np.cumsum([0, *(match.length for match in overlap.matches)])
    return sequences, numbers - firsts[sequences]


def scores_among(overlap: Overlap, tensors: list[Tensor]) -> list[Tensor]:
    """The model's outputs that score every token of the vocabulary at each position."""
    if not overlap.matches or not all(match.a.are_tokens for match in overlap.matches):
        return []
    largest = max(int(match.a.values.max()) for match in overlap.matches)
    outputs = [each for each in tensors if each.decides and len(each.fit.shape) == 1 and each.fit.shape[0] > largest]
    per_token = (each for each in outputs if any(len(each.pieces[side][0].shape) == 3 for side in "AB"))
    first = max(per_token, key=lambda each: "logits" in each.name, default=None)
    return [each for each in outputs if first and each.name == first.name]


def token_gaps(overlap: Overlap, scores: list[Tensor]) -> TokenGaps:
    following = np.concatenate(list(map(_next_tokens, overlap.matches)))
    numbers = np.concatenate([each.numbers for each in scores if each.numbers is not None])
    errors = np.concatenate(list(map(errors_by_row, scores)))
    gaps = np.concatenate([_gaps(each, following[each.numbers]) for each in scores])
    order = np.argsort(numbers)
    return TokenGaps(*in_sequences(overlap, numbers[order]), errors[order], gaps[order])


def _next_tokens(match: Match) -> Array:
    """A generation never feeds its last token, so the other run may have one more."""
    tokens = np.full(match.length, _NO_TOKEN)
    tokens[:-1] = match.a.values[match.start_a + 1 : match.start_a + match.length]
    for own, start, other in ((match.a, match.start_a, match.b), (match.b, match.start_b, match.a)):
        if other.is_generated and len(own.values) > start + match.length:
            tokens[-1] = own.values[start + match.length]
    return tokens


def _gaps(scores: Tensor, tokens: Array) -> Array:
    if scores.fit.form is not Form.FULL:
        return np.full(len(tokens), np.nan)
    is_known = (tokens >= 0) & (tokens < scores.fit.shape[0])
    a, b = (_log_probabilities(side.whole.data, tokens * is_known) for side in (scores.fit.a, scores.fit.b))
    with np.errstate(all="ignore"):
        return np.where(is_known, b - a, np.nan)


def _log_probabilities(scores: Array, tokens: Array) -> Array:
    with np.errstate(all="ignore"):
        below_best = scores - scores.max(1, keepdims=True)
        chosen: Array = below_best[np.arange(len(tokens)), tokens] - np.log(np.exp(below_best).sum(1, dtype=np.float64))
    return chosen


def first_parting(overlap: Overlap, scores: list[Tensor]) -> Parting | None:
    parted = [(match.length, number) for number, match in enumerate(overlap.matches) if match.part_ways]
    if not parted:
        return None
    position, sequence = min(parted)
    match, last = overlap.matches[sequence], int(np.flatnonzero(overlap.match_numbers == sequence)[-1])
    chosen = int(match.a.values[position]), int(match.b.values[position])
    for tensor in scores:
        for row in np.flatnonzero(tensor.numbers == last) if tensor.fit.form is Form.FULL else ():
            a, b = tensor.fit.a.whole.data[row], tensor.fit.b.whole.data[row]
            if (a.argmax(), b.argmax()) == chosen:
                return Parting(sequence, position, float(a[chosen[0]] - a[chosen[1]]))
    return Parting(sequence, position, None)
