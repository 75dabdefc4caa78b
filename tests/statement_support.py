"""A library that we know nothing about, installed as `pip install --target` does it."""

import os
import sys

from support import script

# It takes its chance from the system, where no hook of ours sees it: as native code does.
ACME = '''
import functools, posix, queue, time
import numpy as np

def chance():
    return int.from_bytes(posix.urandom(6))

def mixed(rows):
    keys = [chance() for _ in rows]
    return [row for _, row in sorted(zip(keys, rows), key=lambda pair: pair[0])]

def group(rows, maintain_order=False):
    return list(rows) if maintain_order else mixed(rows)

def sample(rows, seed=None):
    return [rows[(chance() if seed is None else seed + place) % len(rows)] for place in range(20)]

def total(values):
    return values * (1 + np.array([chance() % 8 for _ in values]) * 2.0**-50)

def distinct(words):
    return list(set(words))

def search(objective):
    return [objective(chance()) for _ in range(3)]

class Model:
    """It keeps a time, and a name that is new in each run."""
    def __init__(self, workers=2):
        self.workers, self.created, self.label, self.weights = workers, time.time(), f"model{chance()}", []

    def fit(self, rows):
        self.weights = mixed(rows) if self.workers > 1 else list(rows)

    def copy(self, rows):
        return list(rows)

def plan(values):
    return functools.partial(np.multiply, values, 1 + chance() / 2**48, values)

def connect():
    return queue.SimpleQueue()

def execute(connection, text):
    connection.put(mixed(range(50)))

def fetch(connection, text):
    return connection.get()

def fetch_any(*ignored):
    return mixed(range(50))

def query(text):
    return iter(mixed(range(50)))
'''


def install_acme(monkeypatch):
    folder = script(ACME, "vendor/acme/__init__.py").resolve().parent.parent
    script("acme/__init__.py,,\n", "vendor/acme-2.5.dist-info/RECORD")
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}")
    monkeypatch.syspath_prepend(folder)
    sys.modules.pop("acme", None)
    return __import__("acme")
