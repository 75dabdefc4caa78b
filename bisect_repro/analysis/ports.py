"""Reads a comparison of a model with its port. It can say where they part, and leaves the why to the reader."""

from dataclasses import replace
from typing import NamedTuple

from bisect_repro.comparison.ports import PortRuns, name_of, names_in
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.scan import Scan
from bisect_repro.comparison.tolerance import Drift, Measurement
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.decide import Decision
from bisect_repro.diagnosis.describe import describe
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.observe import observe
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.errors import NotComparableError
from bisect_repro.trace.events import Kind


def check_names(runs: PortRuns) -> None:
    own, theirs = names_in(runs.a), names_in(runs.b)
    offer = f"{runs.a.path} has {_listed(own)}. {runs.b.path} has {_listed(theirs)}."
    if unused := runs.names.unused(own):
        raise NotComparableError(f"The name {unused[0]!r} in the mapping matches nothing. {offer}")
    for name in own:
        if (other := runs.names.translate(name)) not in (name, *theirs) and name in runs.names.entries:
            raise NotComparableError(f"The name {other!r} in the mapping matches nothing. {offer}")
    if not any(pair.operands for step in runs.steps for pair in runs.pairs(step)):
        raise NotComparableError(
            f"The captures share no named tensor in any step. {offer} Pair them with --map A_NAME=B_NAME. "
            "Layers inside compiled calls are recorded only with --inside."
        )


def _listed(names: list[str]) -> str:
    return wording.listing((repr(name[:40]) for name in names), 8) or "no layer or recorded tensor"


def unpaired_names(runs: PortRuns) -> list[str]:
    own, theirs = names_in(runs.a), names_in(runs.b)
    paired = {name: other for name in own if (other := runs.names.translate(name)) in theirs}
    left = {"A": [name for name in own if name not in paired], "B": [n for n in theirs if n not in paired.values()]}
    return [
        f"In run {side}, {_listed(names)} had no partner; --map pairs names." for side, names in left.items() if names
    ]


class PortParts(NamedTuple):
    beyond: Measurement
    error_before: float
    is_jump: bool

    def tell(self, symptom: Symptom) -> Story:
        beyond, in_b = self.beyond, self.beyond.pair.b.site
        tensor = wording.tensor(beyond.pair, beyond.operands)
        evidence = [
            wording.sentence(f"{tensor} is the first paired tensor beyond the limit of {beyond.limit:.0e}"),
            f"In run B it is {name_of(in_b) or 'the whole model'}, at {wording.lines(in_b.stack)}.",
            f"The largest error before it was {self.error_before:.1e}.",
        ]
        if beyond.gap is None:
            evidence.append(f"It is {wording.both_types(beyond.operands)}.")
        if self.is_jump:
            fix = f"Compare how each run computes {tensor}: its constants and weights, and any unpaired work before it."
            return Story("the error jumps here", evidence, [fix])
        evidence.append("No single tensor makes it jump.")
        summary = "the runs round differently, and training amplifies that"
        return Story(summary, evidence, ["Compare fewer steps, or in float64."])


def finding_in_port(runs: PortRuns, drift: Drift) -> Finding | None:
    beyond = drift.first_too_large
    if drift.unmeasured and not drift.measured:
        raise NotComparableError(
            f"The values of the tensors that {runs.a.path} and {runs.b.path} share were not kept, and their axes are "
            "in another order. Capture both with a larger --budget."
        )
    if beyond is None:
        return None
    cause = Cause.UNEXPLAINED if drift.is_jump else Cause.PLATFORM
    hypothesis = Hypothesis(cause, Support.BARE, PortParts(beyond, drift.error_before, drift.is_jump))
    finding = describe(observe(runs, Scan(), Root(beyond.pair)), Decision(hypothesis))
    site = beyond.pair.a.site
    return replace(finding, module=name_of(site)) if site.kind is Kind.RECORD else finding
