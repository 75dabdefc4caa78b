"""The ways in which one generator comes to be in two states, each with its words."""

from typing import NamedTuple

from bisect_repro.comparison.pairs import Pair
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.causes.rng.entropy import source_of_seed
from bisect_repro.diagnosis.causes.rng.seeds import (
    adapters_seed_fix,
    gives_a_seed,
    seed_fix,
    seeded_inside,
    source_of_entropy,
)
from bisect_repro.diagnosis.hypothesis import Facts, Story, Suspect
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.advice import Advice, Topic
from bisect_repro.trace.events import Event, Frame, Role, Stack, Tag


class Reason(NamedTuple):
    facts: Facts
    generator: str
    origin: Stack = ()
    suspect: Suspect | None = None  # if a seed would mend it
    partial: bool = False
    arose_in: Frame | None = None  # a library's line beneath the origin


class SeededInOneRun(NamedTuple):
    generator: str
    side: str
    seed: Event

    def tell(self, symptom: Symptom) -> Story:
        site = self.seed.site
        evidence = [f"Only run {self.side} {site.op} it at {wording.lines(site.stack)}, in step {self.seed.step}."]
        fix = "Seed once, at the start, or give the extra work a generator of its own."
        return Story(f"only run {self.side} {site.op} {self.generator} here", evidence, [fix])


class NeverSeeded(NamedTuple):
    generator: str
    side: str | None  # None if neither run seeded it

    def tell(self, symptom: Symptom) -> Story:
        who = f"Run {self.side} never seeded it" if self.side else "Nothing seeded it"
        fix = symptom.advice.fix(Topic.SEED, self.generator)
        return Story(f"{self.generator} was never seeded", [f"{who} before this draw."], fix)


class SeedUndone(NamedTuple):
    generator: str
    restored_at: Stack

    def tell(self, symptom: Symptom) -> Story:
        undone = f"At {wording.line(self.restored_at)} it is put back to a state from before any seeding."
        why = (
            "Nothing seeded it again before this draw. A seed that is set inside a block such as fork_rng ends with it."
        )
        fix = ["Seed it at the top of the script, outside that block:", *symptom.advice.fix(Topic.SEED, self.generator)]
        return Story(f"{self.generator} has no seed outside the block that restores it", [undone, why], fix)


class SeededLate(NamedTuple):
    generator: str
    seed: Event
    first_draw: Event

    def tell(self, symptom: Symptom) -> Story:
        seeded_at = self.seed.site.stack
        evidence = [f"It is seeded at {wording.line(seeded_at)}, which runs only after this draw."]
        evidence += seeded_inside(symptom, self.seed.site.library)
        return Story(f"{self.generator} was seeded too late", evidence, [self._fix(symptom.advice)])

    def _fix(self, advice: Advice) -> str:
        seeded_at, first = self.seed.site.stack, wording.line(self.first_draw.site.stack[-1:])
        # A trainer seeds as it starts, and that line cannot be moved above the model that it is given.
        if not seeded_at or gives_a_seed(seeded_at):
            return f"Move the seeding at {wording.line(seeded_at)} above {first}."
        code = advice.fix(Topic.SEED, self.generator)
        return f"Seed it yourself above {first}: {code[0]}" if code else f"Seed it yourself above {first}."


class FromEntropy(NamedTuple):
    generator: str
    made_at: Stack
    made_in: Frame | None
    via: str

    def tell(self, symptom: Symptom) -> Story:
        evidence = source_of_entropy(symptom, self.via, wording.lines(self.made_at))
        evidence += seeded_inside(symptom, self.made_in)
        if fix := adapters_seed_fix(symptom, self.via, self.made_at):
            # Not "no seed", since a framework may take one that it was given, such as 0, to mean the clock.
            return Story(f"{self.generator} has no fixed seed", evidence, fix)
        if self.generator not in symptom.advice.seeds:
            evidence.append("It is a separate generator, which no global seed reaches.")
        fix = seed_fix(symptom, self.generator, self.made_at, self.made_in)
        return Story(f"{self.generator} was given no seed", evidence, fix)


class NotSeededInCapture(NamedTuple):
    generator: str
    seeds: Pair

    def tell(self, symptom: Symptom) -> Story:
        if values := self.seeds.differing(Role.SCALAR):
            seen = f"When the captures began, its seed was {wording.both(values[0].a.number, values[0].b.number)}."
        else:
            seen = "Its state already differed when the captures began: it is unseeded, or earlier work drew from it."
        code = symptom.advice.fix(Topic.SEED, self.generator)
        fix = [f"Give it the same seed at the start of each run: {line}" for line in code]
        return Story(f"{self.generator} was not seeded inside the capture", [seen], fix)


class RestoredApart(NamedTuple):
    generator: str
    restored_at: Stack

    def tell(self, symptom: Symptom) -> Story:
        where = wording.lines(self.restored_at)
        evidence = [f"It was set to a saved state at {where}, and that state differs between the runs."]
        summary = f"{self.generator} was restored to different states"
        return Story(summary, evidence, ["Restore the same state in both runs."])


class SeededDifferently(NamedTuple):
    generator: str
    seeds: Pair

    def tell(self, symptom: Symptom) -> Story:
        site = self.seeds.a.site
        evidence = [wording.seeded_with(self.seeds), *seeded_inside(symptom, site.library)]
        evidence += source_of_seed(symptom, site.stack)
        fix = [f"Pass the same seed in both runs at {wording.line(site.stack)}."]
        if site.library and not gives_a_seed(site.stack):  # the library chose the seed itself
            fix = seed_fix(symptom, self.generator, site.stack, site.library)
        fix = symptom.advice.fix(Topic.RESEEDING, site.via) or fix
        return Story(f"{self.generator} was seeded differently", evidence, fix)


class SeedWasDrawn(NamedTuple):
    seeds: Pair
    draw: Pair
    reason: Reason

    def tell(self, symptom: Symptom) -> Story:
        story = self.reason.facts.tell(symptom)
        drawn = [wording.seeded_with(self.seeds), "That seed was itself drawn."]
        return story._replace(evidence=[*drawn, found_state(self.draw, self.reason.generator), *story.evidence])


def found_state(draw: Pair, generator: str) -> str:
    line = wording.line(draw.a.site.stack)
    who = f"A draw before {line}" if Tag.POLLED in draw.a.site.tags else f"{wording.work(draw.a)} at {line}"
    return f"{who} found {generator} in a different state in each run."


class ExtraDraw(NamedTuple):
    generator: str
    side: str
    draw: Event

    def tell(self, symptom: Symptom) -> Story:
        site = self.draw.site
        how = "shortly before" if Tag.POLLED in site.tags else f"with {wording.work(self.draw)} at"
        drew = f"Only run {self.side} drew from it {how} {wording.lines(site.stack)}, in step {self.draw.step}."
        summary = f"an extra draw in run {self.side} shifted {self.generator}"
        return Story(summary, [f"{drew} That shifts every later draw."], self._fix(symptom.advice))

    def _fix(self, advice: Advice) -> list[str]:
        if for_this_function := advice.fix(Topic.EXTRA_DRAW, self.draw.site.via):
            return for_this_function
        if for_this_generator := advice.fix(Topic.EXTRA_DRAW, self.generator):
            return for_this_generator
        if isolate := advice.fix(Topic.ISOLATE, self.generator):
            return [f"Give that draw a generator of its own, or put it inside: {isolate[0]}"]
        return ["Give that draw a generator of its own."]


class MovedUnobserved(NamedTuple):
    generator: str

    def tell(self, symptom: Symptom) -> Story:
        evidence = ["Both runs seeded it alike, so code that was not observed, such as another thread, drew from it."]
        fix = "Give other threads generators of their own."
        return Story(f"something unobserved moved {self.generator}", evidence, [fix])


class DrewOtherAmounts(NamedTuple):
    generator: str
    last_agreed: Pair

    def tell(self, symptom: Symptom) -> Story:
        where = wording.lines(self.last_agreed.a.site.stack)
        evidence = [f"Its state last agreed at {where}, where the runs then drew different amounts."]
        for out in self.last_agreed.of_role(Role.OUTPUT)[:1]:
            if out.a.slot.shape != out.b.slot.shape:
                evidence.append(f"That draw filled {wording.both_types(out)}.")
        fix = "Draw the same amount there in both runs, or give that draw a generator of its own."
        return Story(f"an earlier draw of another size shifted {self.generator}", evidence, [fix])


class MovedApartBetweenLooks(NamedTuple):
    generator: str
    noticed: Event

    def tell(self, symptom: Symptom) -> Story:
        drew = f"the runs drew different amounts from {self.generator}"
        evidence = [f"Shortly before {wording.line(self.noticed.site.stack)}, {drew}."]
        fix = wording.record_ops(symptom.advice, "each draw", steps=f"0,{self.noticed.step}")
        return Story(drew, evidence, fix)
