"""The pieces of named state that a resumed run lacks, from the snapshots around its checkpoint."""

import re
from typing import NamedTuple

from bisect_repro.diagnosis.evidence.samples import in_loader
from bisect_repro.diagnosis.evidence.through_python import entry_points
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.events import Role
from bisect_repro.trace.notes import Held, Snapshot
from bisect_repro.trace.reader import Reader

_A_FLOAT = re.compile(r"-?\d+\.\d*(e[-+]\d+)?|nan|-?inf|-?\de[-+]\d+")
_LAST_NAME = re.compile(r"(\w+)\W*$")


class Around(NamedTuple):
    """The snapshots on both sides of one checkpoint. A rank that saves nothing has none at the save."""

    saved: Snapshot | None
    went_on: dict[str, Held]  # what had changed in the whole run, one step later
    resumed: dict[str, Held]  # after the resumed run's first step


class Differing(NamedTuple):
    whole: Held
    resumed: Held | None
    steps_later: int = 1  # than the checkpoint

    @property
    def path(self) -> str:
        return self.whole.path

    @property
    def name(self) -> str:
        return last_name(self.path)

    @property
    def started_afresh(self) -> bool:
        """Whether the resumed run has what the whole one had after its very first step."""
        return self.resumed is not None and self.resumed.shown == self.whole.at_first != self.whole.shown


def last_name(path: str) -> str:
    found = _LAST_NAME.search(path)
    return found[1] if found else path


def around_the_checkpoint(symptom: Symptom) -> Around:
    side, step = symptom.resumed or "B", abs(symptom.runs.offset)
    whole = symptom.run(OTHER[side])
    saves = [each for each in whole.noted.of(Snapshot) if each.step == step and each.saved_at is not None]
    return Around(next(iter(saves), None), _as_step_begins(whole, step + 1), _as_step_begins(symptom.run(side), 1))


def _as_step_begins(run: Reader, step: int) -> dict[str, Held]:
    snapshots = (each for each in run.noted.of(Snapshot) if each.step == step and each.saved_at is None)
    return {held.path: held for snapshot in snapshots for held in snapshot.pieces}


def tensors_that_were_read(symptom: Symptom) -> list[Differing]:
    """The pieces that held, at the save, what the whole run reads at the symptom, and that the resumed run lacks."""
    around, side = around_the_checkpoint(symptom), OTHER[symptom.resumed or "B"]
    differing = [*symptom.differing_inputs, *filter(None, [symptom.operands])]
    read = {(both.a if side == "A" else both.b).digest for both in differing}
    own_work = (event for of, event in symptom.unpaired_work if of == side and event.step >= abs(symptom.runs.offset))
    read |= {operand.digest for event in own_work for operand in event.of_role(Role.INPUT)}
    pieces = [Differing(held, around.resumed.get(held.path)) for held in around.saved.pieces] if around.saved else []
    holders = (each for each in pieces if not read.isdisjoint(each.whole.digests))
    return [each for each in holders if each.resumed is None or each.resumed.digests != each.whole.digests]


def differing_numbers(symptom: Symptom) -> list[Differing]:
    """Those that training changes. A fraction mostly follows from another difference, unless it has started afresh."""
    around = around_the_checkpoint(symptom)
    pieces = [Differing(held, around.resumed[path]) for path, held in around.went_on.items() if path in around.resumed]
    differing = (each for each in pieces if each.resumed and each.resumed.shown != each.whole.shown)
    kept = [each for each in differing if each.started_afresh or not _A_FLOAT.fullmatch(each.whole.shown)]
    return sorted(kept, key=lambda each: not each.started_afresh)


def counts_that_fall_behind(symptom: Symptom) -> list[Differing]:
    """Whole numbers that differ in the first snapshots after the symptom, however well the checkpoint restored them."""
    side, step = symptom.resumed or "B", abs(symptom.runs.offset)
    later = 2 ** max(symptom.event_in(side).step, 1).bit_length()
    whole, resumed = _as_step_begins(symptom.run(OTHER[side]), step + later), _as_step_begins(symptom.run(side), later)
    if not (whole and resumed):
        return []
    resumed = around_the_checkpoint(symptom).resumed | resumed  # a later snapshot holds only what has changed
    counts = (Differing(held, resumed[path], later) for path, held in whole.items() if path in resumed)
    return [
        each
        for each in counts
        if each.resumed and each.whole.shown.isdigit() and each.resumed.shown != each.whole.shown
    ]


def is_named_on_the_way(symptom: Symptom, piece: Differing) -> bool:
    """Whether the code that decides the symptom is a method that uses the piece, or a line that spells it out."""
    inside = in_loader(symptom)
    frames = [frame for stack in (*entry_points(symptom), inside.stack if inside else ()) for frame in stack]
    if library := symptom.event.site.library if frames else None:
        frames.append(library)
    functions = {frame.function.rpartition(".")[2] for frame in frames}
    spelled = re.compile(rf"(?<![\w.]){re.escape(piece.path)}(?!\w)".replace("'", "['\"]"))
    return not functions.isdisjoint(piece.whole.named_in) or any(spelled.search(frame.source) for frame in frames)
