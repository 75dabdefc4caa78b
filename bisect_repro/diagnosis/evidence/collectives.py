"""Whether a difference came to this rank from the others."""

from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.survey import arrival
from bisect_repro.trace.events import Event, Tag


def differing_result(root: Root) -> Event | None:
    """The result of a collective that both runs made with the same arguments, if that is the root."""
    if root.fork is None:
        return None if root.pair.differing_arguments() else arrival(root)
    in_both_runs = all(Tag.RESULT in writer.site.tags for writer in root.fork.writers.values())
    return arrival(root) if in_both_runs else None
