"""One call in progress: of an estimator's method, a splitter or a function."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bisect_repro.adapters.sklearn import catalog
from bisect_repro.adapters.sklearn.kinds import ClassFacts
from bisect_repro.adapters.sklearn.parameters import Parameters
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.trace.events import Stack


class Passed(NamedTuple):
    """Data that has been read, and may be given to an inner call as it is."""

    value: Any  # held so that its id stays its own
    name: str
    readings: list[Reading]

    def readings_as(self, name: str) -> list[Reading]:
        names = (name + each.slot.name.removeprefix(self.name) for each in self.readings)
        return [
            each._replace(slot=each.slot._replace(name=new)) for each, new in zip(self.readings, names, strict=True)
        ]


@dataclass(eq=False, kw_only=True)
class Work:
    estimator: Any  # None for a function
    kind: ClassFacts
    method: str  # empty for a function
    parent: "Work | None"
    stack: Stack
    path: str | None  # among the steps of the estimators around it
    own_parameters: dict[str, Any]
    parameters: Parameters
    predicts: bool  # it, or an estimator among its parameters, can predict
    has_a_model: bool  # one that predicts, or one such as PCA, as opposed to the preparation of data
    scores: bool  # it is a metric
    data: dict[str, Any]
    is_recorded: bool = True  # as opposed to lying outside the chosen steps
    first_event: int = 0
    inputs: list[Reading] = field(default_factory=list)
    passed: dict[int, Passed] = field(default_factory=dict)  # by the id of the value
    workers: int = 1  # the most that any part of it ran in

    @property
    def name(self) -> str:
        return f"{self.kind.name}.{self.method}" if self.method else self.kind.name

    @property
    def fits(self) -> bool:
        return self.method in catalog.FITTING_METHODS

    @property
    def trains_a_model(self) -> bool:
        """A function that is given a model fits it, as `cross_validate` does."""
        return self.has_a_model and (self.fits or not (self.method or catalog.only_predicts(self.name)))

    @property
    def goes_on_from_earlier_fit(self) -> bool:
        return self.method == "partial_fit" or (self.fits and self.own_parameters.get("warm_start") is True)

    @property
    def is_composite(self) -> bool:
        """Whether a library's estimator or function only arranges the work of others, as a pipeline or a search does.

        An ensemble of many copies is not. It seeds them itself, and none of them is the user's choice.
        """
        return bool(self.parameters.members) and not self.kind.is_users and "n_estimators" not in self.own_parameters

    @property
    def shows_inner_calls(self) -> bool:
        return self.kind.is_users or self.is_composite
