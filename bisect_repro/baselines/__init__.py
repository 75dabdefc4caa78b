"""Baselines: what is kept of a run so that it can be committed, and how a later run is held to it."""
