"""The entries of the `advice` note, in which an adapter tells a reader about its framework."""

from bisect_repro.trace.events import Tag

SAME_MACHINE = "Run both on the same hardware and versions, or compare with --tolerant."


def influence(fact: str, cause: str, fix: str, tags: list[Tag] | None = None, device: str = "") -> dict[str, object]:
    """A fact that can change the ops with these tags or, with none, any op that rounds.

    In the fix, {} stands for the first run's value.
    """
    return {"fact": fact, "cause": cause, "tags": tags, "device": device, "fix": fix}
