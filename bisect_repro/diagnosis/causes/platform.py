"""The work runs on another device, instruction set or library version."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.evidence.libraries import OtherVersion, other_versions, package_of
from bisect_repro.diagnosis.evidence.settings import (
    device_of,
    draws_inside,
    has_unrecorded_inside,
    may_lie_in_kernel,
    settings_at,
)
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.kernel_settings import SettingsDiffer, blame_settings
from bisect_repro.diagnosis.openings import opening, same_inputs
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.facts import Fact

INFO = CauseInfo(Cause.PLATFORM, "other hardware or library versions", only_rounds=True)
_SHAPES_OF_OTHER_CODE = (
    Shape.OTHER_ARGUMENT,
    Shape.OTHER_WORK,
    Shape.OTHER_PROGRAM,
    Shape.FROM_OUTSIDE,
    Shape.UNTRACED,
)
_MAX_LIBRARIES = 4


class OtherDevices(NamedTuple):
    a: str
    b: str

    def tell(self, symptom: Symptom) -> Story:
        evidence = [same_inputs(symptom), f"The device is {wording.both(self.a, self.b)}."]
        fix = "Different devices never agree bit for bit. Compare with --tolerant."
        return Story("the runs use different devices", evidence, [fix])


@rule(*AT_A_ROOT)
def other_device(symptom: Symptom) -> Iterator[Hypothesis]:
    devices = OtherDevices(device_of(symptom.event), device_of(symptom.pair.b))
    if devices.a == devices.b or not may_lie_in_kernel(symptom):
        return
    yield Hypothesis(
        Cause.PLATFORM,
        Support.OBSERVED,
        devices,
        subject="device",
        partial=has_unrecorded_inside(symptom),
        any_size=draws_inside(symptom),
    )


@rule(*AT_A_ROOT)
def other_machine_or_version(symptom: Symptom) -> Iterator[Hypothesis]:
    summary = "the work runs on other hardware, instructions or library versions"
    yield from blame_settings(symptom, Cause.PLATFORM, summary)


@rule(*AT_A_ROOT)
def version_shapes_the_program(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect another version of a framework, which may trace the same function into another program."""
    settings = settings_at(symptom, Cause.PLATFORM) if symptom.shape is Shape.OTHER_PROGRAM else []
    if settings:
        facts = SettingsDiffer("another version traces the function differently", settings)
        names = tuple(setting.fact for setting in settings)
        yield Hypothesis(Cause.PLATFORM, Support.REMOTE, facts, settings=names, any_size=True)


class OtherLibraries(NamedTuple):
    versions: list[OtherVersion]

    def tell(self, symptom: Symptom) -> Story:
        shown = self.versions[:_MAX_LIBRARIES]
        evidence = [f"The version of {each.distribution} is {wording.both(each.a, each.b)}." for each in shown]
        pins = " ".join(f"{each.distribution}=={each.a}" for each in shown)
        fix = f"Install {pins} for both runs."
        return Story("the runs use other versions of a library", [*opening(symptom), *evidence], [fix])


@rule(*AT_A_ROOT)
def library_was_upgraded(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect a library whose version differs, since a release may do other work or have other defaults."""
    versions = other_versions(symptom.runs)
    is_estimator = bool(symptom.setting(Fact.PACKAGE))  # its work is all inside one call, whatever the shape
    if not versions or not (is_estimator or symptom.shape in _SHAPES_OF_OTHER_CODE):
        return
    running = _packages_running_at(symptom)
    at_symptom = [each for each in versions if not each.packages.isdisjoint(running)]
    support = Support.GUESSED if at_symptom and symptom.same_command else Support.REMOTE
    blamed = at_symptom or versions
    names = tuple(each.distribution for each in blamed)
    yield Hypothesis(Cause.PLATFORM, support, OtherLibraries(blamed), subject=names[0], settings=names, any_size=True)


def _packages_running_at(symptom: Symptom) -> set[str]:
    events = [symptom.event, *symptom.writers.values()]
    packages = {package_of(event.site.library) for event in events if event.site.library}
    if estimators_package := symptom.setting(Fact.PACKAGE):
        packages |= {str(estimators_package), "numpy", "scipy"}
    return packages


RULES = (other_device, other_machine_or_version, version_shapes_the_program, library_was_upgraded)
