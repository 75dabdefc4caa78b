"""The user's source files that a run went through, and what they become with some edits."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import libcst as cst

from bisect_repro.diagnosis import edits
from bisect_repro.diagnosis.edits import Edit
from bisect_repro.experiments.patching import ordering, pasting, pinning, seeding
from bisect_repro.experiments.patching.diffs import Diff, diff_of
from bisect_repro.experiments.patching.draft import Draft
from bisect_repro.plan import Line


class Sources:
    def __init__(self) -> None:
        self._paths: dict[str, Path] = {}  # by the name that frames give each
        self._contents: dict[Path, bytes | None] = {}  # as they were when a run first went through each
        self._reached: defaultdict[Path, set[int]] = defaultdict(set)
        self._drafts: dict[Path, Draft | None] = {}

    def learn(self, folder: str, lines: Iterable[Line]) -> None:
        """Take note of the lines that a run was seen to reach, and of their files. It started in `folder`."""
        for file, number in lines:
            if file not in self._paths:
                path = self._paths[file] = Path(folder, file).resolve()
                self._contents.setdefault(path, _contents_of(path))
            self._reached[self._paths[file]].add(number)

    def changed(self) -> list[Path]:
        """The Python files that are still there, with other contents."""
        python_files = (path for path in self._contents if path.suffix == ".py")
        return [path for path in python_files if _contents_of(path) not in (None, self._contents[path])]

    def diff(self, wanted: Sequence[Edit]) -> Diff:
        return diff_of({path: (self._contents[path] or b"", new) for path, new in self.edited(wanted).items()})

    def can_make(self, edit: Edit) -> bool:
        return bool(self.edited([edit]))

    def edited(self, wanted: Sequence[Edit]) -> dict[Path, bytes]:
        """The new contents of the files that change."""
        drafts = self._readable()
        try:
            for edit in wanted:
                if draft := drafts.get(self._paths.get(edit.line[0], Path())):
                    _plan(edit, draft, [other for other in drafts.values() if other is not draft])
            edited = {path: draft.edited() for path, draft in drafts.items() if draft.is_changed}
            return {path: contents for path, contents in edited.items() if contents != self._contents[path]}
        finally:
            for draft in drafts.values():
                draft.clear()

    def own_settings(self, statements: Sequence[str]) -> list[Line]:
        """The lines at which the script itself sets what these statements set, to something else."""
        drafts = self._readable()
        named = {name: drafts[path] for name, path in self._paths.items() if path in drafts}
        return [
            (name, draft.first_line(node))
            for name, draft in named.items()
            for statement in statements
            for node in pasting.own_settings(draft, statement)
        ]

    def may_repeat_its_numbers(self, line: Line) -> bool:
        """Whether a fixed seed at this line would be used again each time that the line runs."""
        file, number = line
        draft = self._readable().get(self._paths.get(file, Path()))
        return draft is not None and seeding.may_repeat_its_numbers(draft, number)

    def _readable(self) -> dict[Path, Draft]:
        for path, source in self._contents.items():
            if path not in self._drafts:
                self._drafts[path] = _parsed(source, self._reached[path]) if source else None
        return {path: draft for path, draft in self._drafts.items() if draft}


def _contents_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _parsed(source: bytes, reached: set[int]) -> Draft | None:
    """A file's syntax tree. None for what is no Python file, or would not be written back byte for byte."""
    with contextlib.suppress(SyntaxError, UnicodeError, RecursionError, cst.ParserSyntaxError):
        draft = Draft(source, reached)
        if draft.module.body and draft.module.bytes == source:
            return draft
    return None


def _plan(edit: Edit, draft: Draft, others: list[Draft]) -> None:
    match edit:
        case edits.AddCode():
            pasting.add_code(draft, edit, others)
        case edits.Isolate():
            pasting.isolate(draft, edit)
        case edits.RunBefore():
            pasting.run_before(draft, edit)
        case edits.MoveSeed():
            seeding.move_seed(draft, edit)
        case edits.FixSeed():
            seeding.fix_seed(draft, edit, others)
        case edits.PassArgument():
            seeding.pass_argument(draft, edit)
        case edits.CallEval():
            seeding.call_eval(draft, edit)
        case edits.PinResult():
            pinning.pin_result(draft, edit)
        case edits.SeedEnvironment():
            seeding.seed_environment(draft, edit, others)
        case edits.OwnGenerator():
            seeding.own_generator(draft, edit)
        case edits.SortListing():
            ordering.sort_listing(draft, edit)
        case edits.SortSet():
            ordering.sort_set(draft, edit)
        case edits.StableHash():
            ordering.stable_hash(draft, edit)
        case edits.KeepOrder():
            ordering.keep_order(draft, edit)
        case edits.AllocateZeros():
            ordering.allocate_zeros(draft, edit)
