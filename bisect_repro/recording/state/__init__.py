"""The state that a program holds under its own names, around a checkpoint."""
