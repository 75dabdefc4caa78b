"""Opening a capture whose writer was killed, or is still running. The one place that calls HDF5 past h5py."""

import contextlib
import ctypes
import os
from pathlib import Path

import h5py

FLAGS_AT = 11  # in the superblock
_BEING_WRITTEN = 0x04
# HDF5 takes a bad checksum for a write in progress, and waits twice as long before each new attempt, from 1 ns.
# Its own limit of 100 would never be reached.
_READ_ATTEMPTS = 26


def is_unclosed(superblock: bytes) -> bool:
    return len(superblock) > FLAGS_AT and bool(superblock[FLAGS_AT] & _BEING_WRITTEN)


def open_unclosed(path: Path) -> h5py.File:
    """It may be shorter than it says, so only its commits can show what is whole."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_file_locking(False, False)
    metadata, slots, _, preemption = access.get_cache()
    access.set_cache(metadata, slots, 0, preemption)
    with contextlib.suppress(AttributeError):  # Windows does not find a symbol through the module that links to it
        limit_attempts = ctypes.PyDLL(h5py.h5p.__file__).H5Pset_metadata_read_attempts
        limit_attempts(ctypes.c_int64(access.id), ctypes.c_uint(_READ_ATTEMPTS))
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY | h5py.h5f.ACC_SWMR_READ, access))
