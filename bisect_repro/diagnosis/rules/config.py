"""An argument, a hyperparameter or the train and eval mode differs."""

from dataclasses import replace

from bisect_repro.comparison.pairs import Pair
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.outside import Link, differing_draws
from bisect_repro.diagnosis.seeding import explain_draw
from bisect_repro.trace.definitions import decode_stack
from bisect_repro.trace.events import Event, Holds, Kind, Look, Phase, Role, Setting, Stack, bare_path
from bisect_repro.trace.reader import Reader

_SPELLED_OUT = {"lr": "the learning rate (lr)"}


def mode(case: Case) -> Explanation | None:
    sites = [case.pair.a.site, *(event.site for _, event in (case.fork.events() if case.fork else ()))]
    paths = {bare_path(site.module) for site in sites if site.module is not None}
    for layer in (case.pair, *case.runs.pairs(case.pair.a.step, Kind.LAYER)):
        modes = layer.differing_setting("mode")
        if modes and bare_path(layer.a.site.module) in paths:
            evidence = [wording.sentence(f"the mode of {wording.layer(layer.a.site.module)} is {wording.both(*modes)}")]
            fix = case.fix("mode") or [
                "Call model.train() before training resumes, and model.eval() before evaluating."
            ]
            side = "AB"[modes[1] == "eval"]
            origin = _switch_to_eval(case.runs.side(side), layer.a if side == "A" else layer.b)
            if origin:
                evidence.append(f"Run {side} last switched to eval mode at {wording.lines(origin)}.")
            summary = "one run is in train mode and the other in eval mode"
            return Explanation(Cause.CONFIG, summary, evidence, fix, origin, subject="mode")
    return None


def _switch_to_eval(run: Reader, layer: Event) -> Stack:
    # A bundle numbers its events anew, so there only the steps tell the order.
    key, limit = ("step", layer.step) if run.run.get("trimmed") else ("event", layer.index)
    own = [
        note for note in run.notes("mode switch") if note[key] <= limit and note["model"] in (layer.site.model, None)
    ]
    return next(
        (decode_stack(note["stack"]) for note in reversed(own) if note["mode"] == "eval" or not note["stack"]), ()
    )


def hyperparameters(case: Case) -> Explanation | None:
    whole_step = case.pair.kind is Kind.CALL and case.same_inputs  # the update is somewhere inside
    look = case.look(Look.OPTIMIZER) if whole_step or case.pair.a.site.phase is Phase.OPTIMIZER else None
    if look is None or (
        case.state and case.state.holds in (Holds.GRADIENT, Holds.OPTIMIZER) and case.pair.kind is Kind.STATE
    ):
        return None
    changes = _changed_hyperparameters(look)
    implementation = case.runs.a.advice.get("implementation options", [])
    real = [change for change in changes if change[0].rpartition(".")[2] not in implementation]
    if not changes or (case.resumed and case.state and case.state.holds is Holds.OPTIMIZER):
        return None
    names = wording.listing(_SPELLED_OUT.get(name, name) for name, _, _ in real or changes)
    evidence = [
        f"The optimizer's {_SPELLED_OUT.get(name, name).removeprefix('the ')} is {wording.both(a, b)}."
        for name, a, b in (real or changes)[:6]
    ]
    if not real:
        fix = [f"Give the optimizer the same {names} option in both runs."]
        return Explanation(
            Cause.KERNEL_CHOICE, "the optimizer uses another implementation", evidence, fix, subject=names
        )
    if case.resumed:
        evidence.append(f"Run {case.resumed} was resumed, and its schedule did not go on from where it had been.")
        return Explanation(
            Cause.CONFIG,
            "the checkpoint did not restore the schedule",
            evidence,
            case.fix("restore schedule"),
            subject="schedule",
        )
    if case.pair.a.step:
        evidence.append("The earlier updates agreed, so look at the schedule or whatever else changes it.")
    return Explanation(
        Cause.CONFIG,
        f"the runs differ in {names}",
        evidence,
        [f"Use the same {names.removeprefix('the ')} in both runs."],
        subject=names,
    )


def _changed_hyperparameters(look: Pair) -> list[tuple[str, Setting, Setting]]:
    tensors = [held for held in look.differing(Role.OUTPUT) if held.a.slot.holds is Holds.HYPERPARAMETER]
    changes = [change for change in look.differing_arguments() if not change[0].endswith("initial_lr")]
    return [*changes, *((held.name, "one value", "another") for held in tensors)]


def arguments(case: Case) -> Explanation | None:
    pair = case.pair
    if pair.kind is not Kind.OP or case.fork or case.root.untraced:
        return None
    changes = pair.differing_arguments()
    for side, operand in pair.unmatched(Role.INPUT):
        changes.append((operand.slot.name, "given" if side == "A" else None, "given" if side == "B" else None))
    for read in pair.differing(Role.INPUT):
        if read.a.slot.shape != read.b.slot.shape:
            changes.append((read.name, wording.tensor_type(read.a.slot), wording.tensor_type(read.b.slot)))
    if not changes:
        return None
    evidence = [f"The argument {name} of {wording.work(pair.a)} is {wording.both(a, b)}." for name, a, b in changes[:6]]
    draws = differing_draws(case)
    if draws and draws[0].link >= Link.REACHES:
        explanation = explain_draw(case, draws[0].draw)
        return replace(explanation, evidence=evidence + explanation.evidence)
    fix = [
        f"Find where the value used at {wording.line(pair.a.site.stack)} comes from, and make it the same in both runs."
    ]
    alternatives = [Cause.RNG] if draws else []
    return Explanation(
        Cause.CONFIG,
        f"an argument of {pair.a.site.op} differs",
        evidence,
        fix,
        alternatives=alternatives,
        subject=changes[0][0],
    )
