"""What a resumed run loaded before its first step."""

from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.notes import Act, Restoration


def acts_of_resuming(symptom: Symptom) -> list[Restoration]:
    """What the resumed run loaded and built before its first step, in order."""
    if symptom.resumed is None:
        return []
    return [each for each in symptom.run(symptom.resumed).noted.restorations if each.step == 0]


def last_act(symptom: Symptom, act: Act) -> Restoration | None:
    return next((each for each in reversed(acts_of_resuming(symptom)) if each.act is act), None)
