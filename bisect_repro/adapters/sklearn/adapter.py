"""Attaches the scikit-learn hooks to a recording, and takes them off again."""

from typing import Any

from bisect_repro.adapters.sklearn.calls import Calls
from bisect_repro.adapters.sklearn.classes import Classes
from bisect_repro.adapters.sklearn.functions import Functions
from bisect_repro.adapters.sklearn.hooked import Wrappers
from bisect_repro.adapters.sklearn.jobs import Jobs
from bisect_repro.adapters.sklearn.kinds import is_estimator
from bisect_repro.adapters.sklearn.makers import Makers
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.recording.context import Context
from bisect_repro.recording.core.recorder import Reading, Recorder
from bisect_repro.recording.objects.named import array_reading


class FrameworkAdapter:
    works_on_numpy = True

    def __init__(self, context: Context) -> None:
        observer = self._observer = Observer(context)
        self._makers = context.shared.get(Makers, lambda: Makers(observer))
        self._calls = Calls(observer, self._makers)
        self._all_recorders: list[Recorder] = context.shared.get(FrameworkAdapter, list)
        self._all_recorders.append(context.recorder)

    def attach(self) -> None:
        observer = self._observer
        observer.context.on_fork.append(observer.note_fork)
        wrappers = Wrappers(observer, self._calls, self._makers)
        classes = observer.context.shared.get(Classes, lambda: Classes(observer, wrappers.for_method))
        if observer.is_first:
            classes.install()
            self._makers.install()
            Functions(observer, wrappers.for_function).install()
        Jobs(self._calls, classes.hook_again).install()

    def owns(self, value: Any) -> bool:
        return False  # its arrays are NumPy's

    def reading(self, name: str, tensor: Any) -> Reading:
        return array_reading(name, tensor)

    def name_model(self, model: Any) -> bool:
        return is_estimator(model)  # its steps have their names already

    def finish(self) -> None:
        if self._observer.listening():
            with self._observer.guard:
                any_has_a_model = any(recorder.training.has_begun for recorder in self._all_recorders)
                self._calls.finish(others_have_models=any_has_a_model)

    def detach(self) -> None:
        self._observer.remove()
