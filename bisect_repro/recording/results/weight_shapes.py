"""The shapes of the models' weights. Where no op is recorded, only its shape shows that a tensor is made from them."""

from collections import Counter
from collections.abc import Iterable, Sequence

from bisect_repro.trace.events import Holds, Slot

Shape = tuple[int, ...]

_MAX_MODELS = 64


class WeightShapes:
    def __init__(self) -> None:
        self.all: set[Shape] = set()
        self.telling: set[Shape] = set()  # those that a log or a timer is unlikely to share
        self._models: list[Counter[Shape]] = []

    def learn(self, slots: Sequence[Slot]) -> None:
        """Note the parameters in a look at a model or at an update."""
        shapes = Counter(slot.shape for slot in slots if slot.holds is Holds.PARAMETER)
        if not shapes:
            return
        self.all.update(shapes)
        self.telling.update(telling_shapes(shapes))
        if shapes not in self._models and len(self._models) < _MAX_MODELS:
            self._models.append(shapes)

    def cover_a_model(self, shapes: Iterable[Shape]) -> bool:
        """Whether there is a tensor among these for each weight of some model."""
        available = Counter(shapes)
        return any(model <= available for model in self._models)


def telling_shapes(shapes: Iterable[Shape]) -> set[Shape]:
    """A model's matrices or, if it has none, its vectors."""
    with_axes = {shape for shape in shapes if shape}
    matrices = {shape for shape in with_axes if len(shape) > 1}
    return matrices or with_axes
