"""A change that may remove a cause, as data: what to set and where, how to tell that it worked, and the edit."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.edits import Edit, PinResult, RunBefore
from bisect_repro.plan import Clock, Line, Snippet, Source, UndoneCall
from bisect_repro.trace.events import Kind, Setting, Stack
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.notes import Recipe
from bisect_repro.trace.reader import Reader


class Paste(NamedTuple):
    """Code to run at the top of the script or, if its snippet repeats, in place of the script's own setting."""

    snippet: Snippet
    narrowing: Snippet | None = None  # runs in experiments only, so that the code cannot hide another cause

    @property
    def statements(self) -> list[str]:
        return [line for line in self.snippet.code.splitlines() if not line.startswith("import ")]


class Variable(NamedTuple):
    """An environment variable to start the program with."""

    name: str
    value: str


@dataclass(frozen=True)
class SeedAt:
    """A fixed seed for the generators that one line makes or seeds."""

    line: Line
    argument_of: str = ""  # what takes the seed as its `random_state`, if anything does
    advice: str = ""  # if the line itself takes no seed


@dataclass(frozen=True)
class ZerosAt:
    """Zeros in the memory that one line allocates."""

    line: Line


@dataclass(frozen=True)
class ExtremesAt:
    """Low or high numbers from the draws on some lines. It provokes a difference, and is never advised."""

    low: tuple[Line, ...] = ()
    high: tuple[Line, ...] = ()


@dataclass(frozen=True)
class Garbage:
    """Other bytes in all new memory. It provokes a difference, and is never advised."""


@dataclass(frozen=True)
class SteadyClock:
    """The same times in every run's Python. It is never advised."""

    clock: Clock


@dataclass(frozen=True)
class PinnedResult:
    """A statement gives the same result in every run. That proves its line, and mends nothing."""

    edit: PinResult


@dataclass(frozen=True)
class PinnedState:
    """A resumed run gets pieces of the state that the whole run had at that step. That proves them lost."""

    step: int
    paths: tuple[str, ...] | None  # None for all that differ
    edit: RunBefore | None  # that asks for them after the load. With none, they are given at each load
    with_settings: bool = False  # also the numbers in objects that training does not change


@dataclass(frozen=True)
class Grafted:
    """Layers get another run's tensors in place of their own. That shows which of them add an error."""

    folder: str


@dataclass(frozen=True)
class FewerBits:
    """The model computes with a bit less than its types have. That shows what rounding alone does."""

    most: int


@dataclass(frozen=True)
class PinnedSource:
    """The system gives every run the same values, native code included. That proves a cause, and mends nothing."""

    source: Source


@dataclass(frozen=True)
class Rewrite:
    """An edit that is tried by running an edited copy of the source."""

    edit: Edit
    advice: str  # the same for a person to do
    narrowing: Snippet | None = None  # as in `Paste`


@dataclass(frozen=True)
class StartClean:
    """The files that an earlier run left are not there. Every experiment starts like that anyway."""

    advice: str


class SettingIs(NamedTuple):
    """The op at fault ran with this setting."""

    fact: str
    value: Setting

    def shows_in(self, a: Reader, b: Reader, op: str, stack: Stack) -> bool:
        same_place = [each for each in (*a.sites, *b.sites) if (each.op, each.stack) == (op, stack)]
        return all(dict(each.settings).get(self.fact, self.value) == self.value for each in same_place)


class RunsShare(NamedTuple):
    """Both runs have the same value of this fact about their environment."""

    fact: str

    def shows_in(self, a: Reader, b: Reader, op: str, stack: Stack) -> bool:
        return a.environment.get(self.fact) == b.environment.get(self.fact)


class Shows(NamedTuple):
    """What has been learnt if a remedy that no rule proposed removes a difference."""

    summary: str
    origin: Stack = ()
    cost: str = ""  # a sentence on what the user gives up for it


Fix = Paste | Variable | SeedAt | ZerosAt | Rewrite | StartClean | UndoneCall
Change = Fix | ExtremesAt | Garbage | SteadyClock | PinnedResult | PinnedSource | PinnedState | Grafted | FewerBits


@dataclass(frozen=True)
class Remedy:
    cause: Cause
    name: str
    change: Change
    effect: SettingIs | RunsShare | None = None  # None where only the comparison of the runs can show it
    written_as: Edit | None = field(default=None, compare=False)  # a better edit than the one that `change` suggests
    shows: Shows | None = field(default=None, compare=False)
    in_own_words: str = field(default="", compare=False)  # the framework's way to do the same
    stands_for: "Remedy | None" = field(default=None, compare=False)  # the one of which it is the edit for a patch

    @property
    def is_a_fix(self) -> bool:
        """Whether the user can apply it, as opposed to a change that only an experiment can make."""
        return isinstance(self.change, Fix)

    @property
    def by_hand(self) -> "Remedy":
        """As a user who takes no patch would apply it."""
        return self.stands_for or self

    def held(self) -> "Remedy":
        """The same code, run again at each step, for a script that makes the opposite setting itself."""
        assert isinstance(self.change, Paste)
        repeated = self.change._replace(snippet=self.change.snippet._replace(repeat=True))
        return replace(self, name=f"{self.name}, set again at each step", change=repeated)

    def edit(self) -> str | None:
        """What the user must change in the script, if the remedy cannot be applied from its top or from outside."""
        if self.in_own_words:
            return self.in_own_words
        match self.change:
            case Rewrite(_, advice) | StartClean(advice):
                return advice
            case SeedAt(_, _, advice) if advice:
                return advice
            case SeedAt((file, line), name) if name:
                return f"Pass random_state=0 to {name} at {file}:{line}."
            case SeedAt((file, line)):
                return f"Pass a fixed seed at {file}:{line}."
            case ZerosAt((file, line)):
                return f"Fill the memory allocated at {file}:{line}, for example with zeros."
            case UndoneCall((file, line), attribute):
                what = f"`{attribute}`" if attribute else "the model's buffers and attributes"
                return (
                    f"Save {what} before the call at {file}:{line} and restore after it, or call a copy of the model."
                )
            case Paste(snippet) if snippet.repeat:
                return f"Replace the script's own setting with: {'; '.join(self.change.statements)}"
        return None

    def advice(self) -> list[str]:
        """The remedy as the fix of a finding."""
        if edit := self.edit():
            return [edit]
        if isinstance(self.change, Variable):
            return [f"Start the program with {self.change.name}={self.change.value}."]
        assert isinstance(self.change, Paste)
        return self.change.statements


FIXED_HASH_SEED = Remedy(
    Cause.HASH_ORDER, "a fixed string hash seed", Variable(Fact.HASH_SEED, "0"), RunsShare(Fact.STRING_HASH)
)


def from_recipe(cause: Cause, recipe: Recipe) -> Remedy:
    if recipe.variable:
        return Remedy(cause, recipe.name, Variable(*recipe.variable))
    narrowing = Snippet(recipe.module, recipe.narrowing) if recipe.narrowing else None
    effect = SettingIs(*recipe.sets) if recipe.sets else None
    return Remedy(cause, recipe.name, Paste(Snippet(recipe.module, recipe.paste), narrowing), effect)


def global_seed(recipe: Recipe) -> Remedy:
    """A seed for a global generator, named by the line that sets it."""
    last_line = recipe.paste.rstrip().rpartition("\n")[2]
    return from_recipe(Cause.RNG, structs.replace(recipe, name=last_line))


def undone_call(other: Reader, call: Stack, attribute: str | None = None, in_own_words: str = "") -> tuple[Remedy, ...]:
    """The remedy for a model call that leaves state behind, if it comes from a line that the other run lacks."""
    shared = {frame[:2] for site in other.sites if site.kind is Kind.INPUT for frame in site.stack}
    for file, line in (frame[:2] for frame in call if frame[:2] not in shared):
        name = f"{attribute or 'the state'} put back after the call at {file}:{line}"
        return (Remedy(Cause.STATE_REUSE, name, UndoneCall((file, line), attribute), in_own_words=in_own_words),)
    return ()


def with_fewer_bits(most: int) -> Remedy:
    return Remedy(Cause.PRECISION, "fewer bits", FewerBits(most))


def rewrite(cause: Cause, name: str, edit: Edit, advice: str) -> Remedy:
    return Remedy(cause, name, Rewrite(edit, advice))
