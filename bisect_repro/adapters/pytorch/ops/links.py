"""Ties a backward op to the forward op that made its autograd node."""

from collections.abc import Callable
from typing import Any

from bisect_repro.adapters.pytorch import private
from bisect_repro.recording.core.recorder import Scope
from bisect_repro.recording.core.stacks import Node
from bisect_repro.trace.events import NO_EVENT

Forward = tuple[int, Scope, Node]

_REMEMBERED = 2**17
_MAX_GAP = 4096


class _Numbers:
    """The forward ops of one thread. Autograd numbers its nodes in order, and makes each just before its op runs."""

    def __init__(self, upcoming: int) -> None:
        self._ring: dict[int, tuple[int, Forward]] = {}
        self._next = upcoming
        self._previous: Forward | None = None

    def note(self, forward: Forward, owns_gap: bool) -> None:
        upcoming = private.next_sequence_number()
        if upcoming == self._next:
            return
        for number in range(max(self._next, upcoming - _MAX_GAP), upcoming - 1):
            self._ring[number % _REMEMBERED] = number, forward if owns_gap else self._previous or forward
        self._ring[(upcoming - 1) % _REMEMBERED] = upcoming - 1, forward
        self._next, self._previous = upcoming, forward

    def forward_of(self, number: int) -> Forward | None:
        known = self._ring.get(number % _REMEMBERED)
        return known[1] if known and known[0] == number else None


class ForwardLinks:
    """Each thread numbers its nodes from 0. A device thread makes some, when it recomputes a forward pass."""

    def __init__(self, scope_of_parameter: Callable[[Any], Scope | None], on_own_thread: Callable[[], bool]) -> None:
        self.backward_call: Node | None = None
        self.on_device_thread = False  # the running backward pass was started there
        self._scope_of_parameter = scope_of_parameter
        self._on_own_thread = on_own_thread
        self._own, self._recomputed = _Numbers(private.next_sequence_number()), _Numbers(0)

    def note(self, event: int, scope: Scope, node: Node, *, owns_gap: bool = False) -> None:
        """A gap in the numbers is nodes that the previous op added as it ended, or that a compiled call made."""
        is_own = self.backward_call is None or self._on_own_thread()
        (self._own if is_own else self._recomputed).note((event, scope, node), owns_gap)

    def forward_of_running_node(self) -> Forward | None:
        node = private.running_node()
        if node is None:
            return None
        numbers = self._recomputed if self.on_device_thread else self._own
        if known := numbers.forward_of(private.sequence_number(node)):
            return known
        if self.backward_call is None:
            return None
        scope = self._scope_of_parameter(getattr(node, "variable", None))
        return NO_EVENT, scope or Scope(), self.backward_call

    def place_of_running_node(self) -> Node | None:
        """The user's line behind the work of the moment, for work that has no frame of theirs."""
        forward = self.forward_of_running_node()
        return forward[2] if forward else self.backward_call
