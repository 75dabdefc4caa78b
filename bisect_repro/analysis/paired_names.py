"""Which names were paired between a model and its port or its refactor, and whether any could be."""

from bisect_repro.analysis.fields import PairedNames
from bisect_repro.comparison.layer_matching import By, Match
from bisect_repro.comparison.ports import PortRuns, names_in
from bisect_repro.comparison.refactors import RefactorRuns
from bisect_repro.comparison.tolerance import Drift
from bisect_repro.diagnosis import wording
from bisect_repro.errors import NotComparableError


def check_names(runs: PortRuns) -> None:
    """Refuse a mapping with a name that matches nothing, and runs that share no named tensor."""
    own, theirs = names_in(runs.a), names_in(runs.b)
    offer = f"{runs.a.path} has {_listed(own)}. {runs.b.path} has {_listed(theirs)}."
    if unused := runs.names.unused(own):
        raise NotComparableError(f"The name {unused[0]!r} in the mapping matches nothing. {offer}")
    for name in own:
        if (other := runs.names.translate(name)) not in (name, *theirs) and name in runs.names.entries:
            raise NotComparableError(f"The name {other!r} in the mapping matches nothing. {offer}")
    pairs = (pair for step in runs.steps for pair in runs.pairs(step))
    if not any(pair.operands and (runs.shadows_count or not pair.only_locates) for pair in pairs):
        raise NotComparableError(
            f"The captures share no named tensor in any step. {offer} Pair them with --map A_NAME=B_NAME. "
            "Layers inside compiled calls are recorded only with --inside."
        )


def _listed(names: list[str]) -> str:
    return wording.listing((repr(name[:40]) for name in names), 8) or "no layer or recorded tensor"


def notes_on_pairs(runs: PortRuns) -> list[str]:
    notes = ["Only layers and recorded tensors were compared, not single ops."]
    if isinstance(runs, RefactorRuns):
        for by in (By.WEIGHTS, By.VALUES):
            renamed = [_both_names(match) for match in runs.matches if match.by is by and match.a != match.b]
            if renamed:
                notes.append(f"Paired by their {by}: {wording.listing(renamed, 8)}.")
    for side, names in unpaired_names(runs).items():
        if names:
            notes.append(f"In run {side}, {_listed(names)} had no partner; --map pairs names.")
    return notes


def _both_names(match: Match) -> str:
    fused = f" (columns {match.columns[0]} to {match.columns[1] - 1} of the fused layer)" if match.columns else ""
    return f"{match.a} = {match.b}{fused}"


def unpaired_names(runs: PortRuns) -> dict[str, list[str]]:
    own, theirs = names_in(runs.a), names_in(runs.b)
    paired = {name: partners for name in own if (partners := set(runs.partners_of(name)).intersection(theirs))}
    taken = set().union(*paired.values())
    return {"A": [name for name in own if name not in paired], "B": [name for name in theirs if name not in taken]}


def pairs_to_json(runs: PortRuns) -> list[PairedNames]:
    matches = runs.matches if isinstance(runs, RefactorRuns) else []
    return [
        PairedNames(a=a, b=b, by=str(by), columns=list(columns) if columns else None) for a, b, by, columns in matches
    ]


def check_values_were_kept(runs: PortRuns, drift: Drift) -> None:
    if drift.unmeasured and not drift.measured:
        raise NotComparableError(
            f"The values of the tensors that {runs.a.path} and {runs.b.path} share were not kept, and their axes are "
            "in another order. Capture both with a larger --budget."
        )
