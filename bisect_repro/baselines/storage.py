"""A baseline as bytes: one line of JSON, and then columns of numbers in a form that compresses well."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from bisect_repro.baselines.contents import Baseline, Events, Part
from bisect_repro.baselines.summaries import WIDTH
from bisect_repro.errors import CaptureFileError
from bisect_repro.trace import baseline_file
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.declaring import DECLARED, Keeps
from bisect_repro.trace.definitions import decode_frame, decode_stack
from bisect_repro.trace.events import NO_EVENT, Holds, Kind, Note, Phase, Role, Site, Slot
from bisect_repro.trace.noted import Notes
from bisect_repro.trace.secrets.scrubber import SecretScrubber

VERSION = 1
_LABEL = re.compile(r"(\.rank[0-9]+)?(\.(process|thread)[0-9]+)?")
_MALFORMED = (
    msgspec.ValidationError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
)


def save(baseline: Baseline, path: Path) -> None:
    baseline_file.write_contents(path, encode(baseline))


def load(path: Path) -> Baseline:
    contents = io.BytesIO(baseline_file.read_contents(path))
    try:
        header = json.loads(contents.readline())
        if header["version"] > VERSION:
            raise CaptureFileError(f"{path} was written by a newer bisect-repro. Upgrade bisect-repro.")
        if not header["parts"]:
            raise ValueError("its header is malformed")
        line_digests = msgspec.convert(header["lines"], dict[str, list[int]])
        line_values = msgspec.convert(header.get("values", {}), dict[str, dict[int, list[str]]], str_keys=True)
        return Baseline([_decode_part(fields, contents) for fields in header["parts"]], line_digests, line_values)
    except _MALFORMED as error:
        raise baseline_file.damaged(path, f"it cannot be decoded ({str(error)[:200]})") from error


def encode(baseline: Baseline) -> bytes:
    header = {
        "version": VERSION,
        "parts": list(map(_header_of, baseline.parts)),
        "lines": baseline.line_digests,
        "values": baseline.line_values,
    }
    columns = (column for part in baseline.parts for column in _columns_of(part))
    return b"".join([json.dumps(header, separators=(",", ":")).encode(), b"\n", *map(_by_significance, columns)])


def _header_of(part: Part) -> dict[str, Any]:
    return {
        "label": part.label,
        "sites": [site._asdict() | {"tags": sorted(site.tags)} for site in part.sites],
        "notes": part.notes,
        "steps": part.step_ends,
        "counts updates": part.counts_updates,
        "summaries": len(part.events.summaries),
    }


def _columns_of(part: Part) -> Iterator[Array]:
    """A part's events as columns. References are written as distances back, which are the same in every step."""
    events = part.events
    distances, new_digests = _without_repeats(events.digests)
    yield np.array(events.sites, "<u4")
    yield _distances(np.arange(len(events.sites)), events.links)
    yield _distances(_event_of_each_operand(part.sites, events.sites), events.sources)
    yield np.array(distances, "<u4")
    yield np.array(new_digests, "<u8")
    yield np.diff(list(events.summaries), prepend=0).astype("<u4")
    yield np.array(list(events.summaries.values()), "<f8").reshape(-1)


def _decode_part(fields: dict[str, Any], contents: io.BytesIO) -> Part:
    if not _LABEL.fullmatch(fields["label"]):  # it becomes part of a file's name
        raise ValueError("a process has a malformed label")
    _check_notes(fields["notes"])
    sites = list(map(_decode_site, fields["sites"]))
    # An older release left more in the clear.
    sites, notes = SecretScrubber().capture(sites, fields["notes"])
    step_ends = [(int(step), int(end)) for step, end in fields["steps"]]
    count = step_ends[-1][1] if step_ends else 0
    events = _decode_events(contents, sites, count, fields["summaries"])
    return Part(fields["label"], sites, notes, step_ends, bool(fields["counts updates"]), events)


def _check_notes(stored: object) -> None:
    notes = msgspec.convert(stored, dict[str, list[Any]])
    Notes(notes)  # which refuses any that does not fit its declaration
    for name in notes.keys() & DECLARED.keys():
        if DECLARED[name].baseline_keeps is Keeps.MERGED and len(notes[name]) != 1:
            raise ValueError(f"its notes of {name!r} are malformed")


def _decode_events(contents: io.BytesIO, sites: list[Site], count: int, summary_count: int) -> Events:
    event_sites = _read(contents, count, "<u4").tolist()
    links = _references(np.arange(count), _read(contents, count, "<u4"))
    owners = _event_of_each_operand(sites, event_sites)
    sources = _references(owners, _read(contents, len(owners), "<u4"))
    distances = _read(contents, len(owners), "<u4").tolist()
    digests = _with_repeats(distances, _read(contents, distances.count(0), "<u8").tolist())
    summarised = itertools.accumulate(_read(contents, summary_count, "<u4").tolist())
    summaries = _read(contents, summary_count * WIDTH, "<f8").reshape(-1, WIDTH)
    return Events(event_sites, links, digests, sources, dict(zip(summarised, summaries, strict=True)))


def _decode_site(fields: dict[str, Any]) -> Site:
    return Site(
        kind=Kind(fields["kind"]),
        op=str(fields["op"]),
        phase=Phase(fields["phase"]),
        slots=tuple(_decode_slot(Slot(*slot)) for slot in fields["slots"]),
        stack=decode_stack(fields["stack"]),
        module=fields["module"] and str(fields["module"]),
        model=fields["model"] and str(fields["model"]),
        via=str(fields["via"]),
        arguments=tuple((name, value) for name, value in fields["arguments"]),
        settings=tuple((name, value) for name, value in fields["settings"]),
        tags=frozenset(map(str, fields["tags"])),
        derived=bool(fields["derived"]),
        library=decode_frame(fields["library"]),
    )


def _decode_slot(slot: Slot) -> Slot:
    return slot._replace(
        role=Role(slot.role),
        name=str(slot.name),
        shape=tuple(slot.shape),
        strides=tuple(slot.strides),
        note=Note(slot.note),
        holds=Holds(slot.holds),
    )


def _event_of_each_operand(sites: list[Site], event_sites: list[int]) -> Array:
    counts = np.array([len(sites[site].slots) for site in event_sites], np.intp)
    return np.repeat(np.arange(len(event_sites)), counts)


def _distances(events: Array, references: list[int]) -> Array:
    earlier = np.array(references, np.int64)
    return np.where(earlier == NO_EVENT, 0, events - earlier).astype("<u4")


def _references(events: Array, distances: Array) -> list[int]:
    return list(np.where(distances == 0, NO_EVENT, events - distances).tolist())


def _without_repeats(digests: list[int]) -> tuple[list[int], list[int]]:
    """For each digest, how far back it last stood, or 0 if it is new; and the new ones."""
    last_place: dict[int, int] = {}
    distances = []
    for place, digest in enumerate(digests):
        distances.append(place - last_place.get(digest, place))
        last_place[digest] = place
    return distances, list(last_place)


def _with_repeats(distances: list[int], new_digests: list[int]) -> list[int]:
    new = iter(new_digests)
    digests: list[int] = []
    for distance in distances:
        digests.append(digests[-distance] if distance else next(new))
    return digests


def _by_significance(column: Array) -> bytes:
    """Every number's first byte, then every second byte, and so on. The zeros then stand together."""
    return column.view(np.uint8).reshape(-1, column.itemsize).T.tobytes()


def _read(contents: io.BytesIO, count: int, dtype: str) -> Array:
    size = np.dtype(dtype).itemsize
    planes = np.frombuffer(contents.read(count * size), np.uint8).reshape(size, count)
    return planes.T.copy().view(dtype).reshape(count)
