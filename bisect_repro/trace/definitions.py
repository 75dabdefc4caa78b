"""The metadata stream: one JSON line for each stack, group of settings, site and note."""

import io
import json
from collections import defaultdict
from functools import lru_cache
from typing import Any

from xxhash import xxh3_64_intdigest

from bisect_repro.trace import format1
from bisect_repro.trace.declaring import decode
from bisect_repro.trace.events import Frame, Holds, Kind, Note, Phase, Role, Settings, Site, Slot, Stack, bare_path
from bisect_repro.trace.resized import ResizedSites, checked_shape

MAX_LINE_BYTES = 2**26
MAX_NESTING = 32
MALFORMED = (ValueError, TypeError, LookupError, RecursionError, OverflowError)


def encode_line(*fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":"), default=str).encode() + b"\n"


def fingerprint(site: Site) -> int:
    """A digest of what must be equal for two events to be the same work. Where and how it ran is left out."""
    slots = [(slot.role.value, bare_path(slot.name), slot.dtype, slot.shape) for slot in site.slots]
    return xxh3_64_intdigest(ascii((str(site.op), bare_path(site.module), site.arguments, slots)).encode())


class Encoder:
    """Turns sites into lines, writing each stack and group of settings once."""

    _REMEMBERED = 20_000

    def __init__(self) -> None:
        self._known: dict[str, dict[Any, int]] = {"stack": {}, "settings": {}}
        self._counts = {"stack": 0, "settings": 0}

    def encode(self, site: Site) -> bytes:
        lines: list[bytes] = []
        fields = site._asdict() | {
            "stack": self._shared("stack", site.stack, lines),
            "settings": self._shared("settings", site.settings, lines),
            "tags": sorted(site.tags),
        }
        return b"".join([*lines, encode_line("site", fields)])

    def _shared(self, what: str, value: Stack | Settings, lines: list[bytes]) -> int:
        known = self._known[what]
        if value not in known:
            if len(known) >= self._REMEMBERED:
                known.clear()
            known[value] = self._counts[what]
            self._counts[what] += 1
            lines.append(encode_line(what, value))
        return known[value]


class Definitions:
    """The decoded stream. A malformed line raises one of `MALFORMED`. The notes stay JSON, for `Notes` to check."""

    def __init__(self, stream: bytes, version: int) -> None:
        self._is_format1 = version == 1
        self.sites: list[Site] = []
        self.resized = ResizedSites(self.sites)
        self.notes: dict[str, list[Any]] = defaultdict(list)
        self._stacks: list[Stack] = []
        self._settings: list[Settings] = []
        for line in io.BytesIO(stream):
            if len(line) > MAX_LINE_BYTES:
                raise ValueError(f"a line is longer than {MAX_LINE_BYTES // 2**20} MiB")
            self._add(*json.loads(line.decode("ascii")))

    def _add(self, what: str, value: Any) -> None:
        if what == "site":
            site = _checked(self._site(value))
            self.sites.append(format1.upgrade_site(site) if self._is_format1 else site)
        elif what == "resized":
            self.resized.add_line(value)
        elif what == "stack":
            self._stacks.append(decode(value, Stack, what))
        elif what == "settings":
            self._settings.append(decode(value, Settings, what))
        elif _is_shallow(value):
            self.notes[what].append(format1.upgrade_note(what, value) if self._is_format1 else value)
        else:
            raise ValueError(f"a line of {what[:40]!r} is malformed")

    def _site(self, fields: dict[str, Any]) -> Site:
        return Site(
            kind=Kind(fields["kind"]),
            op=str(fields["op"]),
            phase=Phase(fields["phase"]),
            slots=tuple(map(_decode_slot, fields["slots"])),
            stack=self._stacks[fields["stack"]],
            module=_text_or_none(fields["module"]),
            model=_text_or_none(fields["model"]),
            via=str(fields["via"]),
            arguments=_pairs(fields["arguments"]),
            settings=self._settings[fields["settings"]],
            tags=frozenset(map(str, fields["tags"])),
            derived=bool(fields["derived"]),
            library=decode_frame(fields.get("library")),
        )


def _is_shallow(value: Any, room: int = MAX_NESTING) -> bool:
    if not isinstance(value, list | dict):
        return True
    items = value.values() if isinstance(value, dict) else value
    return room > 0 and all(_is_shallow(item, room - 1) for item in items)


def _checked(site: Site) -> Site:
    roles = [slot.role for slot in site.slots]
    needed = {Kind.DRAW: Role.GENERATOR, Kind.ENTRY: Role.OUTPUT}.get(site.kind)
    if not site.op or (needed and needed not in roles):
        raise ValueError(f"a site of the kind {site.kind} lacks its op or an operand")
    return site


def decode_stack(frames: list[list[Any]]) -> Stack:
    return tuple(Frame(str(file), int(line), str(function), str(source)) for file, line, function, source in frames)


def decode_frame(frame: list[Any] | None) -> Frame | None:
    return None if frame is None else decode_stack([frame])[0]


def _decode_slot(fields: list[Any]) -> Slot:
    role, name, dtype, shape, strides, *rest = fields
    return _slot(role, name, dtype, tuple(shape), tuple(strides), *rest)


@lru_cache(maxsize=2**14, typed=True)  # the layers of a deep model repeat the same few
def _slot(
    role: str,
    name: str,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    device: str,
    note: str,
    holds: str,
    digest: str,
) -> Slot:
    sizes, steps = checked_shape(shape), tuple(map(int, strides))
    return Slot(Role(role), str(name), str(dtype), sizes, steps, str(device), Note(note), Holds(holds), str(digest))


def _pairs(pairs: list[list[Any]]) -> Settings:
    return tuple((str(name), str(value) if isinstance(value, list | dict) else value) for name, value in pairs)


def _text_or_none(value: object) -> str | None:
    return None if value is None else str(value)
