"""A mapping from the names in one run to those in another, as between a model and its port."""

import re
from collections.abc import Mapping

from bisect_repro.errors import UsageError


class NameMap:
    """Each `*` in a name stands for the same text on both sides. A name that no entry matches stays as it is."""

    def __init__(self, names: Mapping[str, str]) -> None:
        for own, other in names.items():
            if not (isinstance(own, str) and isinstance(other, str)):
                raise UsageError(f"A name mapping pairs strings, and {own!r}: {other!r} does not.")
            if own.count("*") != other.count("*"):
                raise UsageError(f"{own}={other} must have as many * on each side.")
        self.entries = dict(names)
        self._patterns = {own: re.compile("(.*?)".join(map(re.escape, own.split("*")))) for own in names}

    def translate(self, name: str) -> str:
        if name in self.entries:
            return self.entries[name]
        for own, pattern in self._patterns.items():
            if match := pattern.fullmatch(name):
                parts = self.entries[own].split("*")
                return "".join(part + text for part, text in zip(parts, [*match.groups(), ""], strict=True))
        return name

    def unused(self, names: list[str]) -> list[str]:
        return [own for own, pattern in self._patterns.items() if not any(map(pattern.fullmatch, names))]
