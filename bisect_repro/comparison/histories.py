"""Where the histories of one generator part in two runs."""

from dataclasses import dataclass

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.events import NO_EVENT, Event, Kind, Role, Seeding
from bisect_repro.trace.reader import Reader

_MAX_HISTORY = 20_000


@dataclass(frozen=True)
class History:
    """One run's use of a generator before a draw, earliest first."""

    draws: list[Event]
    seed: Event | None  # None if the history was followed back only to a state that both runs had


@dataclass(frozen=True)
class Parting:
    generator: str
    a: History
    b: History

    def sides(self) -> list[tuple[str, History]]:
        return [("A", self.a), ("B", self.b)]


def find_parting(runs: Runs, draw: Pair, states: Operands) -> Parting:
    chain_a, chain_b = _chain(runs.a, draw.a), _chain(runs.b, draw.b)
    depth_in_b = {_state(event): depth for depth, event in reversed(list(enumerate(chain_b)))}
    rewound = _rewinds(runs, "A", chain_a[-1], chain_b) or _rewinds(runs, "B", chain_b[-1], chain_a)
    for depth, event in enumerate(() if rewound else chain_a):
        if event.site.kind is not Kind.SEED and _state(event) in depth_in_b:
            depth_b = depth_in_b[_state(event)]
            further = _to_extra_draw(runs, chain_a, chain_b, depth, depth_b)
            since_a, since_b = chain_a[1 : depth + further + 1], chain_b[1 : depth_b + further + 1]
            return Parting(states.name, History(since_a[::-1], None), History(since_b[::-1], None))
    return Parting(states.name, _since_seed(chain_a), _since_seed(chain_b))


def _rewinds(runs: Runs, side: str, seed: Event, other_chain: list[Event]) -> bool:
    """Whether only one run seeds again after draws that both made. It may then meet the other's old states."""
    if seed.site.op != Seeding.SEEDED or runs.partner(side, seed.index) is not None:
        return False
    partners = (runs.partner("B" if side == "A" else "A", draw.index) for draw in reversed(other_chain[:-1]))
    first = next((partner for partner in partners if partner is not None), None)
    return first is not None and first < seed.index


def _to_extra_draw(runs: Runs, chain_a: list[Event], chain_b: list[Event], depth_a: int, depth_b: int) -> int:
    """How much further back than the last equal state an extra draw lies, or 0 if there is none.

    Draws of one size pass through the same states, so a run with one more goes on meeting the other's, a draw late.
    """
    since = [("A", draw) for draw in chain_a[1 : depth_a + 1]] + [("B", draw) for draw in chain_b[1 : depth_b + 1]]
    if any(runs.partner(side, draw.index) is None for side, draw in since):
        return 0
    for further, (a, b) in enumerate(zip(chain_a[depth_a + 1 :], chain_b[depth_b + 1 :], strict=False), 1):
        partners = runs.partner("A", a.index), runs.partner("B", b.index)
        if Kind.SEED in (a.site.kind, b.site.kind) or partners[0] == b.index:
            break
        if None in partners:
            return further
    return 0


def _chain(run: Reader, draw: Event) -> list[Event]:
    """The draw and the generator's events before it, latest first, back to its last seeding."""
    chain = [draw]
    while len(chain) < _MAX_HISTORY and chain[-1].site.kind is not Kind.SEED:
        source = chain[-1].of_role(Role.GENERATOR)[0].source
        if source == NO_EVENT:
            break
        event = run.event(source)
        if event.site.kind is not Kind.SEED and not event.of_role(Role.GENERATOR):
            break
        chain.append(event)
    return chain


def _state(event: Event) -> int | None:
    return None if event.site.kind is Kind.SEED else event.of_role(Role.GENERATOR)[0].digest


def _since_seed(chain: list[Event]) -> History:
    seed = chain[-1] if chain[-1].site.kind is Kind.SEED else None
    return History(chain[1 : -1 if seed else None][::-1], seed)


def later_seed(run: Reader, generator: str, after: Event, how: Seeding = Seeding.SEEDED) -> Event | None:
    """The next seeding of a generator, if it comes in the same step."""
    seeds = (event for event in run.events(after.step, Kind.SEED) if event.index > after.index)
    return next(
        (seed for seed in seeds if seed.site.arguments == (("generator", generator),) and seed.site.op == how),
        None,
    )


def last_seed(run: Reader, draw: Event) -> Event | None:
    """The seeding that a draw's generator last had."""
    return _since_seed(_chain(run, draw)).seed
