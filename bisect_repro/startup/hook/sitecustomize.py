"""Starts bisect-repro in a process that the launcher started. Any Python may run this, so it stays plain."""

import os
import sys


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    sys.path_importer_cache.pop(folder, None)
    _stop_if_outside_the_view()
    spool = os.environ.get("BISECT_REPRO_SPOOL")
    try:
        if spool and os.path.isdir(spool):
            _record(spool)
    finally:
        _run_shadowed_module()


def _stop_if_outside_the_view() -> None:
    """A process that a daemon started for `check`, as srun does, would write to the user's own files."""
    store = os.environ.get("BISECT_REPRO_VIEW")
    if not store or not os.path.isdir(store) or os.access(os.path.join(store, "keeper", ""), os.F_OK):
        return
    try:
        with open(os.path.join(store, "outsider"), "wb") as note:
            note.write(os.fsencode(sys.argv[0] if sys.argv[0].endswith(".py") else sys.executable))
    finally:
        os._exit(2)


def _record(spool: str) -> None:
    try:
        from bisect_repro.startup.process import start

        start(spool)
    except Exception as error:
        missing = isinstance(error, ImportError) and (error.name or "").startswith("bisect_repro")
        with open(os.path.join(spool, ("missing-" if missing else "failed-") + str(os.getpid())), "wb") as note:
            note.write(os.fsencode(sys.executable if missing else ascii(error)))


def _run_shadowed_module() -> None:
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


_start()
