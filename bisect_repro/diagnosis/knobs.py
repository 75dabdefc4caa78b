"""Remedies for a library that we know nothing about, from the signatures of the calls at an origin."""

from collections.abc import Iterator

from bisect_repro.comparison.statements.origins import Origin, Trail
from bisect_repro.comparison.statements.pairing import Ran
from bisect_repro.diagnosis import statement_words, wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.edits import PassArgument
from bisect_repro.diagnosis.evidence.needless import only_predicts
from bisect_repro.diagnosis.evidence.through_python import origin_of
from bisect_repro.diagnosis.remedy import Paste, Remedy, Rewrite, Shows
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.plan import Snippet
from bisect_repro.trace.events import Stack
from bisect_repro.trace.knobs import KNOBS, Turns
from bisect_repro.trace.statements import Callee

_CAUSES = {Turns.SEED: Cause.RNG, Turns.WORKERS: Cause.THREADS, Turns.ORDER: Cause.DATA, Turns.SHUFFLING: Cause.RNG}
_SUMMARIES = {
    Turns.SEED: "{call} of {library} is given no seed",
    Turns.WORKERS: "{call} of {library} does not repeat with several threads or workers",
    Turns.ORDER: "{call} of {library} keeps no order",
    Turns.SHUFFLING: "{call} of {library} shuffles the input of a prediction",
}
_COSTS = {
    Turns.SEED: "",
    Turns.WORKERS: "That gives up the speed of several threads.",
    Turns.ORDER: "Keeping the order may take longer.",
    Turns.SHUFFLING: "A seed would make the runs agree too, and leave the predictions out of line with their labels.",
}
_REPEATED_SEED = (
    "That line runs more than once, and gets the same seed each time. If it should not, add a counter to it."
)


def knob_remedies(symptom: Symptom) -> list[Remedy]:
    """The arguments and the seedings that the origin could be given, and then those of what made its objects."""
    origin, trail = origin_of(symptom), symptom.runs.trail
    if origin is None or trail is None or origin.ran.is_rewritten:
        return []
    # The library that called back into the origin may be the one that decides.
    callers = [outer for outer in origin.ran.around() if outer.statement.callees][:1]
    statements = [origin.ran, *trail.makers_of(origin.ran), *callers]
    calls = [(ran, callee) for ran in statements for callee in ran.statement.callees]
    arguments = [remedy for ran, callee in calls for remedy in _arguments(symptom, origin, ran, callee)]
    seedings = [remedy for _, callee in calls for remedy in _seedings(symptom, trail, origin.stack, callee)]
    return list(dict.fromkeys([*sorted(arguments, key=lambda each: not stops_a_draw(each)), *seedings]))


def stops_a_draw(remedy: Remedy) -> bool:
    """Whether a remedy takes away a draw that should not be made, and so goes before any seed."""
    edit = remedy.change.edit if isinstance(remedy.change, Rewrite) else None
    return isinstance(edit, PassArgument) and KNOBS[edit.keyword].turns is Turns.SHUFFLING


def _arguments(symptom: Symptom, origin: Origin, ran: Ran, callee: Callee) -> Iterator[Remedy]:
    for keyword, given in callee.knobs.items():
        knob = KNOBS.get(keyword)
        if knob is None or given == knob.value or (knob.turns is Turns.SEED and given not in ("None", "-1")):
            continue
        if knob.turns is Turns.SHUFFLING and not only_predicts(symptom.run()):
            continue
        line, library = wording.line(ran.stack), statement_words.release_of(symptom.run(), callee)
        argument = f"{keyword}={knob.value}" if knob.value else f"a fixed `{keyword}`"
        edit = PassArgument(ran.statement.frame[:2], callee.name, keyword, knob.value)
        summary = _SUMMARIES[knob.turns].format(call=callee.name, library=library)
        is_repeated = knob.turns is Turns.SEED and symptom.runs.trail and symptom.runs.trail.is_repeated(ran)
        yield Remedy(
            _CAUSES[knob.turns],
            f"{argument} for {callee.name} at {line}",
            Rewrite(edit, f"Pass {argument} to {callee.name} at {line}."),
            shows=Shows(
                summary,
                origin.stack if ran in origin.ran.around() else ran.stack,
                _REPEATED_SEED if is_repeated else _COSTS[knob.turns],
            ),
        )


def _seedings(symptom: Symptom, trail: Trail, stack: Stack, callee: Callee) -> Iterator[Remedy]:
    library = statement_words.release_of(symptom.run(), callee)
    for seeder in callee.seeders:
        if trail.calls(callee.package, seeder.rpartition(".")[2]):
            continue
        # A capture may come from a stranger, and this is pasted as code.
        if all(map(str.isidentifier, seeder.split("."))) and seeder.startswith(f"{callee.package}."):
            paste = Paste(Snippet(callee.package, f"import {callee.package}\n{seeder}(0)"))
            shows = Shows(f"{library} has a generator of its own, which was never seeded", stack)
            yield Remedy(Cause.RNG, f"{seeder}(0)", paste, shows=shows)
