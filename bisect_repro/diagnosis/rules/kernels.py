"""The same inputs gave different outputs, so the cause lies in the kernel, its settings or the machine."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.compiled import lines_of_inner_op
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.influences import Influence, device_of, influences
from bisect_repro.trace.events import Holds, Kind, Phase, Role, Tag

_SUMMARIES = {
    Cause.THREADS: "the op is split over another number of threads",
    Cause.PLATFORM: "the op runs on other hardware, instructions or library versions",
    Cause.PRECISION: "the op computes in another precision",
    Cause.KERNEL_CHOICE: "another back end runs the op",
    Cause.CUDNN_ALGORITHM: "cuDNN is set to choose its algorithm differently",
}


def same_inputs(case: Case) -> Explanation | None:
    """Several causes can fit one op. The first is given, and the rest are named as alternatives."""
    coarse_backward = not case.runs.traced and (
        case.pair.a.site.phase is Phase.BACKWARD or (case.state and case.state.holds is Holds.GRADIENT)
    )
    if not (case.same_inputs or coarse_backward):
        return None
    fitting = list(_fitting(case))
    if not fitting:
        return None
    best, pair = fitting[0], case.pair
    rivals = [other for other in fitting[1:] if other.cause is not best.cause]
    opening = (
        "The forward pass agrees, and the backward pass does not."
        if coarse_backward
        else f"{wording.work(pair.a)} had identical inputs and arguments in both runs and gave different outputs."
    )
    evidence = [
        opening,
        *best.evidence,
        *(line for rival in rivals for line in rival.evidence),
        *cudnn_not_involved(case),
    ]
    alternatives = list(dict.fromkeys([*best.alternatives, *(rival.cause for rival in rivals)]))
    return replace(
        best, evidence=evidence, alternatives=alternatives, uncertain=best.uncertain or bool(coarse_backward)
    )


def _fitting(case: Case) -> Iterator[Explanation]:
    pair = case.pair
    devices = device_of(pair.a), device_of(pair.b)
    if devices[0] != devices[1]:
        fix = ["Different devices never agree bit for bit. Compare with --tolerant."]
        yield Explanation(
            Cause.PLATFORM,
            "the runs use different devices",
            [f"The device is {wording.both(*devices)}."],
            fix,
            subject="device",
        )
        return
    differing = influences(case.runs, [pair.a], [pair.b])
    backends = pair.differing_setting("backend")
    if backends:
        choosers = [influence for influence in differing if influence.cause in (Cause.KERNEL_CHOICE, Cause.THREADS)]
        evidence = [f"Its back end is {wording.both(*backends)}.", *map(state_influence, choosers)]
        # A thread count can itself select the back end.
        cause = choosers[0].cause if len(choosers) == 1 else Cause.KERNEL_CHOICE
        yield Explanation(
            cause,
            _SUMMARIES[cause],
            evidence,
            [influence.fix for influence in choosers] or case.fix("layout"),
            subject=choosers[0].fact if choosers else "backend",
        )
        return
    if pair.a.setting("backend") and pair.kind is Kind.OP:  # the same back end ran, whatever the switches say
        differing = [influence for influence in differing if influence.cause is not Cause.KERNEL_CHOICE]
    yield from _racing(case)
    yield from _layout(case)
    ranked = [influence for cause in _RANK for influence in differing if influence.cause is cause]
    for cause, group in groupby(ranked, key=lambda influence: influence.cause):
        facts = list(group)
        fixes = list(dict.fromkeys(influence.fix for influence in facts))
        yield Explanation(cause, _SUMMARIES[cause], list(map(state_influence, facts)), fixes, subject=facts[0].fact)
    yield from _kernel_names(case)


_RANK = (Cause.PRECISION, Cause.CUDNN_ALGORITHM, Cause.KERNEL_CHOICE, Cause.PLATFORM, Cause.THREADS)


def state_influence(influence: Influence) -> str:
    name = {"threads": "The thread count", "cpu": "The CPU", "torch": "The version of torch"}.get(
        influence.fact, influence.fact
    )
    return f"{name} is {wording.both(influence.a, influence.b)}."


def _racing(case: Case) -> Iterator[Explanation]:
    racing = [event for event in (case.pair.a, case.pair.b) if Tag.RACING in event.site.tags]
    if racing:
        event = racing[0]
        workers = f"{event.setting('threads')} threads" if device_of(event) == "cpu" else "many GPU threads"
        inner = event.setting("racing op")  # of a compiled call
        origin = lines_of_inner_op(case, inner) if inner else ()
        who = f"It holds {inner} at {wording.line(origin)}, which" if inner else "It"
        evidence = [f"{who} adds or writes from {workers} in no fixed order."]
        yield Explanation(
            Cause.ATOMIC_REDUCTION,
            "threads race inside one kernel",
            evidence,
            case.fix("atomic-reduction"),
            origin,
            subject=event.site.op,
        )


def _layout(case: Case) -> Iterator[Explanation]:
    for read in case.pair.of_role(Role.INPUT):
        a, b = (
            [stride for stride, size in zip(side.slot.strides, side.slot.shape, strict=False) if size > 1]
            for side in read
        )
        if a != b and Tag.EXACT not in case.pair.a.site.tags:
            evidence = [
                (
                    f"Its input {read.name} has the same values in another layout: "
                    f"strides {wording.both(str(read.a.slot.strides), str(read.b.slot.strides))}."
                )
            ]
            yield Explanation(
                Cause.KERNEL_CHOICE,
                "another memory layout leads to another kernel",
                evidence,
                case.fix("layout"),
                subject="layout",
            )
            return


def _kernel_names(case: Case) -> Iterator[Explanation]:
    pair = case.pair
    a, b = case.runs.a.kernels(pair.a), case.runs.b.kernels(pair.b)
    named = a is not None and b is not None
    only_a, only_b = (
        [name for name in a or () if name not in (b or ())],
        [name for name in b or () if name not in (a or ())],
    )
    shown = (
        f"Only run A ran {wording.listing(only_a, 2) or 'nothing more'}, "
        f"and only run B ran {wording.listing(only_b, 2) or 'nothing more'}."
    )
    if not all(Tag.CUDNN in event.site.tags for event in (pair.a, pair.b)):
        if named and (only_a or only_b):
            yield Explanation(Cause.KERNEL_CHOICE, "other kernels run the op", [shown], subject="kernels")
        return
    fix = case.fix("cudnn-algorithm")
    benchmarking = any(event.setting("cudnn.benchmark") for event in (pair.a, pair.b))
    free = (
        ["cudnn.benchmark is on, so each process times the algorithms and keeps the fastest."] if benchmarking else []
    )
    if named and a != b:
        evidence = [shown if only_a or only_b else "The same kernels ran, but in another order or number.", *free]
        yield Explanation(Cause.CUDNN_ALGORITHM, "cuDNN chose different algorithms", evidence, fix, subject="choice")
        return
    may_race = pair.a.site.phase is Phase.BACKWARD or dict(pair.a.site.arguments).get("transposed") == "True"
    if may_race and not all(
        event.setting("cudnn.deterministic") or event.setting("deterministic algorithms") == "on"
        for event in (pair.a, pair.b)
    ):
        evidence = [f"The same kernels ran in both runs: {wording.listing(a or (), 2)}."] if named else list(free)
        evidence.append("cudnn.deterministic is off, so cuDNN may use an algorithm that adds in no fixed order.")
        summary = (
            "cuDNN's algorithm is nondeterministic"
            if named or not benchmarking
            else "cuDNN's algorithm is chosen by timing, or is nondeterministic"
        )
        yield Explanation(Cause.CUDNN_ALGORITHM, summary, evidence, fix, subject="nondeterministic")
    elif benchmarking and not named:
        evidence = [*free, "Capture with --kernels to see which ones ran."]
        yield Explanation(
            Cause.CUDNN_ALGORITHM, "cuDNN was free to choose its algorithm", evidence, fix, subject="choice"
        )


def cudnn_not_involved(case: Case) -> list[str]:
    events = case.pair.a, case.pair.b
    on_gpu = case.pair.kind is Kind.OP and all(device_of(event) == "cuda" for event in events)
    # In inference mode an op can arrive whole, and choose cuDNN where we do not see it.
    whole = case.pair.a.site.phase is Phase.FORWARD and case.pair.a.setting("grad mode") is False
    ruled_out = on_gpu and not any(Tag.CUDNN in event.site.tags for event in events)
    return ["cuDNN did not run this op."] if ruled_out and (case.pair.a.setting("backend") or not whole) else []
