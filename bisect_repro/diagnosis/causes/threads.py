"""The work is split over another number of threads, so its sums are taken in another order."""

from collections.abc import Iterator

from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.evidence.settings import backend_switches
from bisect_repro.diagnosis.hypothesis import Hypothesis, Support
from bisect_repro.diagnosis.kernel_settings import SettingsDiffer, blame_settings, remedies_for
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.facts import Fact

INFO = CauseInfo(Cause.THREADS, "the thread count", only_rounds=True)
_SUMMARY = "the work is split over another number of threads"


@rule(*AT_A_ROOT)
def other_thread_count(symptom: Symptom) -> Iterator[Hypothesis]:
    yield from blame_settings(symptom, Cause.THREADS, _SUMMARY)


@rule(Shape.SAME_INPUTS)
def threads_select_the_backend(symptom: Symptom) -> Iterator[Hypothesis]:
    """Blame the thread count when another back end ran the op, and nothing else can have chosen it."""
    backends = symptom.differing_setting(Fact.BACKEND)
    if not backends:
        return
    switches = backend_switches(symptom)
    if [switch.cause for switch in switches] != [Cause.THREADS]:
        return
    yield Hypothesis(
        Cause.THREADS,
        Support.OBSERVED,
        SettingsDiffer(_SUMMARY, switches, backends),
        subject=switches[0].fact,
        remedies=remedies_for(symptom, Cause.THREADS, switches),
        settings=(switches[0].fact,),
    )


RULES = (other_thread_count, threads_select_the_backend)
