"""Which notes of a capture a baseline keeps, in a form that is the same whenever the run is."""

import json
from typing import Any

from bisect_repro.baselines.contents import Notes
from bisect_repro.baselines.portable import Portable
from bisect_repro.diagnosis.evidence.libraries import package_of
from bisect_repro.trace.declaring import DECLARED, Keeps
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.reader import Reader

RANDOM_HASH_SEED = "random"


class NoteKeeper:
    """Goes through the captures of one run, so that an id gets one number in all of them."""

    def __init__(self) -> None:
        self._processes: dict[object, int] = {}

    def notes_of(self, run: Reader, portable: Portable) -> Notes:
        names = sorted({name for name, _ in run.all_notes()} & DECLARED.keys())
        notes = {name: _kept(run, name) for name in names if DECLARED[name].baseline_keeps is not Keeps.NOTHING}
        notes["run"] = [self._run(run, portable)]
        notes["environment"] = [_environment(run)]
        notes["distributions"] = [_distributions(run)]
        notes["thread draw"] = _thread_draws(run)
        kept = {name: portable.note(items) for name, items in notes.items() if items}
        for name, items in kept.items():
            if DECLARED[name].baseline_keeps is Keeps.SORTED:
                items.sort(key=json.dumps)
        return kept

    def _run(self, run: Reader, portable: Portable) -> dict[str, Any]:
        process = self._processes.setdefault(run.run.get("process"), len(self._processes))
        return run.run | {"command": portable.command(run.command), "folder": "", "process": process}


def _kept(run: Reader, name: str) -> list[Any]:
    keeps = DECLARED[name].baseline_keeps
    if keeps is Keeps.MERGED:
        return [run.merged(name)]
    if keeps is Keeps.LAST:
        return run.notes(name)[-1:]
    return run.notes(name)


def _environment(run: Reader) -> dict[str, Any]:
    facts = dict(run.environment)
    facts.pop("git commit", None)  # committing the baseline would change it
    if "system" in facts:
        facts["system"] = str(facts["system"]).partition(" ")[0]  # without the release of its kernel
    if Fact.STRING_HASH in facts and not str(facts.get(Fact.HASH_SEED)).isdecimal():
        facts[Fact.STRING_HASH] = RANDOM_HASH_SEED
    return dict(sorted(facts.items()))


def _distributions(run: Reader) -> dict[str, Any]:
    """The versions of the imported packages.

    Around a block, the process has imported whatever the other tests need. Only the libraries in use count.
    """
    # A package whose name begins with an underscore is an installer's helper.
    imported = {name: version for name, version in sorted(run.merged("distributions").items()) if name[:1] != "_"}
    if run.from_start:
        return imported
    used = {package_of(site.library) for site in run.sites if site.library}
    used |= {str(dict(site.settings).get(Fact.PACKAGE)) for site in run.sites}
    return {package: version for package, version in imported.items() if package in used}


def _thread_draws(run: Reader) -> list[dict[str, Any]]:
    """The threads' draws in the order of their lines, with small numbers for the ids of threads and generators."""
    draws = sorted(run.notes("thread draw"), key=lambda draw: json.dumps([draw["stack"], draw["seed"]]))
    threads: dict[int, int] = {}
    streams: dict[int, int] = {}
    numbered = []
    for draw in draws:
        thread = threads.setdefault(draw["thread"], len(threads))
        stream = streams.setdefault(draw["stream"], len(streams))
        numbered.append(draw | {"thread": thread, "stream": stream})
    return numbered
