"""The functions through which tensors are saved, and the hooks that report each call of one."""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from bisect_repro.recording.core.stacks import Owner, Stacks
from bisect_repro.recording.hooking.imports import ImportWatcher
from bisect_repro.recording.hooking.patches import Patches


class Saver(NamedTuple):
    module: str
    function: str  # its dotted path in the module
    parameters: str  # the leading ones, by name; one that is not saved ends in "-", and "*" stands for all the rest
    file: str = ""  # the parameter that names the file
    by_libraries: bool = True  # False if libraries use it for caches and messages, so that only the user's calls count


SAVERS = (
    Saver("torch", "save", "obj f-", "f"),
    Saver("torch", "jit.save", "m f-", "f"),
    Saver("torch.distributed.checkpoint", "save", "state_dict"),
    *(
        saver
        for module, tensors in (("torch", "tensors"), ("numpy", "tensor_dict"), ("flax", "tensors"))
        for saver in (
            Saver(f"safetensors.{module}", "save_file", f"{tensors} filename-", "filename"),
            Saver(f"safetensors.{module}", "save", tensors),
        )
    ),
    Saver("numpy", "save", "file- arr", "file", by_libraries=False),
    Saver("numpy", "savetxt", "fname- X", "fname", by_libraries=False),
    Saver("numpy", "savez", "file- *", "file", by_libraries=False),
    Saver("numpy", "savez_compressed", "file- *", "file", by_libraries=False),
    Saver("jax.numpy", "save", "file- arr", "file", by_libraries=False),
    Saver("jax.numpy", "savez", "file- *", "file", by_libraries=False),
    Saver("pickle", "dump", "obj file-", "file", by_libraries=False),
    Saver("joblib", "dump", "value filename-", "filename", by_libraries=False),
    Saver("pandas", "DataFrame.to_pickle", "self path-", "path", by_libraries=False),
    Saver("flax.serialization", "to_bytes", "target"),
    Saver("flax.serialization", "msgpack_serialize", "pytree"),
    Saver("flax.training.checkpoints", "save_checkpoint", "ckpt_dir- target"),
    Saver("orbax.checkpoint", "Checkpointer.save", "self- directory- *", "directory"),
    Saver("orbax.checkpoint", "AsyncCheckpointer.save", "self- directory- *", "directory"),
    Saver("keras", "Model.save", "self filepath-", "filepath"),
    Saver("keras", "Model.save_weights", "self filepath-", "filepath"),
    Saver("keras", "saving.save_model", "model filepath-", "filepath"),
    Saver("keras", "saving.save_weights", "model filepath-", "filepath"),
    Saver("keras", "models.save_model", "model filepath-", "filepath"),
    Saver("tensorflow", "train.Checkpoint.save", "self"),
    Saver("tensorflow", "train.Checkpoint.write", "self file_prefix-", "file_prefix"),
    Saver("tensorflow", "train.CheckpointManager.save", "self"),
    Saver("tensorflow", "saved_model.save", "obj export_dir-", "export_dir"),
)


class Save(NamedTuple):
    """One call of a saver."""

    saver: str
    value: Any
    file: Any
    caller: FrameType


_installed: "list[SaverHooks]" = []


class SaverHooks:
    def __init__(self, stacks: Stacks, report: Callable[[Save], None]) -> None:
        self._patches = Patches()
        self._stacks = stacks
        self._report = report
        self._wrappers: dict[int, Callable[..., Any]] = {}  # by the id of the original
        self._saving: set[int] = set()  # the threads that are inside a saver, which may call another

    def install(self, imports: ImportWatcher) -> None:
        _installed.append(self)
        for saver in SAVERS:
            imports.when_imported(saver.module, functools.partial(self._wrap, saver))
        self._replace_names_taken_earlier()

    def remove(self) -> None:
        if self in _installed:
            _installed.remove(self)
        self._patches.remove()

    def _replace_names_taken_earlier(self) -> None:
        """Put our wrappers into the user's modules, where those imported a saver before it was wrapped.

        A script can have run `from safetensors.torch import save_file` before its `capture` block.
        """
        if not self._wrappers:
            return
        for module in self._stacks.own_modules():
            for name, value in list(vars(module).items()):
                if id(value) in self._wrappers:
                    # A partial, since `replace` would rename a function after this module.
                    self._patches.replace(module, name, functools.partial(self._wrappers[id(value)]))

    def _wrap(self, saver: Saver, module: ModuleType) -> None:
        *path, name = saver.function.split(".")
        try:
            owner = functools.reduce(getattr, path, module)
            original = getattr(owner, name)
        except AttributeError:
            return  # this release has no such saver

        @functools.wraps(original)
        def save(*args: Any, **kwargs: Any) -> Any:
            # A module that was imported during one capture keeps this wrapper by name, and calls it in the next.
            hooks = self if self in _installed else next(reversed(_installed), None)
            caller, thread = sys._getframe(1), threading.get_ident()
            if hooks is None or thread in hooks._saving or not hooks._counts(saver, caller):
                return original(*args, **kwargs)
            try:
                hooks._saving.add(thread)
                result = original(*args, **kwargs)
            finally:
                hooks._saving.discard(thread)
            hooks._report(_describe(saver, args, kwargs, caller))
            return result

        self._patches.replace(owner, name, save)
        self._wrappers[id(original)] = save

    def _counts(self, saver: Saver, caller: FrameType) -> bool:
        return saver.by_libraries or self._stacks.owner(caller.f_code.co_filename) is Owner.USER


def _describe(saver: Saver, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> Save:
    parameters = saver.parameters.split()
    names = [parameter.removesuffix("-") for parameter in parameters if parameter != "*"]
    given = dict(zip(names, args, strict=False)) | kwargs
    if "*" in parameters:
        value: Any = {f"arr_{number}": each for number, each in enumerate(args[len(names) :])}
        value |= {name: each for name, each in kwargs.items() if name not in names}
    else:
        value = given.get(next(parameter for parameter in parameters if not parameter.endswith("-")))
    return Save(f"{saver.module}.{saver.function}", value, given.get(saver.file), caller)
