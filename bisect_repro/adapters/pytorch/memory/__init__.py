"""Tensors and their storage: reading them, and remembering which event wrote each."""
