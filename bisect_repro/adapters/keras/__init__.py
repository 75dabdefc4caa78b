"""Keras 3 on any back end: the names of layers and variables, optimizers, seeds and steps."""
