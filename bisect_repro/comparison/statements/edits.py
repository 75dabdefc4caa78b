"""Matches the statements that were rewritten between two runs, which their text no longer matches."""

from collections.abc import Hashable, Mapping

from bisect_repro.trace.statements import Statement


def rewritten(a: Mapping[int, Statement], b: Mapping[int, Statement]) -> dict[int, int]:
    """For the key of each such statement in run B, its key in run A."""
    of_a, of_b = _unshared_by_place(a, b), _unshared_by_place(b, a)
    return {key: of_a[place] for place, key in of_b.items() if place in of_a}


def _unshared_by_place(own: Mapping[int, Statement], other: Mapping[int, Statement]) -> dict[Hashable, int]:
    """The keys that only one run has in an edited file, by how far they lie below a statement that both have."""
    unedited = {statement.file_digest for statement in other.values()}
    shared_above: dict[int, tuple[int, int]] = {}  # its key and line, for each file
    places: dict[Hashable, int] = {}
    for key, statement in sorted(own.items(), key=lambda each: (each[1].frame.line, each[0])):
        line, file = statement.frame.line, statement.file_digest
        if key in other:
            shared_above[file] = key, line
        elif file not in unedited:
            anchor, anchors_line = shared_above.get(file, (0, 0))
            places[anchor, line - anchors_line, statement.is_loop] = key
    return places
