"""Keeps the user's files as they were, while `check` runs a script that writes to them."""
