"""What a rule proposes: a cause, the facts that speak for it, and how well they do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import NamedTuple, Protocol

from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.arguments import Change
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.remedy import Remedy
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Event, Frame, Stack


class Support(IntEnum):
    """How well the recording ties a cause to the symptom, from the weakest to the strongest."""

    REMOTE = 0  # something differs, and nothing ties it to the symptom. It can be an alternative, never the cause
    BARE = 1  # the symptom alone suggests it, as a differing argument suggests configuration
    GUESSED = 2  # names in the source lead from it to the symptom
    CONSISTENT = 3  # something differs, at the symptom, that could do this
    OBSERVED = 4  # the recording shows the link
    TESTED = 5  # an experiment changed this one thing, and the difference went


class Confidence(StrEnum):
    PROVEN = "proven"
    LIKELY = "likely"
    POSSIBLE = "possible"


class Story(NamedTuple):
    """A hypothesis in words."""

    summary: str
    evidence: Sequence[str]
    fix: Sequence[str] = ()


class Facts(Protocol):
    """What a rule found, as data. It becomes sentences only once `decide` has chosen."""

    def tell(self, symptom: Symptom) -> Story: ...


@dataclass(frozen=True)
class Suspect:
    """A generator that may be behind a finding, and the line that made or seeded it."""

    generator: str
    made_at: Stack = ()
    seeding: str = ""
    via: str = field(default="", compare=False)  # the library function that seeded it


@dataclass(frozen=True)
class Hypothesis:
    cause: Cause
    support: Support
    facts: Facts
    origin: Stack = ()  # the line where the cause arose
    subject: str = ""  # the generator, state or setting at fault
    remedies: tuple[Remedy, ...] = ()
    suspects: tuple[Suspect, ...] = ()
    settings: tuple[str, ...] = ()  # the names of the settings that it rests on
    changes: Sequence[Change] = ()  # the arguments or hyperparameters at fault, with both values
    link: Link = Link.NONE  # how firmly the source ties its origin to the symptom, where the way leads through Python
    sign: Sign = Sign.USUAL
    partial: bool = False  # part of what it would take to tell was not recorded
    also_fits: tuple[Cause, ...] = ()  # causes that these facts cannot tell from this one
    any_size: bool = False  # here the cause can do more than round
    arose_in: Frame | None = None  # a library's line beneath the origin
    independent: bool = False  # here it cannot have followed from an earlier difference
    shown_at: Event | None = None  # an event that says more than the one where the runs first differ
    side: str = "A"  # the run that `shown_at` and `arose_in` are from
