"""Runs a script with the stand-in device: python tests/stand_in/run.py SCRIPT [ARGUMENT ...]"""

import runpy
import sys

import stand_in_cuda  # noqa: F401

del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
