"""Ties a backward op to the forward op that made its autograd node."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bisect_repro.adapters.pytorch import private
from bisect_repro.recording.core.recorder import Scope
from bisect_repro.recording.core.stacks import Node
from bisect_repro.trace.events import NO_EVENT

Forward = tuple[int, Scope, Node]

_REMEMBERED = 2**17
_MAX_GAP = 4096


@dataclass(slots=True)
class _Numbers:
    """The forward ops of one thread. Autograd numbers its nodes in order, and makes each just before its op runs."""

    next: int
    previous: Forward | None = None
    # Each number with its forward op, by that number modulo how many are remembered.
    ring: dict[int, tuple[int, int, Scope, Node]] = field(default_factory=dict)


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
        numbers = self._own if self.backward_call is None or self._on_own_thread() else self._recomputed
        upcoming = private.next_sequence_number()
        if upcoming == numbers.next:
            return
        forward, last = (event, scope, node), upcoming - 1
        if last > numbers.next:
            owner = forward if owns_gap else numbers.previous or forward
            for number in range(max(numbers.next, upcoming - _MAX_GAP), last):
                numbers.ring[number % _REMEMBERED] = number, *owner
        numbers.ring[last % _REMEMBERED] = last, event, scope, node
        numbers.next, numbers.previous = upcoming, forward

    def forward_of_running_node(self) -> Forward | None:
        node = private.running_node()
        if node is None:
            return None
        numbers = self._recomputed if self.on_device_thread else self._own
        number = private.sequence_number(node)
        known = numbers.ring.get(number % _REMEMBERED)
        if known and known[0] == number:
            return known[1:]
        if self.backward_call is None:
            return None
        scope = self._scope_of_parameter(getattr(node, "variable", None))
        return NO_EVENT, scope or Scope(), self.backward_call

    def place_of_running_node(self) -> Node | None:
        """The user's line behind the work of the moment, for work that has no frame of theirs."""
        forward = self.forward_of_running_node()
        return forward[2] if forward else self.backward_call
