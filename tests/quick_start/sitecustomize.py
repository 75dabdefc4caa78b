"""Loaded by every process that the tests start. Collecting garbage takes a third of a framework's import and exit."""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
