"""Writes a run as the new baseline, unless that would lose a file or store a run that can never pass."""

import os
from pathlib import Path

from bisect_repro.baselines import storage
from bisect_repro.baselines.comparing import compare_run, needs_unpacking
from bisect_repro.baselines.contents import Baseline, Part
from bisect_repro.baselines.distilling import Distilled
from bisect_repro.diagnosis.wording import count
from bisect_repro.errors import CaptureFileError, NotComparableError, RunError, UsageError
from bisect_repro.outputs import check_output
from bisect_repro.reports import phrases
from bisect_repro.reports.show.risks import surely_unseeded
from bisect_repro.trace.notes import OutputPlace
from bisect_repro.trace.output import Maker
from bisect_repro.trace.ranks import further_processes, rank_files
from bisect_repro.trace.reader import Reader

_LARGE = 10**6  # bytes


def earlier_baseline(path: Path) -> Baseline | None:
    """The baseline that an update would replace, if it can be read. Refuses to replace any other sort of file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: the folder {path.parent} cannot be made ({error.strerror}).") from error
    check_output(path)
    if not (path.exists() and os.path.getsize(path)):
        return None
    if not needs_unpacking(path):
        raise UsageError(f"{path} exists and is not a baseline, so it was left alone. Delete it, or name another file.")
    try:
        return storage.load(path)
    except CaptureFileError:
        return None  # recording it again is how a damaged one is mended


def update(path: Path, earlier: Baseline | None, run: Distilled) -> str:
    """Store the run, and return a sentence that says what was done."""
    _check_can_pass(path, run)
    if earlier and _still_holds(path, earlier, run):
        return f"{path} is unchanged."
    storage.save(run.baseline, path)
    size = os.path.getsize(path)
    steps = count(run.baseline.parts[0].note("end").get("step", 0), "step")
    done = f"wrote {path} ({size / 1e3:,.0f} kB, {steps})."
    if size > _LARGE:
        return f"{done} That is large to commit: train for fewer steps, or record fewer steps or a coarser level."
    return done


def check_is_seeded(path: Path, capture: Path) -> None:
    """Refuse a run that draws with no seed, since the next would draw other numbers."""
    first = rank_files(capture)
    for file in (file for files in (first, *further_processes(first)) for file in files.values()):
        with Reader(file) as run:
            risks = surely_unseeded(run)
        for risk in risks:
            raise RunError(
                f"{path} was not written, because {phrases.place(risk['stack'][0])} makes {risk['summary']}. "
                f"Seed it first: {' '.join(risk['fix'])}"
            )


def _check_can_pass(path: Path, run: Distilled) -> None:
    """Refuse a run that does not even agree with itself, because it was cut short or has results that were not seen."""
    report = compare_run(path, run.baseline, run, None)
    if report.exit_code:
        fields = report.to_dict()
        cut_short = [f"It was cut short: {part.note('end').get('reason')}." for part in _unfinished(run.baseline)]
        reasons = [entry["text"] for entry in fields["missing"]] or cut_short or fields["unobserved"]
        raise RunError(" ".join([f"{path} was not written, because not all of this run was seen.", *reasons]))


def _unfinished(baseline: Baseline) -> list[Part]:
    return [part for part in baseline.parts if part.note("end").get("reason")]


def _still_holds(path: Path, earlier: Baseline, run: Distilled) -> bool:
    """Whether the run differs from the earlier baseline at most in what no two runs share, such as a timer."""
    if len(earlier.parts) != len(run.baseline.parts) or earlier.line_values.keys() != run.baseline.line_values.keys():
        return False
    if run.baseline.rounding and not earlier.rounding:
        return False
    if not all(map(_is_same_work, earlier.parts, run.baseline.parts)):
        return False
    try:
        return compare_run(path, earlier, run, None).exit_code == 0
    except (CaptureFileError, NotComparableError):
        return False


def _is_same_work(earlier: Part, new: Part) -> bool:
    """Whether two parts have the same lines and events, recorded in the same way on the same sort of machine."""
    old_facts, new_facts = earlier.note("environment"), new.note("environment")
    # Which facts are noted depends on what else the process has imported.
    same_machine = all(old_facts[name] == new_facts[name] for name in old_facts.keys() & new_facts.keys())
    same_notes = all(earlier.note(name) == new.note(name) for name in ("run", "distributions"))
    same_notes &= _places_of_output(earlier) == _places_of_output(new)
    return same_machine and same_notes and (earlier.sites, earlier.events.sites) == (new.sites, new.events.sites)


def _places_of_output(part: Part) -> set[tuple[str, ...]]:
    """The user's own, with their wordings. What libraries print comes and goes."""
    places = (place for place in part.notes.get(OutputPlace.stored_name, []) if place["maker"] == Maker.USER)
    return {(place["identity"], *(tally["wording"] for tally in place["tallies"])) for place in places}
