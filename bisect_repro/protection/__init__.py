"""Gives each run of `check` a private view of the files, so that the user's own are never written."""
