"""Keeps a run's state at its checkpoint, and gives pieces of that to the run which resumes from it."""

import builtins
import contextlib
import io
import json
import pickle
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from bisect_repro.plan import PIN_STATE, StatePins
from bisect_repro.recording.hooking.signals import pass_on_if_theirs
from bisect_repro.recording.state.pieces import Piece
from bisect_repro.recording.statements.values import Digester, is_a_generator
from bisect_repro.trace.generator_names import NUMPY_GLOBAL, PYTHON_GLOBAL

if TYPE_CHECKING:
    from bisect_repro.startup.recording import Recording

# For each, its module and the functions that give and take its state.
_GLOBAL_GENERATORS = {
    PYTHON_GLOBAL: ("random", "getstate", "setstate"),
    NUMPY_GLOBAL: ("numpy.random", "get_state", "set_state"),
    "PyTorch's CPU generator": ("torch", "get_rng_state", "set_rng_state"),
    "PyTorch's CUDA generator": ("torch.cuda", "get_rng_state", "set_rng_state"),
}


class Kept(NamedTuple):
    digest: int
    shown: str
    data: bytes
    is_state: bool  # training has changed it. Anything else may be how the user tells the runs apart
    is_an_optimizer: bool  # which only another can take


class PinnedState:
    """What cannot be pickled or put back is left as it is. The runs then still differ, and nothing is proven."""

    def __init__(self, pins: StatePins, recording: "Recording") -> None:
        self._pins = pins
        self._context = recording.context
        self._recorder = recording.recorder
        self._at_first: dict[str, int] = {}  # the digest of each piece after the first step
        self._differing: dict[str, tuple[str, str]] = {}

    def install(self) -> None:
        snapshots = self._context.snapshots
        if not self._pins.is_resumed:
            self._recorder.steps.on_begin.append(self._step_began)
            snapshots.on_save.append(self._keep_if_due)
        elif self._pins.at_each_load:
            snapshots.on_load.append(self._restore)
        vars(builtins)[PIN_STATE] = self._restore_from_the_script

    def _file(self, kind: str) -> Path:
        return Path(self._pins.folder, f"{kind}-{self._recorder.training.find_rank()[0]}")

    def _step_began(self) -> None:
        if self._recorder.steps.number == 1:
            with self._quietly():
                self._at_first = {piece.path: self._digest(piece) for piece in self._pieces(sys._getframe())}
        self._keep_if_due(sys._getframe())  # for a rank that saves nothing. A save comes later, and replaces this

    def _keep_if_due(self, frame: FrameType) -> None:
        if self._recorder.steps.number != self._pins.step:
            return
        kept = {}
        with self._quietly():
            for piece in self._pieces(frame):
                digest = self._digest(piece)
                with self._quietly():
                    is_state = self._at_first and digest != self._at_first.get(piece.path)
                    if is_state or _is_a_setting(piece):
                        shown, data = self._context.snapshots.shown(piece.key, piece.value), _state_of(piece)
                        kept[piece.path] = Kept(
                            digest, shown, pickle.dumps(data), bool(is_state), _is_an_optimizer(piece.value)
                        )
            with io.BufferedWriter(io.FileIO(self._file("kept"), "w")) as file:  # `open` has a hook
                pickle.Pickler(file).dump(kept)

    def _restore_from_the_script(self) -> None:
        """A whole run that comes by at the right step, as before an evaluation, has the very state to compare with."""
        if not self._pins.is_resumed:
            if self._recorder.steps.number == self._pins.step:
                self._keep_if_due(sys._getframe())
                vars(builtins)[PIN_STATE] = lambda: None
        elif not self._recorder.steps.number:
            self._restore(sys._getframe())
            vars(builtins)[PIN_STATE] = lambda: None

    def _restore(self, frame: FrameType) -> None:
        snapshots, wanted, changes = self._context.snapshots, self._pins.paths, []
        with self._quietly():
            with io.BufferedReader(io.FileIO(self._file("kept"))) as file:
                kept = pickle.load(file)
            for piece in self._pieces(frame):
                theirs = kept.get(piece.path)
                if theirs is None or theirs.is_an_optimizer != _is_an_optimizer(piece.value):
                    continue
                is_wanted = (
                    (theirs.is_state or self._pins.with_settings) if wanted is None else _name_of(piece) in wanted
                )
                if is_wanted and theirs.digest != self._digest(piece):
                    changes.append((piece, theirs.data))
                    self._differing[_name_of(piece)] = theirs.shown, snapshots.shown(piece.key, piece.value)
            with io.FileIO(self._file("differing"), "w") as report:
                report.write(json.dumps(self._differing).encode())
        listeners, snapshots.on_load = snapshots.on_load, []  # to put a piece back is a load too
        for piece, data in changes:
            try:
                _put_back(piece, pickle.loads(data))
            except Exception as error:
                pass_on_if_theirs(error)
        snapshots.on_load = listeners

    def _pieces(self, frame: FrameType) -> Iterator[Piece]:
        yield from self._context.snapshots.pieces.in_scope(frame, is_whole=_is_an_optimizer)
        for name, (module, *_) in _GLOBAL_GENERATORS.items():
            generator: Any = sys.modules.get(module)
            if generator and getattr(generator, "is_initialized", lambda: True)():
                yield Piece(name, generator, None, name, frame)

    def _digest(self, piece: Piece) -> int:
        adapters = [each for each in self._context.adapters if hasattr(each, "result_reading")]
        with self._quietly():
            state = _state_of(piece)
            if is_a_generator(type(state)):
                state = pickle.dumps(state)
            return Digester(adapters, lambda _: False, scale=1, started=float("inf")).value(state, state).digest
        return 0

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        try:
            with self._context.generators.pausing():
                yield
        except Exception as error:
            pass_on_if_theirs(error)


def _name_of(piece: Piece) -> str:
    """A model's weights are tried together, and so are its buffers, since each takes runs of its own."""
    if not piece.is_registered:
        return piece.path
    is_a_weight = getattr(piece.value, "requires_grad", False) is True
    return f"the {'weights' if is_a_weight else 'buffers'} in `{piece.variable}`"


def _is_a_setting(piece: Piece) -> bool:
    is_an_attribute = piece.holder is not None and not isinstance(piece.holder, dict | list | tuple | Namespace)
    return is_an_attribute and type(piece.value) in (bool, int, float)


def _is_an_optimizer(value: Any) -> bool:
    """Its state is keyed by the very weights, which a copy would not be."""
    return any(kind.__module__ == "torch.optim.optimizer" for kind in type(value).__mro__)


def _state_of(piece: Piece) -> Any:
    if piece.path in _GLOBAL_GENERATORS:
        return getattr(piece.value, _GLOBAL_GENERATORS[piece.path][1])()
    return piece.value.state_dict() if _is_an_optimizer(piece.value) else piece.value


def _put_back(piece: Piece, state: Any) -> None:
    """In place wherever something else may refer to the same object."""
    value, torch = piece.value, sys.modules.get("torch")
    if piece.path in _GLOBAL_GENERATORS:
        getattr(value, _GLOBAL_GENERATORS[piece.path][2])(state)
    elif _is_an_optimizer(value):
        value.load_state_dict(state)
        weights = [weight for group in value.param_groups for weight in group["params"]]
        for place, own in state["state"].items():  # a load gives each tensor its weight's dtype
            value.state[weights[place]] = own
    elif is_a_generator(type(value)):
        _set_generator(value, state)
    elif piece.is_registered and torch and torch.is_tensor(value) and value.shape == state.shape:
        value.detach().copy_(state.detach())
    elif type(value) is list and type(state) is list:
        value[:] = state
    elif isinstance(piece.holder, dict | list):
        piece.holder[piece.key] = state
    else:
        object.__setattr__(piece.holder, piece.key, state)


def _set_generator(generator: Any, like: Any) -> None:
    if hasattr(like, "bit_generator"):
        generator.bit_generator.state = like.bit_generator.state
    elif hasattr(like, "get_state"):
        generator.set_state(like.get_state())
    else:
        generator.setstate(like.getstate())
