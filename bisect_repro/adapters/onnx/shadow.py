"""A second session, whose graph also gives the output of each layer. The user's own session stays as it is."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnxruntime

from bisect_repro.adapters.onnx import private
from bisect_repro.adapters.onnx.graphs import Layer, layers_of
from bisect_repro.trace.arrays import Array

_ONLY_FATAL = 4
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class Shadow:
    def __init__(self, session: Any) -> None:
        import onnx  # only a look inside needs it

        source, options = private.model_of(session), onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _ONLY_FATAL
        if isinstance(source, str):
            model = onnx.load(source, load_external_data=False)
            options.add_session_config_entry(_WEIGHTS_FOLDER, os.path.dirname(os.path.abspath(source)))
        else:
            model = onnx.load_from_string(source)
        self._layers = layers_of(model.graph)
        self._names = list(dict.fromkeys(layer.output for layer in self._layers))
        given = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._names if name not in given)
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, session.get_providers())

    def run(self, inputs: Mapping[str, Any]) -> Iterator[tuple[Layer, Array]]:
        values = dict(zip(self._names, self._session.run(self._names, inputs), strict=False))
        for layer in self._layers:
            output = values[layer.output]
            if isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.ndim:
                yield layer, output
