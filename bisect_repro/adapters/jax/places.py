"""Where in the model and in the user's code a piece of work belongs."""

import os
import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from bisect_repro.adapters.jax import private
from bisect_repro.recording.core.stacks import Owner, Stacks
from bisect_repro.trace.events import Frame, Phase, Stack

_LAYER_SCOPE = re.compile(r"[\w.]+")  # einsum names a scope after its subscripts
_MAX_DEPTH = 32


class Place(NamedTuple):
    phase: Phase | None = None
    scopes: tuple[str, ...] = ()
    stack: Stack = ()
    differentiated: bool = False
    recomputed: bool = False  # a forward op that runs again in the backward pass
    applies_update: bool = False
    by_keras: bool = False  # whose own adapter records it
    library: Frame | None = None

    @property
    def model(self) -> str | None:
        return _path(self.scopes)[0]

    @property
    def layers(self) -> tuple[str, ...]:
        """The path of each enclosing layer, outermost first. The model itself is ""."""
        return _path(self.scopes)[1]

    @property
    def module(self) -> str | None:
        layers = _path(self.scopes)[1]
        return layers[-1] if layers else None


@lru_cache(maxsize=4096)
def _path(scopes: tuple[str, ...]) -> tuple[str | None, tuple[str, ...]]:
    """Flax opens a scope for each method call: the outermost has the class's name, and the others a layer's."""
    names: list[str] = []
    in_method = False
    for scope in filter(_LAYER_SCOPE.fullmatch, scopes):
        name, _, method = scope.partition(".")
        if not ((method or in_method) and names[-1:] == [name]):  # else one of its methods has called another
            names.append(name)
        in_method = bool(method)
    root = next((depth for depth, name in enumerate(names) if name[:1].isupper()), None)
    inner = names if root is None else names[root + 1 :]
    paths = [".".join(inner[: depth + 1]) for depth in range(len(inner))]
    return (None, tuple(paths)) if root is None else (names[root], ("", *paths))


@lru_cache(maxsize=4096)
def within(outer: Place, name_stack: Any) -> Place:
    """The place of work that has this name stack, inside work at another place."""
    scopes, transformations = private.split_name_stack(name_stack)
    recomputed = outer.recomputed or private.RECOMPUTATION_SCOPE in scopes
    scopes = _without_repeat([scope for scope in scopes if scope != private.RECOMPUTATION_SCOPE], transformations)
    differentiated = outer.differentiated or "jvp" in transformations
    phase = outer.phase
    if "transpose" in transformations:
        phase = Phase.BACKWARD
    elif phase is None and (differentiated or _path(tuple(scopes))[0]):
        phase = Phase.FORWARD
    return Place(phase, (*outer.scopes, *scopes), outer.stack, differentiated, recomputed, outer.applies_update)


def _without_repeat(scopes: list[str], transformations: list[str]) -> list[str]:
    """The backward rule of `remat` or `custom_vjp` gives its scopes twice over."""
    half = len(scopes) // 2
    return scopes[:half] if "transpose" in transformations and scopes[:half] == scopes[half:] else scopes


def of_equation(equation: Any, outer: Place, stacks: Stacks) -> Place:
    """An equation's own frames end where the function that holds it, such as a loop's body, was entered."""
    place, frames = within(outer, equation.source_info.name_stack), private.frames_of(equation)
    own = tuple(
        stacks.frame(code.co_filename, private.line_of(code, instruction), code.co_name)
        for code, instruction in frames
        if stacks.owner(code.co_filename) is Owner.USER and code.co_filename != "<string>"
    )
    # What a transformation adds to a body has the frames of the whole loop or call.
    stack = outer.stack if own == outer.stack[: len(own)] else (*own, *outer.stack)
    return _by_library(place._replace(stack=stack[:_MAX_DEPTH]), [code for code, _ in frames])


def _by_library(place: Place, codes: list[CodeType]) -> Place:
    if any(code.co_name == "init_with_output" and library_of(code.co_filename) == "flax" for code in codes):
        return place._replace(phase=Phase.SETUP)
    optimizing = [code for code in codes if library_of(code.co_filename) == "optax"]
    if optimizing and place.phase in (None, Phase.OPTIMIZER):
        applies = place.applies_update or any(code.co_name == "apply_updates" for code in optimizing)
        return place._replace(phase=Phase.OPTIMIZER, applies_update=applies)
    return place


def library_files(frame: FrameType | None, stacks: Stacks) -> Iterable[str]:
    """The files of the frames between an op and the user's nearest line."""
    while frame is not None and stacks.owner(frame.f_code.co_filename) is not Owner.USER:
        yield frame.f_code.co_filename
        frame = frame.f_back


@lru_cache(maxsize=4096)
def library_of(file: str) -> str:
    """By the package's own folder, since an environment or a project may have the same name."""
    for name in ("flax", "keras", "optax"):
        for folder in getattr(sys.modules.get(name), "__path__", ()):
            if file.startswith(folder + os.sep):
                is_loss = name == "optax" and file.startswith(os.path.join(folder, "losses"))
                return "" if is_loss else name
    return ""
