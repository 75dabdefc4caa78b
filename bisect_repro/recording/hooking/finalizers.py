"""Taking a last look at a model as it is freed, without keeping it or its tensors alive for a moment longer."""

import _thread
from collections.abc import Callable
from typing import Any

from bisect_repro.recording.hooking.hooks import Hooks
from bisect_repro.recording.hooking.patches import Patches


class _InterruptAgain:
    """Python prints and drops what a finalizer raises, so a Ctrl-C in one would be lost.

    A finalizer returns this instead. It is discarded after the finalizer's frame has gone, and then interrupts the
    script's own code.
    """

    __del__ = _thread.interrupt_main  # built in, so it is called without the instance and runs no Python


def before_freeing(hooks: Hooks, kind: type, look: Callable[[Any], None]) -> None:
    """Call `look` with each instance of a class just before it is freed.

    The garbage collector can do that in any thread and between any two lines, so `look` must record no event. Never
    use this for tensors, which are freed all the time.
    """
    looks: list[Callable[[Any], None]] = hooks.context.shared.get((before_freeing, kind), list)
    looks.append(look)
    if len(looks) == 1:
        add_finalizer(hooks.board.lasting_patches, kind, looks)


def add_finalizer(patches: Patches, kind: type, looks: list[Callable[[Any], None]]) -> None:
    original = getattr(kind, "__del__", None)

    def finalize(instance: Any) -> object:
        try:
            for look in looks:
                look(instance)
        except KeyboardInterrupt:
            return _InterruptAgain()
        except Exception:
            return None  # the look stays untaken, which its owner reports at the end
        finally:
            if original:
                original(instance)
        return None

    patches.replace(kind, "__del__", finalize)
