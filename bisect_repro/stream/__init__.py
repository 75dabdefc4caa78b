"""Turns a stream of JSON lines and raw bytes, which any language can write, into a capture."""
