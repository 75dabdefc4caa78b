"""Attaches the scikit-learn hooks to a recording, and takes them off again."""

from typing import Any

from bisect_repro.adapters.sklearn.classes import Classes
from bisect_repro.adapters.sklearn.functions import Functions
from bisect_repro.adapters.sklearn.jobs import Jobs
from bisect_repro.adapters.sklearn.kinds import is_estimator
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.adapters.sklearn.routing import Router
from bisect_repro.recording.context import Context
from bisect_repro.recording.named import array_reading
from bisect_repro.recording.recorder import Reading


class FrameworkAdapter:
    works_on_numpy = True

    def __init__(self, context: Context) -> None:
        observer = self._observer = Observer(context)
        self._router = context.shared.get(Router, lambda: Router(observer))
        self._calls = self._router.add(observer)

    def attach(self) -> None:
        observer, router = self._observer, self._router
        observer.context.on_fork.append(observer.note_fork)
        if not observer.is_first:
            return
        classes = Classes(observer, router.hook_for_method)
        classes.install()
        router.makers.install()
        Functions(observer, router.hook_for_function).install()
        Jobs(observer, router, classes.hook_again).install()

    def owns(self, value: Any) -> bool:
        return False  # its arrays are NumPy's

    def reading(self, name: str, tensor: Any) -> Reading:
        return array_reading(name, tensor)

    def name_model(self, model: Any) -> bool:
        return is_estimator(model)  # its steps have their names already

    def finish(self) -> None:
        if self._observer.listening():
            with self._observer.guard:
                self._calls.finish(others_have_models=self._router.has_a_model())

    def detach(self) -> None:
        self._observer.remove()
