"""The last line of each program: a digest of all that it computed."""

import hashlib

import numpy as np


def show(*arrays):
    digest = hashlib.sha256()
    for array in arrays:
        values = array.detach().cpu() if hasattr(array, "detach") else array
        digest.update(np.asarray(values).tobytes())
    print("result", digest.hexdigest())
