"""Has a Python process protect the user's files itself, also from the native code that most often writes them."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from bisect_repro.protection.in_python import REPLACING, UPDATING, PythonGuard
from bisect_repro.recording.imports import ImportWatcher
from bisect_repro.recording.patches import Patches

_HDF5_MODES = {"r": os.O_RDONLY, "w": REPLACING}


class NativeWriter(NamedTuple):
    module: str
    function: str
    opens: Callable[..., tuple[object, int]]  # the file and the flags, from the function's own arguments


_WRITERS = (
    NativeWriter("torch", "save", lambda obj, f, *_, **__: (f, REPLACING)),
    NativeWriter("safetensors.torch", "save_file", lambda tensors, filename, *_, **__: (filename, REPLACING)),
    NativeWriter("safetensors.numpy", "save_file", lambda tensor_dict, filename, *_, **__: (filename, REPLACING)),
    NativeWriter("safetensors.flax", "save_file", lambda tensors, filename, *_, **__: (filename, REPLACING)),
    NativeWriter(
        "h5py", "File.__init__", lambda _, name, mode="r", *__, **___: (name, _HDF5_MODES.get(mode, UPDATING))
    ),
)


def protect_files(folders: Sequence[str], imports: ImportWatcher) -> None:
    """Keep the original of each file that this process changes. `folders` are the store, then our other folders."""
    guard = PythonGuard(Path(folders[0]), folders)
    guard.install()
    for writer in _WRITERS:
        imports.when_imported(writer.module, functools.partial(_wrap, writer, guard))


def _wrap(writer: NativeWriter, guard: PythonGuard, module: ModuleType) -> None:
    *path, name = writer.function.split(".")
    owner = functools.reduce(getattr, path, module)
    original = getattr(owner, name)

    @functools.wraps(original)
    def write(*args: Any, **kwargs: Any) -> Any:
        file, flags = writer.opens(*args, **kwargs)
        if isinstance(file, str | bytes | os.PathLike):
            guard.opens(file, flags)
        return original(*args, **kwargs)

    Patches().replace(owner, name, write)
