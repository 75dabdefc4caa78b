"""Facts from the user's source, noted while it is at hand: a reader of the capture may not have it."""

import os

from bisect_repro.recording.recorder import Recorder
from bisect_repro.recording.set_order import lines_ordering_a_set
from bisect_repro.recording.source_flow import Flow, parse
from bisect_repro.trace.events import Phase, Tag


class SourceNotes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._flows: dict[str, Flow | None] = {}
        self._noted: set[tuple[str, int]] = set()

    def write(self) -> None:
        stacks, writer = self._recorder.stacks, self._recorder.writer
        for file in stacks.user_files[len(self._flows) :]:
            tree = parse(file)
            self._flows[file] = Flow(tree) if tree else None
            for line in lines_ordering_a_set(tree) if tree else ():
                frame = stacks.frame(file, line, "")
                writer.note("set order", frame)
                self._note_reach(frame.file, line)
        while self._recorder.lines_to_follow:
            self._note_reach(*self._recorder.lines_to_follow.pop()[:2])
        for site in writer.new_sites:
            leaves_no_trail = not site.tags.isdisjoint((Tag.RANDOM, Tag.LEAVES)) and Tag.POLLED not in site.tags
            if leaves_no_trail and site.stack and site.phase not in (Phase.BACKWARD, Phase.OPTIMIZER):
                self._note_reach(site.stack[0].file, site.stack[0].line)

    def _note_reach(self, file: str, line: int) -> None:
        flow = self._flows.get(file) or self._flows.get(os.path.join(self._recorder.stacks.folder, file))
        if flow and (file, line) not in self._noted:
            self._noted.add((file, line))
            self._recorder.writer.note("reach", {"file": file, "line": line, **flow.reach(line)._asdict()})
