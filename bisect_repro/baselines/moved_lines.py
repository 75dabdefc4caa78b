"""Finds where each line of a baseline is today, so that a report names lines that the user can open."""

from collections.abc import Mapping
from dataclasses import replace
from difflib import SequenceMatcher, get_close_matches
from functools import cache

from bisect_repro.baselines.contents import Baseline, Part
from bisect_repro.baselines.distilling import Distilled
from bisect_repro.baselines.frames import changed_stack, with_frames_changed
from bisect_repro.baselines.sources import NO_CODE, Source
from bisect_repro.trace.declaring import DECLARED
from bisect_repro.trace.events import Frame
from bisect_repro.trace.notes import SourceNote
from bisect_repro.trace.secrets.harmless import hides_something

_SOURCE_NOTES = {name for name, kind in DECLARED.items() if issubclass(kind, SourceNote)}


class EditedFile:
    """How one file differs from the one that the baseline was recorded with."""

    def __init__(self, name: str, old_digests: list[int], source: Source) -> None:
        self.name = name
        self.source = source
        self.old_digests = old_digests
        old, new = _code_lines(old_digests), _code_lines(source.digests)
        self._new_line_of = _unmoved_lines(old, new)
        self._in_place = dict(self._new_line_of)
        self.gone = {line: digest for line, digest in old.items() if line not in self._new_line_of}
        kept = set(self._new_line_of.values())
        self.changed: list[Frame] = []
        for line in sorted(new.keys() - kept):
            moved_from = next((old_line for old_line, digest in self.gone.items() if digest == new[line]), None)
            if moved_from is None:
                self.changed.append(Frame(name, line, "", source.lines[line - 1]))
            else:
                self._new_line_of[moved_from] = line
                del self.gone[moved_from]

    def gone_around(self, line: int) -> list[int]:
        """The old lines that are gone from between the same two unmoved lines as one of today's."""
        before = max((old for old, new in self._in_place.items() if new < line), default=0)
        after = min((old for old, new in self._in_place.items() if new > line), default=len(self.old_digests) + 1)
        return [old for old in self.gone if before < old < after]

    def today(self, frame: Frame) -> Frame | None:
        """The same line or, if it was edited, the changed line that is most like it. None if it is gone."""
        line = self._new_line_of.get(frame.line)
        if line is not None:
            return Frame(self.name, line, frame.function, self.source.lines[line - 1])
        alike = get_close_matches(frame.source, [changed.source for changed in self.changed], n=1)
        candidates = [changed for changed in self.changed if changed.source in alike]
        if not candidates:
            return None
        nearest = min(candidates, key=lambda changed: abs(changed.line - frame.line))
        return nearest._replace(function=frame.function)


def _code_lines(digests: list[int]) -> dict[int, int]:
    return {line: digest for line, digest in enumerate(digests, 1) if digest != NO_CODE}


def _unmoved_lines(old: dict[int, int], new: dict[int, int]) -> dict[int, int]:
    """The new number of each line that a diff leaves in place."""
    old_lines, new_lines = list(old), list(new)
    matcher = SequenceMatcher(None, list(old.values()), list(new.values()), autojunk=False)
    return {
        old_lines[old_start + offset]: new_lines[new_start + offset]
        for old_start, new_start, size in matcher.get_matching_blocks()
        for offset in range(size)
    }


class Edits:
    """How the user's files differ from those that a baseline was recorded with."""

    def __init__(self, baseline: Baseline, run: Distilled) -> None:
        self._baseline = baseline
        self._run = run.baseline
        self.files = {
            old: EditedFile(new, baseline.line_digests[old], run.sources[new])
            for old, new in _names_today(baseline.line_digests, run.sources).items()
        }
        self._today = cache(self._find_today)

    def changed_lines(self, file: EditedFile) -> list[Frame]:
        """The lines of code that are new or edited."""
        if self._baseline.is_scrubbed_as_today:
            return file.changed
        # An older release scrubbed such a line in another way, so its digest cannot tell whether it was edited.
        return [line for line in file.changed if not hides_something(line.source)]

    def baseline_today(self) -> Baseline:
        """The baseline, as though it had been recorded with its lines where they are now."""
        return replace(self._baseline, parts=[self._part_today(part) for part in self._baseline.parts])

    def _part_today(self, part: Part) -> Part:
        sites = [site._replace(stack=changed_stack(site.stack, self._today)) for site in part.sites]
        notes = {name: items for name, items in part.notes.items() if name not in _SOURCE_NOTES}
        notes = with_frames_changed(notes, self._today)
        for counterpart in self._run.parts:
            if counterpart.label == part.label:
                notes |= {name: items for name, items in counterpart.notes.items() if name in _SOURCE_NOTES}
        return replace(part, sites=sites, notes=notes)

    def _find_today(self, frame: Frame) -> Frame:
        if frame.file not in self._baseline.line_digests:  # a library's, or a notebook's cell
            return frame
        found = self.files[frame.file].today(frame) if frame.file in self.files else None
        return found or frame._replace(file=f"{frame.file} (in the baseline)")


def _names_today(old: Mapping[str, list[int]], new: Mapping[str, Source]) -> dict[str, str]:
    """Each file's name today, by its name in the baseline.

    A file that was renamed, or is now named from another folder, is the new one that has most of its lines.
    """
    names = {name: name for name in old if name in new}
    for name in sorted(old.keys() - new.keys()):
        lines = set(old[name]) - {NO_CODE}
        shared = {other: len(lines.intersection(new[other].digests)) for other in sorted(new.keys() - old.keys())}
        best = max(shared, key=shared.__getitem__, default=None)
        if best is not None and 2 * shared[best] > len(lines):
            names[name] = best
    return names
