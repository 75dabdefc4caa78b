"""What Python knows about a framework whose hooks run in another language."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from bisect_repro.feeds.messages import Event
from bisect_repro.trace.events import Setting
from bisect_repro.trace.notes import AdviceNote


class Framework(NamedTuple):
    advice: AdviceNote
    tags_of: Callable[[Event, Mapping[str, Setting]], frozenset[str]]  # given the facts of the process
