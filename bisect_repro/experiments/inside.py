"""Looks inside a compiled call or an op on a GPU, where a finding says no more than that it differs."""

from dataclasses import replace

from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.remedy import Remedy
from bisect_repro.errors import RunError
from bisect_repro.experiments.trials import Trial, Trials
from bisect_repro.trace.events import Kind, Tag
from bisect_repro.trace.reader import Reader

_COARSE = (Kind.CALL, Kind.LAYER, Kind.LOSS, Kind.GRADIENT, Kind.STATE)
# These arise before the call that shows them, and their findings already name that place.
_ARISE_OUTSIDE = (Cause.RNG, Cause.DATA, Cause.HASH_ORDER, Cause.STATE_REUSE)
_HAVE_SEVERAL_KERNELS = (Tag.CONVOLUTION, Tag.RNN, Tag.ATTENTION, Tag.MATMUL, Tag.CUDNN)
_MARGIN = 2  # a race may strike a step later in a rerun


def is_too_coarse(trial: Trial, finding: Finding) -> bool:
    if trial.extent.inside or (finding.cause in _ARISE_OUTSIDE and not finding.alternatives):
        return False
    with Reader(trial.first.capture) as run:
        return run.advice.looks_inside and run.event(finding.events[0]).site.kind in _COARSE


def look_inside(trials: Trials, coarse: Trial, finding: Finding, remedies: list[Remedy]) -> Trial | str:
    """A trial with a finer finding, or a note that says why there is none."""
    extent = replace(coarse.extent.up_to(finding.step + _MARGIN), inside=True)
    try:
        trial = trials.run(extent, remedies, f"look inside {finding.op}")
    except RunError as error:
        return f"Looking inside {finding.op} failed: {error.last_line}"
    return trial if trial.finding else f"The difference in {finding.op} did not recur when it was looked inside."


def with_kernel_names(trials: Trials, trial: Trial, finding: Finding, remedies: list[Remedy]) -> Finding:
    """The finding as it reads once the kernels beneath its op are known, if that is one for which a library chooses."""
    if not (finding.inside_one_op and finding.device == "cuda"):
        return finding
    with trial.readers(finding.rank) as (run, _):
        if run.event(finding.events[0]).site.tags.isdisjoint(_HAVE_SEVERAL_KERNELS):
            return finding
    window = ((0, 1), (finding.step, None)) if finding.step > 1 else ()
    extent = replace(trial.extent.up_to(finding.step + _MARGIN), window=window, kernels=True)
    try:
        closer = trials.run(extent, remedies, f"see which kernels {finding.op} runs").finding
    except RunError:
        return finding
    if closer is None or (closer.op, closer.stack) != (finding.op, finding.stack):
        return finding
    return replace(closer, step=finding.step, events=finding.events, loss_step=finding.loss_step)
