"""The private parts of ONNX Runtime that the adapter uses."""

from typing import Any


def model_of(session: Any) -> str | bytes:
    """The path of the model's file, or its contents."""
    model: str | bytes = session._model_path or session._model_bytes
    return model
