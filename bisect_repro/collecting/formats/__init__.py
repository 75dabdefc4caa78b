"""Reads written files by their format, without importing or running any code that they name."""
