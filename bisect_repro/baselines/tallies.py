"""Reduces what a run printed and wrote to digests and a few numbers, with no text and no times."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64

from bisect_repro.comparison.output.differences import Weight, last_digit, weigh
from bisect_repro.comparison.output.lines import Line, Side, digest_of, place_of, shape_of_name
from bisect_repro.comparison.output.members import lines_of, looks_of, spot_of, values_of
from bisect_repro.comparison.output.tokens import Looks, Token
from bisect_repro.trace.arrays import Array, as_real
from bisect_repro.trace.events import Kind, Role
from bisect_repro.trace.notes import OutputPlace, Tally
from bisect_repro.trace.output import Document, Maker, Member, Origin, Output, Timing
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.sketch import sketch

MOST_NUMBERS = 8  # that are kept as they are
_MOST_TALLIES = 40  # of one place. The others are joined into one
_MOST_FILES = 200
_OTHERS = "others"


@dataclass
class _Counter:
    """Adds up one tally."""

    name: str = ""
    lines: int = 0
    size: int = 0
    last_digit: float = 0.0
    digest: xxh3_64 = field(default_factory=xxh3_64)
    whole: xxh3_64 = field(default_factory=xxh3_64)
    numbers: list[float] = field(default_factory=list)
    fractions: list[float] = field(default_factory=list)

    def add_line(self, tokens: list[Token], *, with_words: bool) -> None:
        self.lines += 1
        for token in tokens:
            if token.number is None and not with_words:
                continue
            self.digest.update(f"{token.text} ".encode(errors="replace"))
            if token.number is None:
                continue
            self.size += 1
            self.numbers += [token.number][: MOST_NUMBERS + 1 - len(self.numbers)]
            if token.text.lstrip("-+").isdecimal():
                self.whole.update(f"{token.text} ".encode())
            else:
                self.fractions.append(token.number)
                self.last_digit = max(self.last_digit, last_digit(token.text))

    def add_array(self, member: Member) -> None:
        self.lines += 1
        self.size += member.size
        self.digest.update(f"{member.type} {member.digest} ".encode())
        values = np.frombuffer(member.sketch) if member.sketch else values_of(member)
        if not member.size or (len(values) < member.size and not member.sketch) or "float" not in member.type:
            self.whole.update(f"{member.digest} ".encode())  # it must be equal, or cannot be measured
        else:
            self.fractions += values.tolist()
        self.numbers += values[: MOST_NUMBERS + 1].tolist()

    def tally(self, wording: str) -> Tally:
        is_few = self.size <= MOST_NUMBERS
        return Tally(
            wording=wording,
            digest=self.digest.hexdigest(),
            lines=self.lines,
            size=self.size,
            sums=tuple(self.numbers if is_few else _sums(np.array(self.fractions)).tolist()),
            whole="" if is_few and self.size else self.whole.hexdigest(),
            last_digit=self.last_digit,
            name=self.name,
        )


def _sums(values: Array) -> Array:
    """A sketch with fewer buckets."""
    buckets = sketch(values) if len(values) else np.zeros(1)
    return np.bincount(np.arange(len(buckets)) % MOST_NUMBERS, buckets)


class _Place:
    def __init__(self) -> None:
        self.counters: dict[str, _Counter] = defaultdict(_Counter)
        self.order = xxh3_64()

    def counter(self, wording: str, name: str = "") -> _Counter:
        if wording not in self.counters and len(self.counters) >= _MOST_TALLIES:
            return self.counters[_OTHERS]
        self.counters[wording].name = name
        return self.counters[wording]


class Tallier:
    def __init__(self, run: Reader, output: Output, varying: Collection[str]) -> None:
        """`varying` are the spots that are known to hold times."""
        self._run = run
        self._side = Side(output)
        self._varying = varying

    def places(self) -> list[OutputPlace]:
        output = self._side.output
        places = list(self._of_text(output.printed, ""))
        seen: Counter[str] = Counter()
        # The user's files first, since a library may write thousands of its own.
        files = sorted(output.files, key=lambda file: output.origins[file.origin].maker is not Maker.USER)
        for number, file in enumerate(files):
            origin, shape = output.origins[file.origin], shape_of_name(file.name)
            if number >= _MOST_FILES and origin.maker is not Maker.USER:
                break
            if origin.timing is Timing.DECIDES:  # its contents are those of whichever step the clock chose
                places.append(self._finished(_Place(), file, digest_of([shape]), origin, 0, is_log=True))
                continue
            key = shape if shape == file.name else f"{shape} {file.step}"
            seen[key] += 1
            places += self._of_file(file, origin, f"{key} {seen[key]}")
        return places

    def _of_file(self, file: Document, origin: Origin, key: str) -> Iterator[OutputPlace]:
        place = _Place()
        if not file.passages:
            for member in sorted(file.members, key=lambda member: member.size > 1):
                self._add_member(place, member, file, origin)
        if (
            file.rest is not None
            and digest_of([place_of(origin), shape_of_name(file.name)]) + " rest" not in self._varying
        ):
            place.counter("rest").add_array(Member("", file.rest))
        yield self._finished(place, file, digest_of([key]), origin, file.step, is_log=False)
        yield from self._of_text(file, key)

    def _add_member(self, place: _Place, member: Member, file: Document, origin: Origin) -> None:
        if spot_of(member, file) in self._varying:
            return
        if member.text is not None:
            counter = place.counter(digest_of([member.path]), member.path)
            for line in lines_of(member, file, self._side):
                counter.add_line(self._results_in(line), with_words=True)
        elif not member.size and (file.saved_as is not None or origin.maker is not Maker.USER):
            return  # its tensors are compared as they are saved, or it is a library's own
        elif looks_of(member, file, self._side) > Looks.TRACED_TIME:
            is_a_weight = member.size > MOST_NUMBERS and file.saved_as is not None
            counter = place.counters[_OTHERS] if is_a_weight else place.counter(digest_of([member.path]), member.path)
            counter.add_array(member)

    def _of_text(self, document: Document, key: str) -> Iterator[OutputPlace]:
        by_place: dict[str, list[Line]] = defaultdict(list)
        for (name, _), lines in self._side.groups(document).items():
            by_place[name] += lines
        for name, lines in by_place.items():
            origin, place = lines[0].origin, _Place()
            if origin.timing is Timing.DECIDES or place_of(origin) in self._varying:
                continue
            lines.sort(key=lambda line: line.essence if origin.is_concurrent else line.order)
            for line in lines:
                if origin.maker is not Maker.USER and not any(
                    each.number is not None for each in self._results_in(line)
                ):
                    continue
                wording = digest_of(line.wording)
                counter = place.counter(wording)
                counter.add_line(self._results_in(line), with_words=wording not in place.counters)
                place.order.update(wording.encode())
            step = 0 if origin.is_concurrent else min(line.step for line in lines)
            is_log = bool(name) and self._is_log(lines, step)
            yield self._finished(place, document, digest_of([key, name, "text"]), origin, step, is_log=is_log)

    def _results_in(self, line: Line) -> list[Token]:
        tokens = []
        for place, token in enumerate(line.tokens):
            is_unclear = token.number is not None and weigh(token.looks, line.origin) is Weight.UNCLEAR
            if token.may_be_a_result and not (is_unclear and self._varying and line.spot(place) in self._varying):
                tokens.append(token)
        return tokens

    def _is_log(self, lines: list[Line], first_step: int) -> bool:
        """Whether a line prints no value, or only values of the training that is compared anyway."""
        if lines[0].origin.is_constant or not any(self._has_a_value(line) for line in lines):
            return True
        if self._run.counts_updates and first_step < self._run.last_step:
            return True
        fractions = [token for line in lines for token in self._results_in(line) if "." in token.text and token.number]
        losses = self._losses({line.step for line in lines})
        return bool(fractions) and all(_shows_one_of(token, losses) for token in fractions)

    def _has_a_value(self, line: Line) -> bool:
        return not line.has_a_time or any(token.number is not None for token in self._results_in(line))

    def _losses(self, steps: set[int]) -> list[float]:
        """The single numbers that were recorded in these steps and the ones before them."""
        run, numbers = self._run, []
        for step in steps | {step - 1 for step in steps}:
            for event in run.events(step, Kind.LOSS, Kind.RECORD):
                values = (run.value(operand) for operand in event.of_role(Role.OUTPUT) if not operand.slot.shape)
                numbers += [float(as_real(value)[0]) for value in values if value is not None]
        return numbers

    def _finished(
        self, place: _Place, document: Document, key: str, origin: Origin, step: int, *, is_log: bool
    ) -> OutputPlace:
        return OutputPlace(
            name=shape_of_name(document.name),
            identity=key,
            stack=origin.stack,
            maker=origin.maker,
            step=step,
            order=place.order.hexdigest(),
            tallies=[counter.tally(wording) for wording, counter in sorted(place.counters.items())],
            is_log=is_log,
            is_saved=document.saved_as is not None,
        )


def _shows_one_of(token: Token, numbers: list[float]) -> bool:
    assert token.number is not None
    slack = max(last_digit(token.text), 1e-6 * abs(token.number))
    return any(abs(number - token.number) <= slack for number in numbers)
