"""What `check` can try for each of the ways in which a generator comes to be in two states."""

from dataclasses import replace

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.rng.reasons import ExtraDraw, Reason, SeededLate, SeedWasDrawn
from bisect_repro.diagnosis.causes.rng.seeds import seed_remedies
from bisect_repro.diagnosis.causes.rng.threads import SharedByThreads
from bisect_repro.diagnosis.edits import Isolate, MoveSeed, OwnGenerator
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.remedy import Remedy, rewrite
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.advice import Topic


def remedies_for(symptom: Symptom, reason: Reason) -> tuple[Remedy, ...]:
    facts = reason.facts
    if isinstance(facts, SeedWasDrawn):
        return remedies_for(symptom, facts.reason)
    if isinstance(facts, ExtraDraw):
        return _set_apart(symptom, facts)
    if isinstance(facts, SharedByThreads):
        return facts.remedies()
    seeds = seed_remedies(symptom, (reason.suspect,) if reason.suspect else (), reason.arose_in)
    if isinstance(facts, SeededLate) and facts.seed.site.stack:
        move = MoveSeed(facts.seed.site.stack[0][:2], tuple(frame[:2] for frame in facts.first_draw.site.stack))
        return tuple(replace(seed, written_as=move) for seed in seeds)
    return seeds


def _set_apart(symptom: Symptom, extra: ExtraDraw) -> tuple[Remedy, ...]:
    """Keep an extra draw from moving the generator."""
    stack = extra.draw.site.stack
    if not stack:
        return ()
    recipes = symptom.advice.recipes(Topic.ISOLATE.about(extra.generator))
    if not recipes:
        name, advice = "a generator of its own for the draw at {}", "Give the draw at {} a generator of its own."
        line = wording.line(stack)
        return (rewrite(Cause.RNG, name.format(line), OwnGenerator(stack[0][:2]), advice.format(line)),)
    # The draw's own line may serve the training too, as a dropout does. The block belongs around the extra call.
    in_other_run = {frame[:2] for site in symptom.run(OTHER[extra.side]).sites for frame in site.stack}
    frame = next((frame for frame in reversed(stack) if frame[:2] not in in_other_run), stack[0])
    recipe, line = recipes[0], wording.line((frame,))
    advice = f"Put {line} inside: with {recipe.paste.splitlines()[-1]}: ..."
    return (rewrite(Cause.RNG, f"{recipe.name} around {line}", Isolate(frame[:2], recipe.paste), advice),)
