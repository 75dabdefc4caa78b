"""Questions about the kernels of a compiled call."""

from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis.evidence.work import has_same_inputs
from bisect_repro.trace.events import NO_EVENT, Kind, Role, Tag
from bisect_repro.trace.facts import Fact


def are_opened(call: Pair) -> bool:
    return Tag.OPENED in call.a.site.tags and Tag.OPENED in call.b.site.tags


def kernels_of(runs: Runs, call: Pair) -> list[Pair]:
    """The paired kernels of a compiled call, in the order in which they ran."""
    kernels: list[Pair] = []
    for pair in runs.pairs(call.a.step, Kind.CALL):
        if pair.a.index >= call.a.index:
            break
        if Tag.COMPILED in pair.a.site.tags:
            kernels.append(pair)
        else:
            kernels.clear()
    return kernels


def first_differing_kernel(runs: Runs, call: Pair) -> Pair | None:
    """The first kernel of a call whose output differs. For a backward pass, its forward kernels count too."""
    kernels = kernels_of(runs, call)
    if NO_EVENT not in (call.a.link, call.b.link):
        kernels = kernels_of(runs, runs.pair(call.a.link, call.b.link)) + kernels
    return next((kernel for kernel in kernels if kernel.differing(Role.OUTPUT)), None)


def narrowed_to_kernel(runs: Runs, root: Root) -> Root:
    """The kernel at which two calls of one program, on the same inputs, begin to differ. Else the root as it is."""
    call = root.pair
    if not (are_opened(call) and has_same_inputs(root)) or call.draws_differ or call.differing_setting(Fact.PROGRAM):
        return root
    kernel = first_differing_kernel(runs, call)
    if kernel is None or not has_same_inputs(Root(kernel)):
        return root
    return Root(kernel, leads_to=(call, *root.leads_to))
