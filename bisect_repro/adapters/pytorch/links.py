"""Ties a backward op to the forward op that made its autograd node."""

from collections.abc import Callable
from typing import Any

from bisect_repro.adapters.pytorch import private
from bisect_repro.recording.recorder import Scope
from bisect_repro.recording.stacks import Node
from bisect_repro.trace.events import NO_EVENT

Forward = tuple[int, Scope, Node]

_REMEMBERED = 2**17
_MAX_GAP = 4096


class ForwardLinks:
    """Autograd numbers its nodes in order, and makes each just before its op runs."""

    def __init__(self, scope_of_parameter: Callable[[Any], Scope | None]) -> None:
        self.backward_call: Node | None = None
        self.on_device_thread = False  # each thread numbers its nodes from 0, so that one's numbers are not ours
        self._scope_of_parameter = scope_of_parameter
        self._ring: dict[int, tuple[int, Forward]] = {}
        self._next = private.next_sequence_number()
        self._previous: Forward | None = None

    def note(self, event: int, scope: Scope, node: Node, *, owns_gap: bool = False) -> None:
        """A gap in the numbers is nodes that the previous op added as it ended, or that a compiled call made."""
        upcoming = private.next_sequence_number()
        if upcoming == self._next:
            return
        forward = event, scope, node
        for number in range(max(self._next, upcoming - _MAX_GAP), upcoming - 1):
            self._ring[number % _REMEMBERED] = number, forward if owns_gap else self._previous or forward
        self._ring[(upcoming - 1) % _REMEMBERED] = upcoming - 1, forward
        self._next, self._previous = upcoming, forward

    def forward_of_running_node(self) -> Forward | None:
        node = private.running_node()
        if node is None:
            return None
        number = private.sequence_number(node)
        known = self._ring.get(number % _REMEMBERED)
        if known and known[0] == number and not self.on_device_thread:
            return known[1]
        if self.backward_call is None:
            return None
        scope = self._scope_of_parameter(getattr(node, "variable", None))
        return NO_EVENT, scope or Scope(), self.backward_call
