"""What can be changed from outside to remove a finding, the narrowest change first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.findings import SAME_INPUTS, Cause, Finding, Suspect
from bisect_repro.plan import Line, Snippet
from bisect_repro.trace.events import Seeding

_GLOBAL_SEEDS = {
    "Python's random module": Snippet("random", "import random\nrandom.seed(0)"),
    "NumPy's global generator": Snippet("numpy.random", "import numpy.random\nnumpy.random.seed(0)"),
}
# Values from plain Python can differ for reasons that left no trace.
_WORTH_A_GUESS = (Cause.DATA, Cause.CONFIG, Cause.CONTROL_FLOW, Cause.UNEXPLAINED, Cause.HASH_ORDER, Cause.RNG)


@dataclass(frozen=True)
class Remedy:
    cause: Cause
    name: str
    paste: Snippet | None = None
    narrowing: Snippet | None = None  # runs in experiments only, so that the remedy cannot hide another cause
    variable: tuple[str, str] | None = None
    seed_at: Line | None = None
    zero_at: Line | None = None
    edit: str = ""  # what the user must do where nothing can be pasted at the top

    @property
    def advice(self) -> list[str]:
        if self.edit:
            return [self.edit]
        if self.variable:
            return [f"Start Python with {'='.join(self.variable)}."]
        return [line for line in self.paste.code.splitlines() if not line.startswith("import ")] if self.paste else []


FIX_HASH_SEED = Remedy(Cause.HASH_ORDER, "a fixed string hash seed", variable=("PYTHONHASHSEED", "0"))


def remedies_for(finding: Finding, advice: dict[str, Any]) -> Iterator[Remedy]:
    """`advice` is what the framework's adapter wrote into the capture."""
    if finding.cause is Cause.HASH_ORDER:
        yield FIX_HASH_SEED
    for entry in advice.get("remedies for", {}).get(finding.subject, []):
        yield Remedy(finding.cause, entry["name"], **_snippets(entry))
    for suspect in finding.suspects:
        yield from _seed(suspect, advice)
    if finding.cause is Cause.UNINITIALIZED and (stack := finding.origin or finding.stack):
        edit = f"Fill the tensor allocated at {wording.line(stack)}, for example with zeros."
        yield Remedy(
            finding.cause, f"zeros in the memory allocated at {wording.line(stack)}", zero_at=stack[0][:2], edit=edit
        )
    settings = [
        Remedy(finding.cause, entry["name"], **_snippets(entry))
        for entry in advice.get("remedies", {}).get(finding.cause, [])
    ]
    if not settings and finding.cause in (Cause.THREADS, Cause.KERNEL_CHOICE, Cause.PRECISION):
        settings = list(_fixes_that_are_code(finding, advice))
    for remedy in settings:
        yield remedy
        if finding.cause is not Cause.ATOMIC_REDUCTION:
            yield _held(remedy)


def _fixes_that_are_code(finding: Finding, advice: dict[str, Any]) -> Iterator[Remedy]:
    """A fix begins with the framework's name, or with the short name that its users import it as."""
    own = advice.get("module", "")
    modules = {own: own} | advice.get("imported as", {})
    for line in finding.fix:
        name = line.partition(".")[0]
        if module := modules.get(name):
            imported = f"import {module}" if name == module else f"import {module} as {name}"
            yield Remedy(finding.cause, line, Snippet(module, f"{imported}\n{line}"))


def guesses_for(finding: Finding, advice: dict[str, Any]) -> list[Remedy]:
    """Tried together, and narrowed down only if they help."""
    if finding.cause is Cause.STATE_REUSE:  # work in another order passes for work that only one run does
        return [FIX_HASH_SEED]
    if finding.cause not in _WORTH_A_GUESS or finding.subject == SAME_INPUTS:
        return []
    names = [*_GLOBAL_SEEDS, *advice.get("seeds", {})]
    return list(dict.fromkeys([FIX_HASH_SEED, *(remedy for name in names for remedy in _seed(Suspect(name), advice))]))


def _seed(suspect: Suspect, advice: dict[str, Any]) -> Iterator[Remedy]:
    if suspect.made_at and suspect.seeding in (Seeding.ENTROPY, Seeding.SEEDED):
        line = wording.line(suspect.made_at)
        yield Remedy(
            Cause.RNG, f"a fixed seed at {line}", seed_at=suspect.made_at[0][:2], edit=f"Pass a fixed seed at {line}."
        )
        return
    own = {name: Snippet(entry["module"], entry["paste"]) for name, entry in advice.get("seeds", {}).items()}
    if snippet := (_GLOBAL_SEEDS | own).get(suspect.generator):
        yield Remedy(Cause.RNG, snippet.code.splitlines()[-1], snippet)


def _snippets(entry: dict[str, str]) -> dict[str, Any]:
    return {role: Snippet(entry["module"], entry[role]) for role in ("paste", "narrowing") if role in entry}


def _held(remedy: Remedy) -> Remedy:
    """For a script that makes the opposite setting itself."""
    assert remedy.paste is not None
    edit = f"Replace the script's own setting with: {'; '.join(remedy.advice)}"
    return replace(
        remedy, name=f"{remedy.name}, set again at each step", paste=remedy.paste._replace(repeat=True), edit=edit
    )


def lines_to_paste(remedies: list[Remedy]) -> list[str]:
    lines = dict.fromkeys(
        line for remedy in remedies if remedy.paste and not remedy.edit for line in remedy.paste.code.splitlines()
    )
    return sorted(lines, key=lambda line: not line.startswith("import "))
