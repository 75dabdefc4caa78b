"""Values that enter from outside differ: by a draw, by the order of a set, or in the data itself."""

from dataclasses import replace

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.rows import DataChange, Pattern, classify
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation, Suspect
from bisect_repro.diagnosis.outside import (
    Candidate,
    Link,
    WorkerDraw,
    differing_draws,
    differing_worker_draws,
    set_orderings,
)
from bisect_repro.diagnosis.resume import position_lost
from bisect_repro.diagnosis.rules.sets import blame_set, same_command
from bisect_repro.diagnosis.seeding import explain_draw, seeding_fix
from bisect_repro.diagnosis.snapshots import explain_snapshot
from bisect_repro.trace.events import Event, Holds, Kind, Phase, Role, Seeding, Setting, Tag

NO_GENERATOR = "No generator that was observed, and could feed it, differs."
_REARRANGED = (Pattern.REORDERED, Pattern.MOVED, Pattern.COLUMNS, Pattern.RELABELLED)
_SUMMARIES = {
    Pattern.REORDERED: "the same rows arrive in another order",
    Pattern.MOVED: "the same rows arrive in other batches",
    Pattern.COLUMNS: "the same columns arrive in another order",
    Pattern.RELABELLED: "the same classes have other numbers",
    Pattern.CHANGED: "the values that enter the run differ",
    Pattern.RESHAPED: "the data has another shape or type",
    Pattern.UNKNOWN: "the values that enter the run differ",
}
_FIXES = {
    Pattern.REORDERED: (
        "Fix the order in which rows are listed: sort file listings, queries and anything built from a set."
    ),
    Pattern.MOVED: (
        "Fix the order in which rows are listed and batched: sort file listings, and use the same loader settings."
    ),
    Pattern.COLUMNS: "Fix the order in which the columns are listed.",
    Pattern.RELABELLED: "Number the classes from a sorted list.",
}


def from_outside(case: Case) -> Explanation | None:
    if not case.runs.traced and case.pair.kind is Kind.LOSS:
        batches = [batch for batch in case.runs.pairs(case.pair.a.step, Kind.BATCH) if batch.differing(Role.OUTPUT)]
        case = case.about(Root(batches[-1])) if batches else case
    return with_no_op_behind(case) if _enters_here(case) else None


def with_no_op_behind(case: Case) -> Explanation | None:
    shown, operands, change = _best_view(case)
    evidence = [*_how_it_enters(case), *_describe(shown, operands, change), *_loader_settings(case)]
    just_resumed = case.resumed and case.pair.a.step == case.runs.steps[0]
    if just_resumed and not (differing_draws(case) or case.state or _may_be_a_result(case)):
        return position_lost(case, evidence)
    changed = [name for name, a, b in _settings_of_loader(case) if a != b]
    draws, workers, sets = differing_draws(case), differing_worker_draws(case), set_orderings(case)
    draw_link = max([candidate.link for candidate in draws] + [Link.REACHES] * bool(workers), default=Link.NONE)
    # Every two runs hash strings differently, so that counts only beside a set whose order shows in the data.
    set_link = max(
        (link for _, link in sets if link >= Link.REACHES or change.pattern in _REARRANGED), default=Link.NONE
    )
    if set_link and (set_link, change.pattern in _REARRANGED) > (draw_link, change.pattern is not Pattern.RELABELLED):
        doubt = [Cause.RNG] * bool(draw_link) + [Cause.DATA] * (
            set_link < Link.REACHES or change.pattern not in _REARRANGED or not same_command(case)
        )
        explanation = blame_set(case, sets[0][0], "the data follows the order of a set", evidence)
        return replace(explanation, alternatives=doubt)
    if draw_link:
        explanation = (
            _drawn_in_worker(case, workers)
            if workers and (not draws or draws[0].link < Link.REACHES)
            else _drawn(case, draws)
        )
        doubt = [Cause.HASH_ORDER] * (set_link >= draw_link) + [Cause.DATA] * (
            draw_link < Link.REACHES and case.pair.a.step > draws[0].draw.a.step
        )
        # A loader's settings decide how often it draws. They cannot explain a missing seed.
        fix = (
            explanation.fix if explanation.suspects else [_after_loader_fix(changed, each) for each in explanation.fix]
        )
        return replace(explanation, evidence=evidence + explanation.evidence, alternatives=doubt, fix=fix)
    if _may_be_a_result(case) and not (change.pattern in _REARRANGED and _may_be_data(case.pair)):
        return None
    if case.fork and case.state and case.state.holds is Holds.PARAMETER and not any(case.fork.unpaired.values()):
        return _weights_traded(case, evidence)
    if not changed:  # workers, for one, draw from generators of their own
        evidence.append(NO_GENERATOR)
    default = f"Find what {wording.line(case.pair.a.site.stack)} reads, and make it the same in both runs."
    return Explanation(
        Cause.DATA,
        _SUMMARIES[change.pattern],
        evidence,
        [_after_loader_fix(changed, _FIXES.get(change.pattern, default))],
        case.pair.a.site.stack,
        uncertain=_may_be_a_result(case) and change.pattern is not Pattern.REORDERED,
        subject=change.pattern,
    )


def _weights_traded(case: Case, evidence: list[str]) -> Explanation:
    assert case.fork is not None
    made = case.fork.writers["A"].site.stack
    evidence = [*evidence, "Both runs made both tensors, and gave them to different layers."]
    fix = [f"Build and call the layers in the same order in both runs. They are built at {wording.line(made)}."]
    return Explanation(Cause.CONTROL_FLOW, "the layers are built or called in another order", evidence, fix, made)


def _may_be_a_result(case: Case) -> bool:
    site = case.pair.a.site
    return (site.kind is Kind.RECORD or Tag.BY_HAND in site.tags) and Tag.DATA not in site.tags


def _may_be_data(pair: Pair) -> bool:
    """State is no data, and nor is what equal inputs gave."""
    return pair.kind is Kind.RECORD and bool(pair.differing(Role.INPUT) or not pair.of_role(Role.INPUT))


def _enters_here(case: Case) -> bool:
    pair, fork = case.pair, case.fork
    if fork:  # the runs picked different tensors that were ready-made
        plain = all(
            event.site.kind is Kind.ENTRY or not event.site.tags.isdisjoint((Tag.VIEW, Tag.COPY))
            for _, event in fork.events()
        )
        by_workers = any(map(_from_loader, fork.writers.values())) and case.state is None
        return (plain or by_workers) and not any(writer.site.derived for writer in fork.writers.values())
    if pair.kind in (Kind.ENTRY, Kind.BATCH, Kind.RECORD):
        return not (
            pair.kind is Kind.RECORD and case.root.untraced and case.runs.traced and case.root.untraced.a.source >= 0
        )
    if pair.kind is Kind.INPUT:
        return not case.runs.traced
    if pair.kind is not Kind.OP or pair.a.site.derived or Tag.EXACT not in pair.a.site.tags or case.root.untraced:
        return False
    # Slicing picks other rows, or finds other values in memory too large to have been digested whole.
    picks_rows = Tag.VIEW in pair.a.site.tags and all(
        o.a.slot.shape == o.b.slot.shape for o in pair.of_role(Role.OUTPUT)
    )
    unread = not pair.differing_arguments() and any(
        not read.comparable and read.a.source >= 0 for read in pair.of_role(Role.INPUT)
    )
    return picks_rows or unread


def _from_loader(writer: Event) -> bool:
    """A worker's ops are not recorded, so its batch arrives ready-made."""
    return writer.site.kind in (Kind.ENTRY, Kind.BATCH) and writer.site.phase is Phase.DATA


def _best_view(case: Case) -> tuple[Pair, Operands | None, DataChange]:
    """Rows tell most about a batch, so look at the root and then at the batch that it becomes."""
    root = case.pair
    later = [
        pair
        for pair in case.runs.pairs(root.a.step, Kind.BATCH, Kind.INPUT, differing=True)
        if pair.a.index > root.a.index
    ]
    views = [
        (pair, operands, classify(case.runs, pair, operands))
        for pair in (root, *later[:1])
        for operands in pair.differing(Role.OUTPUT)[:4]
    ]
    known = [view for view in views if view[2].pattern is not Pattern.UNKNOWN]
    own = [view for view in known if view[0] is root][:1]
    moved = [view for view in known if view[2].pattern in (Pattern.MOVED, Pattern.REORDERED)]
    telling = [view for view in own if view[2].pattern in _REARRANGED] or moved or own or known
    return telling[0] if telling else (root, case.operands, DataChange(Pattern.UNKNOWN))


def _how_it_enters(case: Case) -> list[str]:
    pair = case.pair
    if case.fork:
        places = [f"{wording.line(writer.site.stack)} (step {writer.step})" for writer in case.fork.writers.values()]
        where = places[0] if places[0] == places[1] else wording.both(*places)
        return [f"The runs use different tensors here, made at {where}."]
    if changes := pair.differing_arguments():
        return [f"{pair.a.site.op} picks other rows: its {changes[0][0]} is {wording.both(*changes[0][1:])}."]
    if pair.kind in (Kind.ENTRY, Kind.OP):
        becomes = f" and become {case.state}" if case.state else ""
        return [f"Values that no op computed enter at {wording.line(pair.a.site.stack)}{becomes}, and differ."]
    return []


def _describe(pair: Pair, operands: Operands | None, change: DataChange) -> list[str]:
    if operands is None:
        return []
    what, rows = wording.tensor(pair, operands), wording.listing(map(str, change.differing), 6)
    also = ", or the same labels under other numbers" if change.also_relabelled else ""
    elsewhere = "in another batch of this step" if change.seen_at == pair.a.step else f"in step {change.seen_at}"
    texts = {
        Pattern.REORDERED: (
            f"{what} holds the same {change.rows:,} rows, reordered within the batch{also}: they differ at {rows}"
        ),
        Pattern.MOVED: f"{what} is reordered across batches: some rows that run B has here, run A has {elsewhere}",
        Pattern.COLUMNS: f"{what} holds the same columns, reordered",
        Pattern.RELABELLED: f"{what} is relabelled: each value in run A always stands where run B has one other value",
        Pattern.CHANGED: f"{what} has changed values"
        + (f" in {len(change.differing):,} of {wording.count(change.rows, 'row')} ({rows})" if change.rows else ""),
        Pattern.RESHAPED: f"{what} is {wording.both(*(wording.tensor_type(operand.slot) for operand in operands))}",
        Pattern.UNKNOWN: f"the values of {what} were not kept, so its rows could not be compared",
    }
    return [wording.sentence(texts[change.pattern])]


def _loader_settings(case: Case) -> list[str]:
    settings = _settings_of_loader(case)
    shared = ", ".join(f"{name}={a}" for name, a, b in settings if a == b)
    changed = [f"The loader's {name} is {wording.both(a, b)}." for name, a, b in settings if a != b]
    return [*changed, f"The loader has {shared}."] if settings else []


def _after_loader_fix(changed: list[str], fix: str) -> str:
    first = f"Give the loader the same {wording.listing(changed)} in both runs."
    return f"{first} If they still differ, {fix[0].lower()}{fix[1:]}" if changed else fix


def _settings_of_loader(case: Case) -> list[tuple[str, Setting, Setting]]:
    batch = next((pair for pair in case.runs.pairs(case.pair.a.step, Kind.BATCH, differing=True)), None)
    if batch is None:
        return []
    others = dict(batch.b.site.settings)
    return [(name, value, others.get(name)) for name, value in batch.a.site.settings]


def _drawn(case: Case, draws: list[Candidate]) -> Explanation:
    explanations = [
        (explain_snapshot if Tag.SNAPSHOT in each.draw.a.site.tags else explain_draw)(case, each.draw)
        for each in draws[:8]
    ]
    best = explanations[0]
    rivals = [
        other.subject
        for other, candidate in zip(explanations, draws, strict=False)
        if candidate.link == draws[0].link and (other.subject, other.suspects) != (best.subject, best.suspects)
    ]
    notes = [f"Draws from {wording.listing(rivals)} differ too, and could feed it as well."] if rivals else []
    suspects = list(dict.fromkeys(suspect for explanation in explanations for suspect in explanation.suspects))
    return replace(best, evidence=best.evidence + notes, uncertain=bool(rivals), suspects=suspects)


def _drawn_in_worker(case: Case, draws: list[WorkerDraw]) -> Explanation:
    draw = draws[0]
    origin = draw.seeded_at or draw.drawn_at
    evidence = [
        (
            f"In a loader worker, the draw at {wording.line(draw.drawn_at)} "
            f"found {draw.generator} in a different state in each run."
        ),
        f"It was {draw.seeding}" + (f" at {wording.line(draw.seeded_at)}." if draw.seeded_at else "."),
    ]
    how = "was given no seed" if draw.seeding in (Seeding.ENTROPY, Seeding.NEVER) else "differs"
    suspects = list(dict.fromkeys(Suspect(each.generator, each.seeded_at, each.seeding) for each in draws))
    fix = seeding_fix(case, draw.generator, draw.seeded_at if draw.seeding == Seeding.ENTROPY else ())
    return Explanation(
        Cause.RNG,
        f"{draw.generator} in a loader worker {how}",
        evidence,
        fix,
        origin,
        uncertain=len(suspects) > 1,
        subject=draw.generator,
        suspects=suspects,
    )
