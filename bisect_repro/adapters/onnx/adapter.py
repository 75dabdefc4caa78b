"""Records each call of an ONNX Runtime session as a call of a model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnxruntime
from msgspec import structs

from bisect_repro.adapters.onnx import private
from bisect_repro.adapters.onnx.graphs import ops_on_integers
from bisect_repro.adapters.onnx.shadow import Shadow
from bisect_repro.recording.advice import influence
from bisect_repro.recording.context import Context
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.hooking.hooks import Hooks
from bisect_repro.recording.objects.named import array_reading
from bisect_repro.trace.events import Kind, Phase, Role, Setting, Settings, Site, Tag
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.notes import AdviceNote

_NAME = "InferenceSession"
_PROVIDERS, _OPTIMISATION, _THREADS = "execution providers", "graph_optimization_level", "intra_op_num_threads"
_EXPORTED = frozenset({Tag.EXPORTED})
_ADVICE = AdviceNote(
    looks_inside=True,
    influences=[
        influence(_PROVIDERS, "kernel-choice", "Give both sessions the same providers.", [Tag.EXPORTED]),
        influence(_OPTIMISATION, "kernel-choice", f"Give both sessions the same {_OPTIMISATION}.", [Tag.EXPORTED]),
        influence(_THREADS, "threads", f"Give both sessions the same {_THREADS}.", [Tag.EXPORTED]),
    ],
)


@dataclass
class Known:
    """What is kept of one session."""

    label: str
    quantised: str
    shadow: Shadow | None = None
    can_be_shadowed: bool = True


class FrameworkAdapter(Hooks):
    advice = _ADVICE
    works_on_numpy = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sessions: WeakKeyDictionary[Any, Known] = WeakKeyDictionary()
        self._labels = 0
        self._is_the_model: bool | None = None  # no other framework had run one before the first call

    def describe(self) -> dict[str, Setting]:
        return {"onnxruntime": onnxruntime.__version__}

    def attach(self) -> None:
        session = onnxruntime.InferenceSession.__base__
        self.wrap(session, "run", self._run)
        self.wrap(session, "run_with_ort_values", self._run_with_ort_values)
        self.wrap(session, "run_with_iobinding", self._run_with_iobinding)
        self.wrap(session, "run_async", self._run_async)

    def _run(
        self, original: Callable[..., Any], session: Any, output_names: Any, input_feed: Any, *more: Any, **named: Any
    ) -> Any:
        outputs = original(session, output_names, input_feed, *more, **named)
        self._record(session, input_feed, output_names, lambda: outputs)
        return outputs

    def _run_with_ort_values(
        self,
        original: Callable[..., Any],
        session: Any,
        output_names: Any,
        input_dict_ort_values: Any,
        *more: Any,
        **named: Any,
    ) -> Any:
        outputs = original(session, output_names, input_dict_ort_values, *more, **named)
        self._record(session, input_dict_ort_values, output_names, lambda: outputs)
        return outputs

    def _run_with_iobinding(
        self, original: Callable[..., Any], session: Any, iobinding: Any, *more: Any, **named: Any
    ) -> Any:
        """A binding does not give its inputs back, nor the names of its outputs."""
        result = original(session, iobinding, *more, **named)
        self._record(session, {}, None, iobinding.get_outputs)
        return result

    def _run_async(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.recorder.gaps.blind_spot("What ONNX Runtime's run_async computes was not observed.")
        return original(*args, **kwargs)

    def _record(
        self, session: Any, inputs: Mapping[str, Any], names: Sequence[str] | None, outputs: Callable[[], Sequence[Any]]
    ) -> None:
        recorder = self.recorder
        with self.guard:
            if self._is_the_model is None:
                self._begin()
            if recorder.active:
                names = names or [output.name for output in session.get_outputs()]
                values = outputs()
                labels = names if len(names) == len(values) else map(str, range(len(values)))
                self._emit(session, inputs, {f"output.{name}": each for name, each in zip(labels, values, strict=True)})
        if self._is_the_model and recorder.scope.model is None:
            recorder.steps.model_call_finished()

    def _begin(self) -> None:
        """A script that has only imported PyTorch, for a tokenizer, is a run of ONNX Runtime."""
        self._is_the_model = not self.recorder.training.has_begun
        self.advise()
        if self._is_the_model:
            self.recorder.note(structs.replace(_ADVICE, module="onnxruntime"))
        self.recorder.training.begin()

    def _emit(self, session: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        recorder, known = self.recorder, self._known(session)
        outer = recorder.scope
        path = "" if outer.model is None else f"{outer.module}.{_NAME}".removeprefix(".")
        site = Site(Kind.LAYER, _NAME, Phase.FORWARD, (), self.stack(), path, outer.model or known.label)
        site = site._replace(tags=_EXPORTED, derived=True)
        given = self._readings(inputs, Role.OUTPUT)
        if given and outer.model is None:
            recorder.emit(site._replace(kind=Kind.INPUT, op="model input", module=None), given, keep=Keep.BATCH)
        if recorder.options.inside and inputs:
            self._emit_layers(session, known, inputs, site)
        read = [each._replace(slot=each.slot._replace(role=Role.INPUT)) for each in given]
        settings = (*_settings_of(session), *_if_quantised(known.quantised))
        recorder.emit(
            site._replace(settings=settings), [*read, *self._readings(outputs, Role.OUTPUT)], keep=Keep.VALUES
        )

    def _known(self, session: Any) -> Known:
        if session not in self._sessions:
            self._labels += 1
            known = self._sessions[session] = Known(_NAME if self._labels == 1 else f"{_NAME} #{self._labels}", "")
            with suppress(OSError):  # a temporary file may be gone
                known.quantised = ops_on_integers(private.model_of(session))
        return self._sessions[session]

    def _readings(self, values: Mapping[str, Any], role: Role) -> list[Reading]:
        arrays = {name: _as_numbers(value) for name, value in sorted(values.items())}
        self.recorder.gaps.unseen_tensors += sum(array is None for array in arrays.values())
        return [array_reading(name, array, role) for name, array in arrays.items() if array is not None]

    def _emit_layers(self, session: Any, known: Known, inputs: Mapping[str, Any], call: Site) -> None:
        if not known.can_be_shadowed:
            return
        try:
            known.shadow = known.shadow or Shadow(session)
            layers = list(known.shadow.run(inputs))
        except Exception as error:  # the runtime's errors share no other class
            known.can_be_shadowed = False
            why = "install the onnx package" if isinstance(error, ImportError) else type(error).__name__
            self.recorder.gaps.blind_spot(f"The layers inside an ONNX graph were not observed ({why}).")
            return
        for layer, output in layers:
            path = f"{call.module}.{layer.path}".removeprefix(".")
            site = call._replace(op=layer.op, module=path, settings=_if_quantised(layer.quantised))
            if self.recorder.options.wants_layer(path):
                shadow = site._replace(tags=_EXPORTED | {Tag.SHADOW})
                self.recorder.emit(shadow, [array_reading("output", output)], keep=Keep.VALUES)

    def owns(self, value: Any) -> bool:
        return False  # its arrays are NumPy's

    def reading(self, name: str, tensor: Any) -> Reading:
        return array_reading(name, tensor)

    def name_model(self, model: Any) -> bool:
        return isinstance(model, onnxruntime.InferenceSession)  # its graph has the names

    def finish(self) -> None:
        """A session has no state that its calls change."""

    def detach(self) -> None:
        self.remove()


def _as_numbers(value: Any) -> Any:
    """None for strings, maps and sequences."""
    if isinstance(value, onnxruntime.OrtValue):
        value = value.numpy() if value.is_tensor() else None
    return value if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else None


def _settings_of(session: Any) -> Settings:
    options = session.get_session_options()
    return (
        (_PROVIDERS, ", ".join(session.get_providers())),
        (_OPTIMISATION, options.graph_optimization_level.name),
        (_THREADS, options.intra_op_num_threads),
    )


def _if_quantised(ops: str) -> Settings:
    return ((Fact.QUANTISED, ops),) if ops else ()
