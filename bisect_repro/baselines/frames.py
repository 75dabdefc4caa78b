"""Changes every frame of a stack or a note, wherever it stands."""

from collections.abc import Callable, Iterable
from typing import Any

from bisect_repro.trace.events import Frame, Stack, is_frame

Change = Callable[[Frame], Frame | None]  # None takes the frame out of its stack


def changed_stack(stack: Iterable[Frame], change: Change) -> Stack:
    return tuple(filter(None, map(change, stack)))


def with_frames_changed(note: Any, change: Change) -> Any:
    """A copy of a note's JSON, in which a frame is a list of a file, a line, a function and the line's text."""
    if isinstance(note, dict):
        return {name: with_frames_changed(item, change) for name, item in note.items()}
    if not isinstance(note, list):
        return note
    if is_frame(note):
        return list(change(Frame(*note)) or note)
    if all(map(is_frame, note)):
        return [list(frame) for frame in changed_stack(map(Frame._make, note), change)]
    return [with_frames_changed(item, change) for item in note]
