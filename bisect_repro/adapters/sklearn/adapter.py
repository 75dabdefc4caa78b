"""Attaches the scikit-learn hooks to a recording, and takes them off again."""

from typing import Any

from bisect_repro.adapters.sklearn.calls import Calls
from bisect_repro.adapters.sklearn.classes import Classes
from bisect_repro.adapters.sklearn.functions import Functions
from bisect_repro.adapters.sklearn.jobs import Jobs
from bisect_repro.adapters.sklearn.kinds import is_estimator
from bisect_repro.adapters.sklearn.makers import Makers
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.recording.context import Context
from bisect_repro.recording.named import array_reading
from bisect_repro.recording.recorder import Reading


class FrameworkAdapter:
    def __init__(self, context: Context) -> None:
        observer = self._observer = Observer(context)
        makers = Makers(observer)
        calls = self._calls = Calls(observer, makers)
        classes = Classes(observer, calls.hook_for_method)
        self._parts = (
            makers,
            classes,
            Functions(observer, calls.hook_for_function),
            Jobs(observer, calls, classes.hook_again),
        )

    def attach(self) -> None:
        for part in self._parts:
            part.install()
        self._observer.context.on_fork.append(self._observer.note_fork)

    def owns(self, value: Any) -> bool:
        return False  # its arrays are NumPy's

    def reading(self, name: str, tensor: Any) -> Reading:
        return array_reading(name, tensor)

    def name_model(self, model: Any) -> bool:
        return is_estimator(model)  # its steps have their names already

    def finish(self) -> None:
        if self._observer.listening() and self._observer.is_alone:
            with self._observer.guard:
                self._calls.last_state.finish()

    def detach(self) -> None:
        self._observer.remove()
