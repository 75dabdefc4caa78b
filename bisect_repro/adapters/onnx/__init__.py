"""ONNX Runtime: each call of a session, and on request the layers inside its graph."""
