"""Pairs the files of two runs, and finds every way in which their output differs."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace

from bisect_repro.comparison.output.differences import Difference, Terms, Weight, weigh
from bisect_repro.comparison.output.lines import Side, digest_of, place_of, shape_of_name
from bisect_repro.comparison.output.members import MemberComparison
from bisect_repro.comparison.output.text import TextComparison
from bisect_repro.comparison.output.tokens import Looks
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.output import Document, Maker, Origin, Output, Timing
from bisect_repro.trace.reader import Reader

_WORD = re.compile(r"[\w.]+")
_FRACTION = re.compile(r"(?<![\d.])\d{1,6}\.\d+(?!\.?\d)")
_PRINTED_FIRST = 10**9


def terms_of(a: Reader, b: Reader, outputs: tuple[Output, Output], offset: int) -> Terms:
    words_a, words_b = (set(_WORD.findall(" ".join(run.command[1:]).replace("-", "_"))) for run in (a, b))
    words_a, words_b = ({word.strip("_") for word in words} for words in (words_a, words_b))
    facts = {(str(value), str(b.environment.get(name))) for name, value in a.environment.items()}
    leftovers = [*a.noted.files_left_by(b.noted), *b.noted.files_left_by(a.noted)]
    ran_the_same_code = outputs[0].code == outputs[1].code and a.finished and b.finished
    return Terms(
        is_same_program=ran_the_same_code and words_a == words_b and not offset,
        is_resumed=bool(offset),
        has_ranks=max(a.ranks, b.ranks) > 1,
        settings=(frozenset(words_a - words_b), frozenset(words_b - words_a)),
        facts=frozenset(facts),
        leftovers=frozenset(file.path for file in leftovers),
    )


def files_of_times(runs: Runs) -> set[int]:
    """The saved files that differ in nothing that is surely a result, by the digests of their names."""
    a, b = runs.a.output(), runs.b.output()
    if a is None or b is None:
        return set()
    differences = OutputComparison(a, b, terms_of(runs.a, runs.b, (a, b), runs.offset), runs.offset).differences()
    weights: dict[int, set[Weight]] = defaultdict(set)
    for difference in differences:
        if difference.saved_as is not None:
            weights[difference.saved_as].add(difference.weight)
    may_be_times = {Weight.SURROUNDINGS, Weight.TIME, Weight.TRACED_TIME, Weight.UNCLEAR}
    return {file for file, found in weights.items() if found <= may_be_times}


class OutputComparison:
    def __init__(self, a: Output, b: Output, terms: Terms, offset: int = 0) -> None:
        self._sides = Side(a), Side(b, offset)
        self._terms = terms
        self.lines_paired = 0
        self.files_paired = 0

    def differences(self) -> list[Difference]:
        """The first and weightiest at each spot, in the order in which the run made them."""
        a, b = (side.output for side in self._sides)
        found = list(_first_of_each_spot(self._of_documents(a.printed, b.printed)))
        for order, (own, other) in enumerate(self._paired_files(), _PRINTED_FIRST):
            of_file = self._of_files(own, other) if own and other else self._of_lone_file(own, other)
            found += (replace(difference, order=order) for difference in _first_of_each_spot(of_file))
        return sorted(found, key=lambda difference: (difference.step, difference.order))

    def _paired_files(self) -> list[tuple[Document | None, Document | None]]:
        """By name or, since a name can hold a time, by the line and the step that wrote them."""

        def by_name(_: Side, file: Document) -> Hashable:
            return file.name

        def by_line(side: Side, file: Document) -> Hashable:
            return side.places[file.origin], file.step + side.step_shift, shape_of_name(file.name)

        def by_line_alone(side: Side, file: Document) -> Hashable:
            has_a_line = bool(side.output.origins[file.origin].stack)
            return (
                side.places[file.origin],
                file.step + side.step_shift,
                file.name.rpartition(".")[2],
                has_a_line or id(file),
            )

        partners: dict[int, Document] = {}
        files_a, files_b = (side.output.files for side in self._sides)
        for key_of in (by_name, by_line, by_line_alone):
            partners |= self._partners(key_of, partners)
        taken = {id(file) for file in partners.values()}
        self.files_paired = len(partners)
        pairs: list[tuple[Document | None, Document | None]] = [(file, partners.get(id(file))) for file in files_a]
        return pairs + [(None, file) for file in files_b if id(file) not in taken]

    def _partners(
        self, key_of: Callable[[Side, Document], Hashable], known: dict[int, Document]
    ) -> dict[int, Document]:
        side_a, side_b = self._sides
        taken = {id(file) for file in known.values()}
        waiting: dict[Hashable, list[Document]] = defaultdict(list)
        for file in reversed(side_b.output.files):
            if id(file) not in taken:
                waiting[key_of(side_b, file)].append(file)
        partners = {}
        for file in side_a.output.files:
            if id(file) not in known and (candidates := waiting.get(key_of(side_a, file))):
                partners[id(file)] = candidates.pop()
        return partners

    def _of_lone_file(self, a: Document | None, b: Document | None) -> Iterator[Difference]:
        file, side = (a, self._sides[0]) if a else (b, self._sides[1])
        assert file is not None
        origin = side.output.origins[file.origin]
        weight = Weight.SURROUNDINGS if origin.timing is Timing.DECIDES else Weight.EXTRA
        yield _whole(weight, file, origin, *(("a file", None) if a else (None, "a file")))

    def _of_files(self, a: Document, b: Document) -> Iterator[Difference]:
        origin = self._sides[0].output.origins[a.origin]
        is_of_another_step = a.step != b.step + self._sides[1].step_shift and bool(a.members)
        if a.name != b.name:
            may_be_a_result = not is_of_another_step and self._names_hold_other_numbers(a, b, origin)
            named = _whole(Weight.UNCLEAR if may_be_a_result else Weight.SURROUNDINGS, a, origin, a.name, b.name)
            yield replace(named, part="the name", spot=f"{named.spot} name")
        for difference in self._of_documents(a, b):
            if is_of_another_step and origin.timing is Timing.DECIDES:
                yield _whole(Weight.SURROUNDINGS, a, origin, f"from step {a.step}", f"from step {b.step}")
            elif is_of_another_step and a.saved_as is not None and not self._terms.is_resumed:
                yield replace(difference, weight=min(difference.weight, Weight.LISTED))  # the saves are compared
            elif a.name != b.name and origin.maker is not Maker.USER and difference.weight is not Weight.RESULT:
                yield replace(difference, weight=min(difference.weight, Weight.EXTRA))  # a library's log of this run
            else:
                yield replace(difference, saved_as=a.saved_as)

    def _names_hold_other_numbers(self, a: Document, b: Document, origin: Origin) -> bool:
        """Whether a fraction that the script put into a file's name differs, as in best_0.93.pkl."""
        if self._terms.limit or not self._terms.is_same_program:
            return False
        if origin.maker is not Maker.USER or origin.timing is not Timing.NONE:
            return False
        return _FRACTION.findall(a.name) != _FRACTION.findall(b.name)

    def _of_documents(self, a: Document, b: Document) -> Iterator[Difference]:
        side_a, side_b = self._sides
        origin = side_a.output.origins[a.origin]
        if a.problem or b.problem:
            yield replace(_whole(Weight.UNREAD, a, origin, None, None), part=a.problem or b.problem)
            return
        if a.members or b.members:
            yield from MemberComparison(self._terms, self._sides, a, b).differences()
        is_cut = a.rest is not None or b.rest is not None
        if self._texts(side_a, a) != self._texts(side_b, b):
            may_lack_lines = is_cut or a.is_appended != b.is_appended or a.name in self._terms.leftovers
            groups_a, groups_b = side_a.groups(a), side_b.groups(b)
            self.lines_paired += sum(len(groups_a[key]) for key in groups_a.keys() & groups_b.keys())
            yield from TextComparison(self._terms, a.name, may_lack_lines=may_lack_lines).differences(
                groups_a, groups_b
            )
        else:
            self.lines_paired += sum(passage.text.count("\n") + 1 for passage in a.passages)
        if a.rest != b.rest:
            is_sure = not self._terms.limit and weigh(Looks.UNKNOWN, origin) is Weight.RESULT
            rest = _whole(
                Weight.RESULT if is_sure else Weight.UNCLEAR, a, origin, *(_digest(each.rest) for each in (a, b))
            )
            yield replace(rest, part="the part that was too long to keep", spot=f"{rest.spot} rest")

    def _texts(self, side: Side, document: Document) -> list[tuple[str, str]]:
        return [(side.places[passage.origin], passage.text) for passage in document.passages]


def _spot(file: Document, origin: Origin) -> str:
    return digest_of([place_of(origin), shape_of_name(file.name)])


def _whole(weight: Weight, file: Document, origin: Origin, a: str | None, b: str | None) -> Difference:
    return Difference(weight=weight, origin=origin, step=file.step, file=file.name, a=a, b=b, spot=_spot(file, origin))


def _digest(rest: int | None) -> str | None:
    return None if rest is None else f"the digest {rest % 2**16:04x}"


def _first_of_each_spot(differences: Iterable[Difference]) -> Iterable[Difference]:
    first: dict[Hashable, Difference] = {}
    for difference in differences:
        key = difference.spot, difference.weight, difference.origin.stack
        if key not in first or difference.step < first[key].step:
            first[key] = difference
    return first.values()
