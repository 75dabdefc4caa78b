"""Finds the statements at which a difference began, by passing each differing value on to what is made from it.

Objects hold times and hash tables in no order, so even runs that agree have statements that differ. Only those from
which a way leads to the differing result are asked for, and none of this decides a verdict.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from bisect_repro.comparison.statements.pairing import Both, Ran, paired
from bisect_repro.trace.events import Stack
from bisect_repro.trace.statements import BRANCH, RESULT, Callee, StatementLog, Value

_MOST_ORIGINS = 6  # behind one value
_MOST_MAKERS = 6
_MOST_CHANGES = 100
_HAVE_FEW_VALUES = ("bool", "int", "NoneType")  # two that have the same digests need not be related


class Origin(NamedTuple):
    """A statement that gave another result than in the other run, though nothing that it was given explains that."""

    ran: Ran
    value: Both | None  # None if its result went into no variable, as when it was printed
    is_clean: bool = True  # all of its inputs agreed. Otherwise no earlier fault explains those that did not
    earlier_uses: tuple[Ran, ...] = ()  # of a handle that it uses, the latest first
    unread_uses: tuple[Ran, ...] = ()  # the libraries' calls behind its inputs that cannot be read, the latest first
    query: Ran | None = None  # the earlier statement whose result it seems only to fetch

    @property
    def stack(self) -> Stack:
        """The line to blame."""
        return (self.query or self.ran).stack

    @property
    def on_threads(self) -> Ran | None:
        """Where a race is likeliest to be behind it. A pool's threads spin on for a while after their work."""
        busiest = max((self.ran, *self.unread_uses), key=lambda each: each.visit.others_time)
        return busiest if busiest.visit.others_ran else None

    @property
    def follows_an_edit(self) -> bool:
        """Whether the runs' code differs there, or in a file in which nothing else explains its inputs."""
        return self.ran.is_rewritten or (self.ran.is_in_an_edited_file and not self.is_clean)

    @property
    def is_incidental(self) -> bool:
        return self.ran.statement.is_incidental and not self.ran.statement.callees

    @property
    def is_coarse(self) -> bool:
        """Whether a closer look could show that it began in or before a statement that was not recorded whole."""
        visit = self.ran.visit
        return visit.is_partial or any(value.is_cut for value in visit.inputs.values())

    @property
    def unread_inputs(self) -> list[str]:
        return [name for name, value in self.ran.visit.inputs.items() if value.is_opaque or value.is_cut]

    @property
    def rank(self) -> tuple[object, ...]:
        """The likelier comes first."""
        return self.is_incidental, not self.is_clean, self.ran.statement.is_incidental, self.ran.visit.ended


Behind = tuple[Origin, ...]


def _merged(groups: Iterable[Behind]) -> Behind:
    """The likeliest origins, with one for each statement."""
    by_statement: dict[int, Origin] = {}
    for origin in sorted((origin for group in groups for origin in group), key=lambda origin: origin.rank):
        by_statement.setdefault(origin.ran.visit.statement, origin)
    return tuple(by_statement.values())[:_MOST_ORIGINS]


def _explain(behind: Behind) -> bool:
    return any(not origin.ran.statement.is_incidental and origin.is_clean for origin in behind)


def _key_of(value: Both) -> Hashable:
    """Equal digests in both runs show that a value is the same one, whatever name, queue or process it went through."""
    return value.digests, value.name.rpartition(".")[2] if value.a.kind in _HAVE_FEW_VALUES else ""


def _objects_of(ran: Ran, value: Value) -> list[tuple[int, int]]:
    return [(ran.process, identity) for identity in (value.identity, value.holder) if identity]


class Trail:
    def __init__(self, a: StatementLog, b: StatementLog) -> None:
        self._visits = paired(a, b)
        self._by_value: dict[Hashable, Behind] = {}
        self._by_object: dict[tuple[int, int], Behind] = {}
        self._by_branch: dict[tuple[int, int], Behind] = defaultdict(tuple)  # by activation
        self._returned: dict[Ran, Behind] = defaultdict(tuple)  # to a statement, by the functions that it called
        self._changed: dict[tuple[Ran, str], Behind] = defaultdict(tuple)  # within a loop
        self._iterated: dict[tuple[Ran | None, int], Behind] = defaultdict(tuple)  # what a loop's head goes through
        self._given: dict[Ran, Behind] = {}
        self._hidden: dict[tuple[int, int], Behind] = {}  # by an object that may differ in what cannot be read
        self._changes: list[Behind] = []  # of objects in place, which may lie inside others
        self._last_equal: dict[tuple[int, int], int] = {}  # how many of those there were when an object last agreed
        self._agreed_in: dict[tuple[int, int], Ran] = {}
        self._last_unread_user: dict[tuple[int, int], Ran] = {}  # by activation
        self._from_workers: deque[tuple[Ran, Behind]] = deque(maxlen=_MOST_CHANGES)
        self._leads: dict[Ran, Behind] = {}
        self._behind_stack = cache(self._find_behind_stack)
        for ran in self._visits:
            self._pass_on(ran)

    def origins_of(self, stacks: Sequence[Stack], event: float) -> list[Origin]:
        """Where the difference began that shows at one of these stacks, no later than `event`. The likeliest first."""
        return list(_merged(self._behind_stack(stack, event) for stack in stacks))

    def is_repeated(self, ran: Ran) -> bool:
        return any(each is not ran and each.visit.statement == ran.visit.statement for each in self._visits)

    def calls(self, package: str, name: str) -> bool:
        """Whether the script calls this function of a library."""
        return any(
            (each.package, each.name) == (package, name) for ran in self._visits for each in ran.statement.callees
        )

    def makers_of(self, ran: Ran) -> list[Ran]:
        """The earlier statements that made or set up the objects which a statement uses, the latest first."""
        objects = {each for value in ran.visit.inputs.values() for each in _objects_of(ran, value)}
        makers: dict[int, Ran] = {}
        for earlier in reversed(self._visits):
            is_before = earlier.visit.ended <= ran.visit.began and not earlier.statement.is_loop
            if is_before and len(makers) < _MOST_MAKERS and _may_change_any(earlier, objects):
                makers.setdefault(earlier.visit.statement, earlier)
                objects |= {each for value in earlier.visit.inputs.values() for each in _objects_of(earlier, value)}
        return [maker for key, maker in makers.items() if key != ran.visit.statement]

    def _with_handles_followed(self, origin: Origin) -> Origin:
        """An origin that uses a handle, such as a connection, may only show what an earlier use of that did."""
        ran = origin.ran
        if ran.is_rewritten:
            return origin
        if origin.value and origin.value.a.is_a_file and not ran.statement.callees:
            return self._with_writers(origin)
        makers = self.makers_of(ran)
        if stage := _drawing_stage_of(ran, makers):
            return origin._replace(query=stage)
        given = [value for value in ran.visit.inputs.values() if value.kind not in _HAVE_FEW_VALUES]
        handles = {(ran.process, value.identity) for value in given if value.is_a_handle}
        users = [each for each in makers if each.statement.has_calls and _may_change_any(each, handles)]
        only_fetches = len(given) == 1 and not ran.statement.has_constants
        by_chance = [each for each in users if each.statement.names_chance and not ran.statement.names_chance]
        query = next(iter(by_chance or (users if only_fetches else [])), None)
        return origin._replace(query=query, earlier_uses=tuple(users), unread_uses=tuple(_behind_unread(ran, makers)))

    def _with_writers(self, origin: Origin) -> Origin:
        """A file is read only once it is closed, so it began in a statement that was given it, or what wraps it."""
        ran = origin.ran
        values = (*ran.visit.inputs.values(), *ran.visit.outputs.values())
        handles = {(ran.process, value.identity) for value in values if value.is_opaque}
        writers: dict[int, Ran] = {}
        for each in (each for each in self._visits if each.visit.ended <= ran.visit.ended):
            if not each.statement.is_loop and _may_change_any(each, handles):
                writers[each.visit.statement] = each
                handles |= {(each.process, made.identity) for made in each.visit.outputs.values() if made.is_opaque}
        users = [each for each in reversed(writers.values()) if each.visit.statement != ran.visit.statement]
        likeliest = [each for each in users if each.statement.callees] or users
        return origin._replace(query=next(iter(likeliest), None), earlier_uses=tuple(users))

    def _find_behind_stack(self, stack: Stack, event: float) -> Behind:
        # Later visits differ through what the difference has done, so they would lead to its effects.
        in_time = [ran for ran in self._visits if ran.visit.events_before <= event]
        for frame in stack:
            visits = [ran for ran in in_time if ran.covers(frame) and not ran.statement.is_loop]
            from_there = [ran for ran in visits if len(stack) < 2 or _is_called_from(ran, stack)]
            if visits:
                behind = self._behind_visits(from_there or visits)
                return tuple(map(self._with_handles_followed, behind))
            if loops := [ran for ran in in_time if ran.covers(frame) and ran.visit.is_partial]:
                return self._beyond_the_recorded_visits(max(loops, key=lambda ran: ran.visit.began), ())
        return ()

    def _behind_visits(self, visits: list[Ran]) -> Behind:
        """What is behind a result that one of these visits of a statement put out."""
        behind = _merged(self._leads[ran] for ran in visits)
        # Even a time explains it, if that is taken just where the runs begin to differ.
        if _explain(behind) or any(each.is_clean and each.ran.visit.is_in_focus for each in behind):
            return behind
        last = visits[-1]
        partial = next((outer for outer in last.around() if outer.visit.is_partial), None)
        if partial and len(visits) > 1:  # it may differ in a visit that was not recorded
            return self._beyond_the_recorded_visits(partial, behind)
        return _merged([behind, self._itself(visits[0], None, behind)])

    def _beyond_the_recorded_visits(self, partial: Ran, behind: Behind) -> Behind:
        return _merged([behind, self._leads[partial], (Origin(partial, None),)])

    def _pass_on(self, ran: Ran) -> None:
        # From the outside in, or a deep recursion of the script's would become one of ours.
        for outer in reversed(list(takewhile(lambda outer: outer not in self._given, ran.around()))):
            self._given_to(outer)
        behind = _merged([self._given_to(ran), self._returned[ran], self._iterated[ran.parent, ran.visit.statement]])
        if BRANCH in ran.visit.outputs and ran.parent and ran.parent.statement.frame == ran.statement.frame:
            self._iterated[ran.parent, ran.visit.statement] = behind
        if not _explain(behind):
            behind = _merged([behind, self._hidden_in_inputs(ran), self._handed_over_to(ran), self._decided(ran)])
        self._hide(ran, behind)
        leads = [behind]
        for value in ran.agreeing():
            self._by_object.pop((ran.process, value.identity), None)
            self._last_equal[ran.process, value.identity] = len(self._changes)
            self._agreed_in[ran.process, value.identity] = ran
        for output in ran.differing_outputs():
            origins = self._behind_output(ran, output, behind)
            self._remember(ran, output, origins)
            leads.append(origins)
        self._leads[ran] = _merged(leads)
        if ran.statement.has_calls and not ran.children and any(each.is_opaque for each in ran.visit.inputs.values()):
            self._last_unread_user[ran.activation] = ran

    def _behind_output(self, ran: Ran, output: Both, behind: Behind) -> Behind:
        if output.name != BRANCH and (known := self._by_value.get(_key_of(output))):
            return known
        within = [self._changed[ran, output.name]]
        if ran.children:
            within += (self._by_object.get(each, ()) for each in _objects_of(ran, output.a))
        origins = _merged(within) or behind
        return origins if _explain(origins) else _merged([origins, self._itself(ran, output, origins)])

    def _itself(self, ran: Ran, value: Both | None, behind: Behind) -> Behind:
        """The statement as an origin, unless it only computes with the times that it was given."""
        if ran.is_rewritten:
            return (Origin(ran, value),)
        is_a_collection = value is not None and ("[" in value.a.kind or BRANCH in ran.visit.outputs)
        makes_a_collection = ran.statement.has_calls and is_a_collection
        if behind and not (ran.statement.callees or makes_a_collection or ran.visit.is_partial):
            return ()
        return (Origin(ran, value, is_clean=not (behind or ran.differing_inputs())),)

    def _remember(self, ran: Ran, output: Both, origins: Behind) -> None:
        if output.name == BRANCH:
            self._by_branch[ran.activation] = _merged([self._by_branch[ran.activation], origins])
        else:
            self._by_value[_key_of(output)] = origins
            self._by_object |= dict.fromkeys(_objects_of(ran, output.a), origins)
        if output.a.holder or output.name in ran.visit.inputs:
            self._changes.append(origins)
        if output.name in (BRANCH, RESULT) and ran.caller:
            self._returned[ran.caller] = _merged([self._returned[ran.caller], origins])
        if output.name == RESULT and ran.visit.is_concurrent:
            self._from_workers.append((ran, origins))
        for loop in (outer for outer in ran.around() if outer.activation == ran.activation):
            self._changed[loop, output.name] = _merged([self._changed[loop, output.name], origins])

    def _given_to(self, ran: Ran) -> Behind:
        if ran not in self._given:
            self._given[ran] = _merged([self._behind_input(ran, value) for value in ran.differing_inputs()])
        return self._given[ran]

    def _behind_input(self, ran: Ran, value: Both) -> Behind:
        of_objects = (self._by_object.get(each) for each in _objects_of(ran, value.a))
        known = self._by_value.get(_key_of(value)) or next(filter(None, of_objects), None)
        if known := known or self._through_another_name(ran, value.a) or self._by_branch[ran.activation]:
            return known
        if user := self._unread_user_since(ran, value.a):
            return (Origin(user, value),)
        # No statement made it, so it is an argument, which the calling statement or a library under that computed.
        caller = ran.caller
        if caller is None:
            return ()
        behind = _merged([self._given_to(caller), self._returned[caller]])
        return behind if _explain(behind) else _merged([behind, self._itself(caller, value, behind)])

    def _through_another_name(self, ran: Ran, value: Value) -> Behind:
        """What has changed objects since this one last agreed. One of them may be a part of it."""
        since = self._last_equal.get((ran.process, value.identity)) if value.identity else None
        return () if since is None else _merged(self._changes[since : since + _MOST_CHANGES])

    def _unread_user_since(self, ran: Ran, value: Value) -> Ran | None:
        """The last call of an object that cannot be read, since this one agreed. It may have written into it."""
        agreed_in, user = self._agreed_in.get((ran.process, value.identity)), self._last_unread_user.get(ran.activation)
        return user if value.identity and agreed_in and user and user.visit.began >= agreed_in.visit.ended else None

    def _hide(self, ran: Ran, behind: Behind) -> None:
        """What a statement was given may now lie in any object of its own that cannot be read."""
        for value in ran.visit.outputs.values():
            self._hidden.pop((ran.process, value.identity), None)
        if behind and not ran.statement.is_loop:
            values = (*ran.visit.inputs.values(), *ran.visit.outputs.values())
            self._hidden |= {(ran.process, value.identity): behind for value in values if value.is_opaque}

    def _hidden_in_inputs(self, ran: Ran) -> Behind:
        values = list(ran.visit.inputs.values())
        if any(value.is_a_file for value in ran.visit.outputs.values()):  # the end of a `with` closes what it assigned
            values += ran.visit.outputs.values()
        opaque = (value for value in values if value.is_opaque)
        return _merged(self._hidden.get((ran.process, value.identity), ()) for value in opaque)

    def _decided(self, ran: Ran) -> Behind:
        """What made a condition go another way, if that may be why this visit is not like its partner."""
        activations = [ran.activation, *(outer.activation for outer in ran.around() if ran.partner is None)]
        return _merged(self._by_branch[activation] for activation in activations)

    def _handed_over_to(self, ran: Ran) -> Behind:
        """What threads and workers have returned during its loop, if it reads something that may hide a queue."""
        if ran.visit.is_concurrent or not any(value.is_opaque for value in ran.visit.inputs.values()):
            return ()
        since = ran.parent.visit.began if ran.parent and ran.parent.statement.is_loop else ran.visit.began
        return _merged(origins for worker, origins in self._from_workers if worker.visit.began >= since)


def _behind_unread(ran: Ran, makers: list[Ran]) -> Iterator[Ran]:
    """The calls whose results reach a statement only through objects that cannot be read."""
    unread = _unread_inputs(ran)
    for maker in makers:
        if _may_change_any(maker, unread):
            unread |= _unread_inputs(maker)
            if maker.statement.has_calls:
                yield maker


def _unread_inputs(ran: Ran) -> set[tuple[int, int]]:
    return {(ran.process, value.identity) for value in ran.visit.inputs.values() if value.is_opaque}


def _drawing_stage_of(ran: Ran, makers: list[Ran]) -> Ran | None:
    """The statement that put an unseeded shuffle or sample into a lazy pipeline that this one goes through."""
    if ran.statement.callees or BRANCH not in ran.visit.outputs:
        return None
    pipelines = {value.kind for value in ran.visit.inputs.values() if "[" not in value.kind}
    stages = (maker for maker in makers if any(map(Callee.draws_unseeded, maker.statement.callees)))
    return next((each for each in stages if pipelines & {value.kind for value in each.visit.outputs.values()}), None)


def _is_called_from(ran: Ran, stack: Stack) -> bool:
    return ran.caller is not None and any(map(ran.caller.covers, stack[1:]))


def _may_change_any(ran: Ran, objects: set[tuple[int, int]]) -> bool:
    """A change to an object that cannot be read does not show."""
    unread = (value for value in ran.visit.inputs.values() if value.is_opaque)
    values: Iterator[Value] = iter((*ran.visit.outputs.values(), *unread))
    return any((ran.process, value.identity) in objects for value in values)
