"""The file of a baseline: HDF5, with one dataset of compressed bytes. See docs/contributing/format.md."""

import lzma
import os
from pathlib import Path

import h5py
import numpy as np

from bisect_repro.errors import CaptureFileError
from bisect_repro.outputs import drafting

_DATASET = "bisect-repro baseline"
# The version that follows the signature is the one whose structures have checksums. Damage to an older can crash HDF5.
_HDF5_START = b"\x89HDF\r\n\x1a\n\x03"
_LFS_START = b"version https://git-lfs.github.com/spec/"
_HEADER_BYTES = 512  # HDF5 lists the file's datasets within these
_MAX_BYTES = 2**31
_HDF5_ERRORS = (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError)


def is_baseline(path: Path) -> bool:
    """Whether a file was written as a baseline, even if it has been damaged since."""
    return _DATASET.encode() in _header(path)


def is_lfs_pointer(path: Path) -> bool:
    return _header(path).startswith(_LFS_START)


def _header(path: Path) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(_HEADER_BYTES)


def write_contents(path: Path, contents: bytes) -> None:
    """Replace the file, once the new one is whole."""
    compressed = np.frombuffer(lzma.compress(contents), np.uint8)
    with drafting(path) as draft, _create(draft) as file:
        file.create_dataset(_DATASET, data=compressed, track_times=False)


def _create(path: Path) -> h5py.File:
    """`h5py.File` would put the time of day in the root group, and no two files would be the same."""
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    creation.set_obj_track_times(False)
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_libver_bounds(h5py.h5f.LIBVER_V110, h5py.h5f.LIBVER_V110)
    access.set_file_locking(False, False)
    return h5py.File(h5py.h5f.create(os.fsencode(path), h5py.h5f.ACC_EXCL, fcpl=creation, fapl=access))


def read_contents(path: Path) -> bytes:
    _check_is_baseline(path)
    decompressor = lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=2**28)
    try:
        contents = decompressor.decompress(_read_dataset(path), _MAX_BYTES)
    except lzma.LZMAError as error:
        raise damaged(path, "its contents fail their checksum") from error
    if not decompressor.eof:
        raise damaged(path, "its contents are cut short or too large")
    return contents


def damaged(path: Path, reason: str) -> CaptureFileError:
    return CaptureFileError(
        f"The baseline {path} is damaged: {reason}. Restore it from version control, or record it again."
    )


def _check_is_baseline(path: Path) -> None:
    if is_baseline(path):
        return
    if not os.path.isfile(path):
        raise CaptureFileError(f"{path} is not a file, so it is no baseline.")
    if not os.access(path, os.R_OK):
        raise CaptureFileError(f"{path} cannot be read: permission denied.")
    if is_lfs_pointer(path):
        raise CaptureFileError(f"{path} is a Git LFS pointer. Run `git lfs pull` to get the file itself.")
    if not _header(path):
        raise damaged(path, "it is empty")
    raise CaptureFileError(f"{path} is not a baseline. If it is a capture, give it to `bisect-repro compare`.")


def _read_dataset(path: Path) -> bytes:
    if not _header(path).startswith(_HDF5_START):
        raise damaged(path, "its first bytes are wrong, as when line ends have been converted")
    try:
        with h5py.File(path, "r", locking=False) as file:
            if not _is_stored_plainly(file):
                raise damaged(path, "its contents are not stored as plain bytes")
            return bytes(file[_DATASET][:].tobytes())
    except _HDF5_ERRORS as error:
        raise damaged(path, f"HDF5 cannot read it ({error})") from error


def _is_stored_plainly(file: h5py.File) -> bool:
    """A link, a filter or external storage would make HDF5 open other files or load plugins."""
    if file.id.links.get_info(_DATASET.encode()).type != h5py.h5l.TYPE_HARD:
        return False
    dataset = h5py.h5d.open(file.id, _DATASET.encode())
    properties = dataset.get_create_plist()
    if properties.get_layout() != h5py.h5d.CONTIGUOUS or properties.get_external_count():
        return False
    return bool(dataset.dtype == np.uint8 and dataset.rank == 1 and dataset.shape[0] <= file.id.get_filesize())
