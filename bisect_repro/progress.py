"""Progress bars. They show on a terminal only, and only once the work has taken a moment."""

from collections.abc import Callable
from typing import Any, Self

from tqdm import tqdm


class Bars:
    """One bar at a time. Calling it starts the next."""

    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def __call__(self, label: str, total: int, unit: str = "step") -> Callable[[int], object] | None:
        self.__exit__()
        if not self._shown:
            return None
        self._bar = tqdm(
            desc=label, total=total, unit=unit, unit_scale=unit == "B", delay=0.5, leave=False, disable=None
        )
        return self._bar.update  # type: ignore[no-any-return]
