"""Pauses the system calls of a command and all that it starts, so that they can be changed. It needs no privilege."""
