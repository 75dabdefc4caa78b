"""A resumed run lacks a piece of the program's own state, such as a count, a cursor or a buffer of samples."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.checkpoints import Fate, Loss, fate_of_piece
from bisect_repro.diagnosis.evidence.lost_pieces import (
    Differing,
    counts_that_fall_behind,
    differing_numbers,
    is_named_on_the_way,
    tensors_that_were_read,
)
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Holds


def both_values(symptom: Symptom, piece: Differing) -> str:
    """Of a number."""
    assert piece.resumed is not None
    shown = piece.whole.shown, piece.resumed.shown
    return f"`{piece.path}` is {wording.both(*(shown if symptom.resumed == 'B' else reversed(shown)))}"


def how_it_went(symptom: Symptom, loss: Loss, name: str) -> tuple[str, str]:
    """The evidence and the fix for what became of a piece of state."""
    line, resumed = wording.line(loss.at), symptom.resumed or "B"
    match loss.fate:
        case Fate.NARROWED:
            own, narrower = loss.dtypes
            return f"It is {own}, and passes through {narrower} at {line}.", f"Keep {name} in {own} at {line}."
        case Fate.OVERWRITTEN:
            fix = f"Load the checkpoint after {line}, or skip that line."
            return f"It is loaded, and then overwritten at {line}.", fix
        case Fate.DROPPED if not loss.held_in:
            dropped = f"Run {resumed} loads those values at {line}, into an object that it does not go on to use."
            return dropped, f"Use what {line} loads. If it returns a new object, keep that."
        case Fate.DROPPED:
            dropped = f"Run {resumed} has those values in `{loss.held_in}`, last used at {line}, and trains on without."
            return dropped, f"Put `{loss.held_in}` into {name}. If {line} returns a new object, keep that."
        case Fate.NEVER_LOADED:
            saved = f"Run {OTHER[resumed]} saves it at {line}, and run {resumed} does not train on with those values."
            return saved, f"Load {name} from what {line} saves, into the very objects that are then trained."
        case Fate.OF_ANOTHER_RANK:
            rank = f"Rank {symptom.run().rank} saves nothing at that step, so what {line} loads is another rank's."
            return rank, f"Have each rank save its own {name}, in a file of its own or gathered into one."
    never_saved = f"It is never saved: nothing that run {OTHER[resumed]} saves at {line} holds it."
    return never_saved, f"Save {name} in the checkpoint, and load it."


class PieceLost(NamedTuple):
    piece: Differing
    loss: Loss | None
    others: list[str]  # that could as well be at fault

    def tell(self, symptom: Symptom) -> Story:
        piece, name = self.piece, f"`{self.piece.path}`"
        evidence = [f"Run {symptom.resumed} was resumed."]
        if piece.whole.digests:
            evidence.append(f"Here run {OTHER[symptom.resumed or 'B']} reads what {name} held at the checkpoint.")
        else:
            afresh = ", as in a run that has just begun" if piece.started_afresh else ""
            evidence[:0] = opening(symptom)
            when = "One step" if piece.steps_later == 1 else f"{piece.steps_later} steps"
            evidence.append(f"{when} after the checkpoint, {both_values(symptom, piece)}{afresh}.")
        if self.others:
            evidence.append(f"It may as well be {wording.listing(f'`{path}`' for path in self.others)}.")
        if piece.steps_later > 1:
            fix = f"Have {name} advance in the resumed run as it does in the whole one, or set it yourself."
            return Story(f"{piece.path} falls out of step after the resume", evidence, [fix])
        how, fix = how_it_went(symptom, self.loss, name) if self.loss else ("", f"Save {name}, and load it.")
        return Story(f"the checkpoint did not restore {piece.path}", [*evidence, *filter(None, [how])], [fix])


@rule(*AT_A_ROOT)
def piece_not_restored(symptom: Symptom) -> Iterator[Hypothesis]:
    if not symptom.resumed:
        return
    has_a_name = symptom.state is not None and symptom.state.holds is not Holds.ATTRIBUTE
    read = [] if has_a_name else tensors_that_were_read(symptom)
    named = _suspects(symptom, differing_numbers(symptom)) or _suspects(symptom, counts_that_fall_behind(symptom))
    for piece in (read or named)[:1]:
        loss = fate_of_piece(symptom, piece) if piece.steps_later == 1 else None
        others = [] if read else [each.path for each in named[1:]]
        yield Hypothesis(
            Cause.CONFIG,
            Support.OBSERVED if read else Support.CONSISTENT,
            PieceLost(piece, loss, others),
            origin=loss.at if loss else (),
            subject=piece.path,
            sign=Sign.NAMED_SETTING,
            partial=bool(others) or piece.steps_later > 1,  # by then it may only follow from the difference
            independent=True,
        )


def _suspects(symptom: Symptom, pieces: list[Differing]) -> list[Differing]:
    """What lies in a library's private objects is nothing that the user could save."""
    public = (piece for piece in pieces if "._" not in piece.path.rpartition(".")[0])
    return [piece for piece in public if is_named_on_the_way(symptom, piece)]


RULES = (piece_not_restored,)
