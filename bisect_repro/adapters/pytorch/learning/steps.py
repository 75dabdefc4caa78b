"""The order in which a run's steps make their moves, and so which op to expect next."""

from bisect_repro.adapters.pytorch.learning.moves import Move

_MAX_PLACES = 200_000


class Place:
    """A move, after one sequence of moves since its phase began."""

    __slots__ = ("move", "next")

    def __init__(self, move: Move | None) -> None:
        self.move = move
        self.next: Place | None = None  # what came after it last time


class LearnedSteps:
    """A tree of places for each phase, so a run may have many kinds of step.

    Where the way is new, it expects the move that last followed the latest one anywhere.
    An expectation only saves time: each op is checked against it.
    """

    def __init__(self) -> None:
        self._nowhere = Place(None)
        self._latest = self.ahead = self._nowhere
        self._branches: dict[tuple[Place | None, Move], Place] = {}

    def advance(self) -> None:
        """The expected move was made."""
        place = self._latest = self.ahead
        self.ahead = place.next or self._guess(place)

    def turn(self, move: Move) -> None:
        """Another move was made."""
        if self._latest.move:
            self._latest.move.follower = move
        self.ahead = self._branch(self._latest, move)
        self.advance()

    def _guess(self, place: Place) -> Place:
        follower = place.move and place.move.follower
        return self._branch(place, follower) if follower else self._nowhere

    def _branch(self, place: Place, move: Move) -> Place:
        if len(self._branches) >= _MAX_PLACES:
            self._forget()
        is_same_phase = place.move is not None and place.move.phase is move.phase
        key = place if is_same_phase else None, move
        place.next = self._branches[key] = self._branches.get(key) or Place(move)
        return place.next

    def _forget(self) -> None:
        for place in self._branches.values():
            place.next = None  # which frees them at once, though they lead round to one another
        self._branches.clear()
