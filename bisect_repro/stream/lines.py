"""The fields of each type of line. docs/languages.md is the specification."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from bisect_repro.stream.fields import MAX_ENTRIES, Count, Flag, Name, Plain, Text, list_of, object_of, read
from bisect_repro.trace.events import Frame, Phase, Stack

MAX_FRAMES = 64

_Input = Annotated[Plain | list[Any] | dict[Any, Any], Meta(description="a tensor, a number or a string")]


class Start(Struct):
    version: Count
    command: Annotated[list[Text], list_of(MAX_ENTRIES)] = []
    folder: Text = ""


class _Frame(Struct):
    file: Name
    line: Count
    function: Text = ""
    source: Text = ""


class _Located(Struct, kw_only=True):
    stack: Annotated[list[Any], list_of(MAX_FRAMES)] = []

    def frames(self) -> Stack:
        frames = (read(_Frame, frame, "a frame of stack") for frame in self.stack)
        return tuple(Frame(frame.file, int(frame.line), frame.function, frame.source) for frame in frames)


class WithTensors(_Located, kw_only=True):
    value: Any = None
    values: Annotated[dict[Text, Any], object_of(MAX_ENTRIES)] | None = None


class Data(WithTensors):
    name: Name


class Record(WithTensors):
    name: Name
    inputs: Annotated[dict[Text, _Input], object_of(MAX_ENTRIES)] = {}
    phase: Phase = Phase.FORWARD


class LayerGradient(WithTensors):
    name: Text
    op: Text = "layer"


class Layer(LayerGradient):
    inputs: Annotated[dict[Text, _Input], object_of(MAX_ENTRIES)] = {}


class Look(WithTensors):
    name: Text = ""


class Config(_Located):
    values: Annotated[dict[Text, Plain], object_of(MAX_ENTRIES)]


class Generator(_Located):
    name: Name
    state: Plain
    fix: Text = ""
    seedable: Flag = False


class Setting(Struct):
    name: Name
    value: Plain
    cause: Literal["threads", "platform", "precision", "kernel-choice", "none"] = "none"
    fix: Text = ""


class BlindSpot(Struct):
    text: Name


class End(Struct):
    error: Text = ""
