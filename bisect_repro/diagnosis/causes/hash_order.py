"""The data or the work follows the string hash seed, through the order of a set or a call of `hash`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from operator import itemgetter
from typing import NamedTuple

from bisect_repro.comparison.keys import place_key
from bisect_repro.comparison.rows import DataChange, Pattern
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.edits import SortSet, StableHash
from bisect_repro.diagnosis.evidence import data_changes, work
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.evidence.through_python import entry_points, link_to
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import how_rows_differ, opening
from bisect_repro.diagnosis.remedy import FIXED_HASH_SEED
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import THROUGH_PYTHON, Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Frame, Kind, Role, Stack
from bisect_repro.trace.facts import Fact

INFO = CauseInfo(Cause.HASH_ORDER, "the order of a set")
# Another hash seed moves nearly every element of a set. Even of three or four, it moves at least half.
_LEAST_SHARE_MOVED = 0.25


class Follows(Enum):
    DATA = auto()
    WORK = auto()


class SetDecides(NamedTuple):
    frame: Frame
    follows: Follows
    others: tuple[Frame, ...] = ()  # sets that fit as well

    def tell(self, symptom: Symptom) -> Story:
        if self.follows is Follows.WORK:
            summary = "the work follows the order of a set"
            evidence = [f"Both runs do the same work in another order, so {symptom.state or 'a tensor'} differs here."]
        else:
            summary, evidence = (
                f"the {'output' if symptom.output else 'data'} follows the order of a set",
                opening(symptom),
            )
            if symptom.shape is not Shape.FROM_OUTSIDE and symptom.by_hand:
                evidence += how_rows_differ(symptom)
        line = wording.line((self.frame,))
        evidence.append(f"{line} puts a set in order, and the runs have different string hash seeds.")
        if self.others:
            evidence.append(f"It may as well be {wording.listing(wording.line((each,)) for each in self.others)}.")
        if _hash_seed_was_set_too_late(symptom.runs):
            evidence.append("PYTHONHASHSEED is set only after Python has started, which does nothing.")
        return Story(summary, evidence, [f"Wrap the set at {line} in sorted(), or start Python with PYTHONHASHSEED=0."])


def _hash_seed_was_set_too_late(runs: Runs) -> bool:
    a, b = (str(run.environment.get(Fact.HASH_SEED)) for run in (runs.a, runs.b))
    return a == b and a.isdecimal()


@rule(*THROUGH_PYTHON)
def set_reaches_the_symptom(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect a set whose order can reach the symptom. That any two runs hash strings differently is not enough."""
    runs = symptom.runs
    if not _hash_seeds_differ(runs):
        return
    reordered = bool(runs.a.noted.set_orders) and _is_same_work_reordered(symptom)
    targets = _lines_of_the_work(symptom) if reordered else entry_points(symptom)
    if not targets:
        return
    links = [(link_to(symptom, (order,), targets), order) for order in runs.a.noted.set_orders]
    link, order = max(links, key=itemgetter(0), default=(Link.NONE, None))
    if order is None or link <= Link.WEAK:
        return
    if reordered:
        follows = Follows.WORK
        support, sign = _support_for_rearranged(symptom, link), Sign.PERMUTATION
    else:
        follows = Follows.DATA
        support, sign = _support_for_values(symptom, link)
    if support is Support.REMOTE and (link < Link.TRACED or symptom.resumed or not symptom.same_command):
        return
    yield Hypothesis(
        Cause.HASH_ORDER,
        support,
        SetDecides(order, follows, tuple(other for alike, other in links if alike is link and other != order)),
        origin=(order,),
        subject="hash seed",
        remedies=(replace(FIXED_HASH_SEED, written_as=SortSet(order[:2])),),
        settings=(Fact.STRING_HASH, Fact.HASH_SEED),
        link=link.by_names_alone,
        sign=sign,
    )


def _support_for_rearranged(symptom: Symptom, link: Link) -> Support:
    """The recording shows the same things in another order, which is just what a set of strings does."""
    if link < Link.TRACED:
        return Support.GUESSED if symptom.shape is Shape.FROM_OUTSIDE else Support.REMOTE
    return Support.CONSISTENT if link is Link.AT_ORIGIN else Support.GUESSED


def _support_for_values(symptom: Symptom, link: Link) -> tuple[Support, Sign]:
    """How well a set explains differing data, and by which sign."""
    is_unexplained_record = symptom.by_hand and not symptom.arguments
    if symptom.shape not in (Shape.FROM_OUTSIDE, Shape.OTHER_OUTPUT) and not is_unexplained_record:
        return Support.REMOTE, Sign.USUAL
    change = data_changes.change_of(symptom)
    if _moves_too_few_rows(change):
        return Support.REMOTE, Sign.USUAL
    if change.pattern is Pattern.RELABELLED:
        return _support_for_rearranged(symptom, link), Sign.PERMUTATION
    if change.pattern in data_changes.REARRANGED:
        return _support_for_rearranged(symptom, link), Sign.STRING_HASH
    return Support.GUESSED if link >= Link.TRACED else Support.REMOTE, Sign.STRING_HASH


def _moves_too_few_rows(change: DataChange) -> bool:
    row_by_row = change.pattern in (Pattern.REORDERED, Pattern.CHANGED) and not change.also_relabelled
    return row_by_row and len(change.differing) < _LEAST_SHARE_MOVED * change.rows


def _lines_of_the_work(symptom: Symptom) -> list[Stack]:
    return [symptom.stack, *(writer.site.stack for writer in symptom.writers.values())]


def _is_same_work_reordered(symptom: Symptom) -> bool:
    """Whether both runs do the same work on the model in another order.

    As when layers are built, parameters are grouped or losses are added in a loop over a set.
    """
    fork = symptom.fork
    events = list(symptom.writers.values()) or [symptom.event]
    if symptom.state is None and not any(event.site.derived for event in events):
        return False  # reordered data is recognised by its rows, which is stronger evidence
    if fork:
        return work.is_reordered(symptom.runs, fork)
    if symptom.kind is not Kind.OP or not symptom.pair.differing_arguments():
        return False
    return _arguments_at(symptom, "A") == _arguments_at(symptom, "B")


def _arguments_at(symptom: Symptom, side: str) -> Counter[object]:
    """What the symptom's line was given in its step, in any order."""
    run, op = symptom.run(side), symptom.event_in(side)
    place = place_key(op.site)
    given: Counter[object] = Counter()
    for event in run.events(op.step, Kind.OP):
        if place_key(event.site) == place:
            numbers = tuple(scalar.digest for scalar in event.of_role(Role.SCALAR))
            given[event.site.arguments, numbers] += 1
    return given


class HashDecides(NamedTuple):
    frame: Frame

    def tell(self, symptom: Symptom) -> Story:
        line = wording.line((self.frame,))
        evidence = [*opening(symptom), f"{line} calls hash(), and the runs have different string hash seeds."]
        fix = f"Use zlib.crc32(text.encode()) in place of hash() at {line}, or start Python with PYTHONHASHSEED=0."
        return Story("the data follows the built-in hash of a string", evidence, [fix])


@rule(*THROUGH_PYTHON)
def hash_reaches_the_symptom(symptom: Symptom) -> Iterator[Hypothesis]:
    runs, targets = symptom.runs, entry_points(symptom)
    if not targets or not _hash_seeds_differ(runs):
        return
    for frame in runs.a.noted.string_hashes:
        if link_to(symptom, (frame,), targets) >= Link.TRACED:
            yield Hypothesis(
                Cause.HASH_ORDER,
                Support.GUESSED if symptom.same_command else Support.REMOTE,
                HashDecides(frame),
                origin=(frame,),
                subject="hash seed",
                remedies=(replace(FIXED_HASH_SEED, written_as=StableHash(frame[:2])),),
                settings=(Fact.STRING_HASH, Fact.HASH_SEED),
                link=Link.TRACED,
                sign=Sign.STRING_HASH,
            )


def _hash_seeds_differ(runs: Runs) -> bool:
    return runs.a.environment.get(Fact.STRING_HASH) != runs.b.environment.get(Fact.STRING_HASH)


RULES = (set_reaches_the_symptom, hash_reaches_the_symptom)
