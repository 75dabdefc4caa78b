"""What a single capture already shows that could make a second run differ."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import frames_to_json
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Event, Kind, Role, Seeding, Stack, Tag
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.reader import Reader

_UNSEEDED = {
    Seeding.NEVER: "was never seeded",
    Seeding.ENTROPY: "was given no seed",
    Seeding.UNKNOWN: "was not seeded inside the capture",
}
_CHUNK = 2**16
_MAX_SEEDINGS = 10_000


def find_risks(run: Reader) -> list[dict[str, Any]]:
    """The unseeded draws and racing ops of a run, one for each line. Only a second run shows whether they matter."""
    risks: dict[object, dict[str, Any]] = {}
    unseeded = (_risk_of(run, draw) for draw in _first_draws_without_seed(run))
    for risk in (*unseeded, *_unseeded_in_workers(run), *_kernels(run)):
        risks.setdefault((risk["summary"], str(risk["stack"][:1]), str(risk["origin"][:1])), risk)
    return list(risks.values())


def _risk(cause: Cause, summary: str, stack: Stack, origin: Stack, fix: list[str]) -> dict[str, Any]:
    return {
        "cause": str(cause),
        "summary": summary,
        "stack": frames_to_json(stack),
        "origin": frames_to_json(origin),
        "fix": fix,
    }


def _unseeded_risk(
    run: Reader, generator: str, how: str, drawn_at: Stack, made_at: Stack, via: str = ""
) -> dict[str, Any]:
    own_way = run.advice.fix_at(wording.line(made_at), Topic.GIVE_SEED, via)
    fix = own_way or run.advice.fix(Topic.SEED, generator) or ["Give it a fixed seed before this draw."]
    origin = made_at if how == Seeding.ENTROPY and made_at[:1] != drawn_at[:1] else ()
    return _risk(Cause.RNG, f"a draw from {generator}, which {_UNSEEDED[Seeding(how)]}", drawn_at, origin, fix)


def _risk_of(run: Reader, draw: Event) -> dict[str, Any]:
    state = draw.of_role(Role.GENERATOR)[0]
    seed = run.event(state.source).site
    return _unseeded_risk(run, state.slot.name, seed.op, draw.site.stack, seed.stack, seed.via)


def surely_unseeded(run: Reader) -> list[dict[str, Any]]:
    """The risks among the user's draws, without a private generator that may have had its seed before the capture."""
    risks = [*_unseeded_in_workers(run)]
    for draw in _first_draws_without_seed(run):
        state = draw.of_role(Role.GENERATOR)[0]
        seed = run.event(state.source).site
        if seed.op != Seeding.UNKNOWN or state.slot.name in run.advice.seeds:
            risks.append(_risk_of(run, draw))
    return [risk for risk in risks if risk["stack"]]


def _first_draws_without_seed(run: Reader) -> Iterator[Event]:
    """The first draw from each generator that has no seed.

    A generator's first draw names its seeding as its source. One that is never drawn from is no risk.
    """
    risky = np.array([site.kind is Kind.SEED and site.op in _UNSEEDED for site in run.sites], np.bool_)
    seedings: list[int] = []
    seen: set[int] = set()
    for start in range(0, run.count if risky.any() else 0, _CHUNK):
        rows = run.rows(start, min(start + _CHUNK, run.count))
        seedings = [*seedings, *(start + np.flatnonzero(risky[rows.sites])).tolist()][:_MAX_SEEDINGS]
        operands = np.flatnonzero(np.isin(rows.sources, seedings))
        for offset in (np.searchsorted(rows.offsets, operands, "right") - 1).tolist():
            site = int(rows.sites[offset])
            if site not in seen and run.sites[site].kind is not Kind.SEED:
                seen.add(site)
                draw = run.event(start + offset)
                if any(state.source in seedings for state in draw.of_role(Role.GENERATOR)[:1]):
                    yield draw


def _unseeded_in_workers(run: Reader) -> Iterator[dict[str, Any]]:
    for draw in run.noted.worker_draws:
        if draw.seeding in (Seeding.NEVER, Seeding.ENTROPY):
            yield _unseeded_risk(run, draw.generator, draw.seeding, draw.stack, draw.seeded_at)


def _kernels(run: Reader) -> Iterator[dict[str, Any]]:
    for site in run.sites:
        if Tag.RACING in site.tags:
            where = f" in the backward pass of {wording.layer(site.module)}" if site.phase == "backward" else ""
            summary = f"{site.op}{where} can add or write in racing order"
            yield _risk(Cause.ATOMIC_REDUCTION, summary, site.stack, (), run.advice.fix(Topic.RACE))
    timed = (site for site in run.sites if Tag.CUDNN in site.tags and dict(site.settings).get(Fact.CUDNN_BENCHMARK))
    if first := next(timed, None):
        summary = "cudnn.benchmark is on, so each run may choose other algorithms"
        yield _risk(
            Cause.CUDNN_ALGORITHM,
            summary,
            first.stack,
            run.noted.turned_on(Fact.CUDNN_BENCHMARK)[0],
            run.advice.fix(Topic.CUDNN),
        )
