"""The entries of the `advice` note, in which an adapter tells a reader about its framework."""

from typing import NamedTuple

from bisect_repro.trace.events import Setting, Tag
from bisect_repro.trace.notes import Influence, Recipe

SAME_MACHINE = "Run both on the same hardware and versions, or compare with --tolerant."


def influence(fact: str, cause: str, fix: str, tags: list[Tag] | None = None, device: str = "") -> Influence:
    """A fact that can change the ops with these tags or, with none, any op that rounds.

    In the fix, {} stands for the first run's value.
    """
    return Influence(fact, cause, tags, device, fix)


class Library(NamedTuple):
    """A library for which `check` can run code, and the line with which its users import it."""

    module: str
    imports: str

    def switch(self, fact: str, cause: str, code: str, tags: list[Tag] | None = None, device: str = "") -> Influence:
        """An influence whose fix is a line of code."""
        return Influence(fact, cause, tags, device, code, self.module, self.imports)

    def recipe(
        self, name: str, *lines: str, sets: tuple[str, Setting] | None = None, narrowing: str = "", device: str = ""
    ) -> Recipe:
        """Lines that remove a cause. `sets` is the setting and value by which a recording shows that they worked."""
        paste = "\n".join([self.imports, *lines])
        if narrowing:
            narrowing = f"{self.imports}\n{narrowing}"
        return Recipe(name=name, module=self.module, paste=paste, sets=sets, device=device, narrowing=narrowing)
