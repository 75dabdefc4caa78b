"""Notices that one run starts from weights that the other reached by training."""

from pathlib import PurePath
from typing import NamedTuple

from bisect_repro.comparison.joined_steps import makes_updates
from bisect_repro.trace.events import Event, Holds, Kind, Look, Role
from bisect_repro.trace.reader import Reader


class Inheritance(NamedTuple):
    heir: str  # "A" or "B"
    updates: int  # how many updates the other run had made
    update: Event  # the last of them
    resumed: bool  # the heir goes on from there, as opposed to training all over again

    @property
    def offset(self) -> int:
        return 0 if not self.resumed else self.updates if self.heir == "B" else -self.updates


def find_inheritance(a: Reader, b: Reader) -> Inheritance | None:
    if 0 not in a.steps or 0 not in b.steps:
        return None
    start_a, start_b = _starting_weights(a), _starting_weights(b)
    if start_a == start_b and makes_updates(a) == makes_updates(b) and a.last_step == b.last_step:
        return None
    for name, heir, other, own, theirs in (("B", b, a, start_b, start_a), ("A", a, b, start_a, start_b)):
        update = _last_update_within(other, own, theirs) or _update_before_save(other, heir, theirs)
        update = update or _update_before_file(other, heir)
        if update and not makes_updates(heir) and any(other.events(other.last_step, Kind.INPUT, Kind.CALL)):
            return Inheritance(name, other.last_step, update, resumed=True)  # it only evaluates, as the other does last
        if update:
            updates = update.step + 1
            repeats = heir.last_step == other.last_step and heir.finished and other.finished
            return Inheritance(name, updates, update, updates < other.last_step and not repeats)
    return None


def _starting_weights(run: Reader) -> set[int]:
    """The digests of a run's first weights. With no module, they show only among the operands of its ops."""
    looks = [event for event in run.events(0, Kind.STATE) if event.site.op == Look.MODEL]
    if looks:
        return set().union(*map(_parameters, looks))
    span, first_update = run.steps[0], _update(run, 0)
    return set(run.rows(span.start, span.stop).digests.tolist()) - (
        _parameters(first_update) if first_update else set()
    )


def _last_update_within(run: Reader, heir_start: set[int], own_start: set[int]) -> Event | None:
    """The update of this run that left the weights with which the other run starts.

    With several optimizers taking turns, each one's latest update matches, and the last of those is the place.
    """
    found = None
    for step in run.steps_holding(heir_start - own_start - {0}):
        if found and step > found.step + 1:
            break
        update = _update(run, step)
        digests = _parameters(update) if update else set()
        # An optimizer may hold weights that the first step does not use, so the heir need not show them all.
        if 2 * len((digests - own_start) & heir_start) > len(digests - own_start):
            found = update
        elif found:
            break
    return found


def _update_before_save(run: Reader, heir: Reader, own_start: set[int]) -> Event | None:
    """The update before a save of this run that the other run loaded.

    Weights that changed on their way, as through a narrower dtype, still show that a save of this run was read.
    """
    if not run.noted.saves or not any(act.step == 0 for act in heir.noted.restorations):
        return None
    span = heir.steps[0]
    read = set(heir.rows(span.start, span.stop).digests.tolist())
    for saved in run.noted.saves:
        save = run.event(saved.event)
        digests = {operand.digest for operand in save.operands if operand.slot.shape} - own_start
        if (
            save.step - 1 in run.steps
            and 2 * len(digests & read) > len(digests)
            and _is_new_at(run, save, digests & read)
        ):
            return _update(run, save.step - 1)
    return None


def _update_before_file(run: Reader, heir: Reader) -> Event | None:
    """The update before this run wrote a file that the other reads, though few of its weights or none may arrive.

    The other must then make just the steps that were left, or none.
    """
    read = {PurePath(file.path).name for file in heir.noted.files_left_by(run.noted)}
    output = run.output() if read and run.command != heir.command else None
    written_in = {file.step for file in output.files if PurePath(file.name).name in read} if output else set()
    if makes_updates(heir):
        written_in &= {run.last_step - heir.last_step}
    last_update = max(written_in, default=0) - 1
    return _update(run, last_update) if last_update in run.steps else None


def _is_new_at(run: Reader, save: Event, digests: set[int]) -> bool:
    """Whether training made these values, as opposed to both runs having them from the start."""
    return save.step > 0 and 0 not in run.steps_holding(digests)


def _update(run: Reader, step: int) -> Event | None:
    span = run.steps[step]
    last = run.event(span.stop - 1)
    return last if last.site.kind is Kind.STATE and last.site.op == Look.UPDATE else None


def _parameters(look: Event) -> set[int]:
    return {operand.digest for operand in look.of_role(Role.OUTPUT) if operand.slot.holds is Holds.PARAMETER}
