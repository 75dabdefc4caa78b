"""Phrases that the causes share."""

import math
from collections.abc import Iterable
from pathlib import PurePath

from bisect_repro.comparison.measure import Gap
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.diagnosis.evidence.libraries import InLibrary
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.trace.advice import Advice
from bisect_repro.trace.events import Entry, Event, Holds, Kind, Look, Role, Setting, Slot, Stack, Tag
from bisect_repro.trace.facts import Fact

LOOK_INSIDE = "Capture both runs with --inside, or use check, to see the op and the layer."
_ENTRIES: dict[str, str] = {Entry.NEW: "the data that enters", Entry.CHANGED: "the changed data that enters"}
_LONGEST_PATH = 70  # in a sentence. The frames above it show the whole


def record_ops(advice: Advice, purpose: str, steps: str = "") -> list[str]:
    """The advice to capture at the `ops` level, or nothing for a framework that has none."""
    if not advice.has_ops:
        return []
    options = f"--level ops --steps {steps}" if steps else "--level ops"
    return [f"Capture both runs with {options} to see {purpose}."]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(items: Iterable[str], most: int = 4) -> str:
    unique = list(dict.fromkeys(items))
    if len(unique) > most:
        return f"{', '.join(unique[:most])} and {len(unique) - most:,} more"
    return " and ".join(filter(None, [", ".join(unique[:-1]), *unique[-1:]]))


def sentence(text: str) -> str:
    """Start with a capital, unless the first word is a name from the code."""
    first = text.partition(" ")[0]
    return (text[0].upper() + text[1:] if first.isalpha() and first.islower() else text) + "."


def line(stack: Stack) -> str:
    if not stack:
        return "a line outside your code"
    file = stack[0].file
    return f"{file if len(file) <= _LONGEST_PATH else PurePath(file).name}:{stack[0].line}"


def lines(stack: Stack) -> str:
    """The innermost line, and the outermost if that is another."""
    inner, outer = line(stack), line(stack[-1:])
    return inner if inner == outer else f"{inner} (called from {outer})"


def release(library: InLibrary) -> str:
    return f"{library.distribution} {library.version}".strip()


def line_and_step(event: Event) -> str:
    return f"{line(event.site.stack)} (step {event.step})"


def both(a: Setting, b: Setting) -> str:
    return f"{_value(a)} in run A and {_value(b)} in run B"


def _value(value: Setting) -> str:
    if value is None:
        return "unset"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def tensor_type(slot: Slot) -> str:
    return f"{slot.dtype}[{', '.join(map(str, slot.shape))}]"


def both_types(operands: Operands) -> str:
    return both(tensor_type(operands.a.slot), tensor_type(operands.b.slot))


def layer(path: str | None) -> str:
    return f"layer {path}" if path else "the model"


def op_at(op: str, stack: Stack) -> str:
    return f"{_ENTRIES.get(op, op)} at {line(stack)}"


def work(event: Event) -> str:
    """What an event is, as the subject of a sentence."""
    site = event.site
    if Tag.ESTIMATOR in site.tags:
        return "unrecorded code before the call" if site.kind is Kind.ENTRY else site.op
    if site.kind is Kind.LAYER:
        return f"{layer(site.module)} ({site.op})"
    if site.kind is Kind.GRADIENT:
        return f"the backward pass into {layer(site.module)}"
    names_a_class = site.via[:1].isupper() and not site.via.endswith(("__call__", ".forward", ".redispatch"))
    if site.kind is Kind.DRAW and site.op.isidentifier():
        return f"{site.op}()"  # or a method such as `random` would read as a word of the sentence
    return f"{site.op} in {site.via}" if site.kind is Kind.OP and names_a_class else site.op


def about_kernel(kernel: Event) -> list[str]:
    if kernel.setting(Fact.AT_A_GRAPH_BREAK):
        return [f"{kernel.site.op} runs eagerly, at a graph break of a compiled call."]
    fused = str(kernel.setting(Fact.FUSED_LINES) or "").splitlines()
    also = f" It fuses {listing(fused, 6)}." if fused else ""
    return [f"{kernel.site.op} is a kernel of the compiled {kernel.site.phase} pass.{also}"]


def ops(latest_first: list[Event]) -> str:
    """The names of some ops in the order that they ran, without the views among them."""
    all_ops = [event for event in reversed(latest_first) if event.site.kind is not Kind.ENTRY]
    real = [event for event in all_ops if Tag.VIEW not in event.site.tags]
    return listing(event.site.op for event in real or all_ops)


def tensor(pair: Pair, operands: Operands) -> str:
    """What to call one of an event's tensors, as the subject of a sentence."""
    site, slot = pair.a.site, operands.a.slot
    if site.op == Look.EXPORTED:
        return f"the {tensor_type(slot)} tensor that is read out"
    if slot.holds:
        return _held_tensor(slot)
    if Tag.ESTIMATOR in site.tags:
        return f"the argument {slot.name}" if site.kind is Kind.ENTRY else _part_of_result(slot.name, site.op)
    match site.kind:
        case Kind.LAYER:
            return f"the {'input' if slot.role is Role.INPUT else 'output'} of {layer(site.module)}"
        case Kind.GRADIENT:
            return f"the gradient of the output of {layer(site.module)}"
        case Kind.INPUT if slot.name == "input.0":
            return "the model's input"
        case Kind.INPUT:
            return f"the model's input {slot.name.removeprefix('input.')}"
        case Kind.LOSS:
            return "the loss"
        case Kind.RECORD:
            return f"the recorded {slot.name}"
        case Kind.BATCH:
            _, _, item = slot.name.partition(".")
            return f"item {item} of the loader's batch" if item else f"the loader's {slot.name}"
        case Kind.ENTRY:
            return f"the {tensor_type(slot)} tensor"
    if slot.role is not Role.INPUT:
        return f"the output of {site.op}"
    # PyTorch's schemas call an op's main input `self`, which no user has written.
    return f"the input of {site.op}" if slot.name == "self" else f"the input {slot.name} of {site.op}"


def _held_tensor(slot: Slot) -> str:
    name = slot.name.replace("_orig_mod.", "")  # which torch.compile adds
    if slot.holds is Holds.COPY:
        return f"the variable {name}"
    if slot.holds is Holds.GRADIENT:
        return f"the gradient of {name}"
    return f"the {slot.holds} {name}"


def _part_of_result(name: str, call: str) -> str:
    whole, _, part = name.partition(".")
    return f"item {part} of the {whole} of {call}" if part else f"the {whole} of {call}"


def size(gap: Gap) -> str:
    if gap.not_finite:
        return f"run {gap.not_finite} has NaN or infinity where run {OTHER[gap.not_finite]} does not"
    if gap.estimated:
        return f"the relative error is about {gap.relative:.1e} (estimated)"
    if gap.differing is None:
        return f"the relative error is {gap.relative:.1e}"
    most = f"{gap.max_ulp:,} ULP" if gap.max_ulp is not None and gap.max_ulp < 1000 else f"{gap.max_abs:.3g}"
    if gap.size == 1:
        return f"the value differs by {most} (relative error {gap.relative:.1e})"
    verb = "differs" if gap.differing == 1 else "differ"
    return (
        f"{gap.differing:,} of {count(gap.size, 'value')} {verb}, by at most {most} (relative error {gap.relative:.1e})"
    )


def in_rounding_units(units: float) -> str:
    if not math.isfinite(units):
        return "not finite"
    return f"about {float(f'{units:.1g}'):,.0f} times the size of one rounding"


def seeded_with(seeds: Pair) -> str:
    """Say which seeds two seedings of one generator had."""
    values = seeds.differing(Role.SCALAR)
    where = lines(seeds.a.site.stack)
    if not values:
        return f"It was given another seed in each run at {where}."
    return f"It was seeded at {where} with {both(values[0].a.number % 2**64, values[0].b.number % 2**64)}."
