"""The lines that say how a run was set: its generators and its settings."""

from xxhash import xxh3_64_intdigest

from bisect_repro.plan import SEED_REQUEST
from bisect_repro.recording.advice import influence
from bisect_repro.recording.core.recorder import Reading, Recorder
from bisect_repro.stream import lines
from bisect_repro.stream.fields import LineError
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import NO_EVENT, Kind, Role, Setting, Settings, Site, Slot, Tag
from bisect_repro.trace.notes import AdviceNote, Environment, FirstState, Recipe

MAX_NAMES = 256
_TAGS = frozenset({Tag.RANDOM, Tag.SNAPSHOT})


class Facts:
    def __init__(self, recorder: Recorder) -> None:
        self.settings: Settings = ()
        self._recorder = recorder
        self._generators: dict[str, tuple[int, int]] = {}  # the state, and the last event
        self._values: dict[str, Setting] = {}

    def generator(self, line: lines.Generator) -> None:
        name, stack = line.name, line.frames()
        state = xxh3_64_intdigest(str(line.state).encode())
        if name not in self._generators:
            self._meet(name, state, line.fix, line.seedable)
            return
        before, event = self._generators[name]
        if state != before and self._recorder.active:
            site = Site(Kind.DRAW, "draws", self._recorder.phase, stack=stack, tags=_TAGS)
            event = self._recorder.emit(site, [Reading(Slot(Role.GENERATOR, name), state, event)])
        self._generators[name] = state, event

    def _meet(self, name: str, state: int, fix: str, seedable: bool) -> None:
        _check_room(len(self._generators), "generators")
        self._generators[name] = state, NO_EVENT
        # A note and not an event: a generator that is unseeded and never used makes no difference.
        self._recorder.note(FirstState(name, state))
        fixes = {
            Topic.SEED.about(name): fix.splitlines()[-1:] or [f"Give {name} the same seed in both runs."],
            Topic.RESTORE.about(name): [f"Save the state of {name} in the checkpoint, and restore it."],
        }
        seeds = {name: Recipe(module=SEED_REQUEST + name, paste=fix)} if seedable and fix.strip() else {}
        self._recorder.note(AdviceNote(fixes=fixes, seeds=seeds))

    def setting(self, line: lines.Setting) -> None:
        if line.name not in self._values:
            _check_room(len(self._values), "settings")
            self._recorder.note(Environment({line.name: line.value}))
            if line.cause != "none":
                self._recorder.note(AdviceNote(influences=[influence(line.name, line.cause, line.fix)]))
        self._values[line.name] = line.value
        self.settings = tuple(sorted(self._values.items(), key=lambda item: item[0]))


def _check_room(known: int, what: str) -> None:
    if known >= MAX_NAMES:
        raise LineError(f"a stream can have at most {MAX_NAMES} {what}")
