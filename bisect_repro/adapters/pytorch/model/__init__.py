"""Modules and optimizers: their names, their calls and their state."""
