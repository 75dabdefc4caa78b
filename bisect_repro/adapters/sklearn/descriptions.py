"""What the diagnosis is told about a call, beyond its operands: who took part, their seeds, and its threads."""

from bisect_repro.adapters.sklearn import advice, catalog
from bisect_repro.adapters.sklearn.kinds import Kinds
from bisect_repro.adapters.sklearn.makers import Makers
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.adapters.sklearn.parameters import Member
from bisect_repro.adapters.sklearn.work import Work
from bisect_repro.trace.events import Setting, Settings, Tag
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.notes import Estimator, Estimators, OwnSeed

_FEWEST_RACING_THREADS = 3  # two partial sums add up alike in either order


class Descriptions:
    def __init__(self, observer: Observer, kinds: Kinds, makers: Makers) -> None:
        self._observer = observer
        self._kinds = kinds
        self._makers = makers
        self._numbers: dict[tuple[Estimator, ...], int] = {}

    def of(self, work: Work) -> tuple[Settings, frozenset[str]]:
        """The settings and the tags of a call that has ended."""
        settings: dict[str, Setting] = dict(self._observer.settings())
        settings[Fact.ESTIMATORS] = self._number_of((self._itself(work), *self._members(work)))
        settings[Fact.WORKERS] = work.workers
        if not work.kind.is_users:
            settings[Fact.PACKAGE] = work.kind.package
        if advice.JOBS in work.own_parameters:
            jobs = work.own_parameters[advice.JOBS]
            settings[advice.JOBS] = jobs if type(jobs) is int else "None"
        race = _race_in(work, settings[advice.OPENMP])
        return tuple((settings | race).items()), frozenset({Tag.RACING} if race else ())

    def _itself(self, work: Work) -> Estimator:
        made_at = work.stack if work.estimator is None else self._makers.line_of(work.estimator)
        seed = catalog.seed_of(work.kind.name, work.kind.package, work.own_parameters)
        return Estimator("", work.kind.name, made_at, seed, in_workers=False)

    def _members(self, work: Work) -> list[Estimator]:
        seeding = [""] if catalog.seeds_its_members(work.own_parameters) else []
        seeding += [f"{each.path}__" for each in work.parameters.members if catalog.seeds_its_members(each.parameters)]
        return [self._member(work, each, each.path.startswith(tuple(seeding))) for each in work.parameters.members]

    def _member(self, work: Work, member: Member, is_seeded_from_above: bool) -> Estimator:
        kind = self._kinds.of(member.estimator)
        seed = OwnSeed.GIVEN if is_seeded_from_above else catalog.seed_of(kind.name, kind.package, member.parameters)
        in_workers = work.workers > 1 and member.path != "cv"  # the outer splitter runs in this process
        return Estimator(member.path, kind.name, self._makers.line_of(member.estimator), seed, in_workers)

    def _number_of(self, estimators: tuple[Estimator, ...]) -> int:
        if estimators not in self._numbers:
            number = self._numbers[estimators] = len(self._numbers)
            self._observer.recorder.note(Estimators(number, list(estimators)))
        return self._numbers[estimators]


def _race_in(work: Work, openmp_threads: Setting) -> dict[str, Setting]:
    """The settings that describe a race, or none."""
    if work.kind.package != "sklearn":
        return {}
    if work.workers > 1 and catalog.adds_up_in_jobs(work.kind.name, work.method):
        return {Fact.THREADS: work.workers, Fact.THREADS_FROM: advice.JOBS}
    has_threads = isinstance(openmp_threads, int) and openmp_threads >= _FEWEST_RACING_THREADS
    if has_threads and catalog.adds_up_in_openmp(work.kind.name, work.method):
        return {Fact.THREADS: openmp_threads, Fact.THREADS_FROM: advice.OPENMP}
    return {}
