"""Pairs the changed lines of a file with those that they replaced, and says what each edit changed."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from bisect_repro.baselines.edits import literals
from bisect_repro.baselines.edits.edit import Edit
from bisect_repro.baselines.edits.history import History
from bisect_repro.baselines.moved_lines import EditedFile
from bisect_repro.baselines.sources import NO_CODE, digest_of
from bisect_repro.trace.events import Frame

_LINES_OF_A_STATEMENT = 8


class SourceEdits:
    """The edits of one file.

    A baseline has no old lines as such. They come from git, from its frames, or from today's with the old values.
    """

    def __init__(self, file: EditedFile, kept_values: Mapping[int, list[str]], shown: Mapping[int, str]) -> None:
        """`kept_values` and `shown` are what the baseline has of the old lines, by their old numbers."""
        self.history = History(file.source)
        self._file = file
        self._kept_values = kept_values
        self._old_code = self._committed_code() or {line: _without_comment(text) for line, text in shown.items()}
        self._unpaired = dict(file.gone)

    def edits(self, changed: list[Frame]) -> list[Edit]:
        """An edit for each changed value, and for each other line that is changed, new or gone."""
        old_code = {line: self._with_old_values(line) for line in changed}
        edits: list[Edit] = []
        for line in changed:
            edits += self._edits_of(line, old_code[line] or self._replaced_by(line))
        rewritten = {gone for line in self._file.changed for gone in self._file.gone_around(line.line)}
        for gone in sorted(self._unpaired.keys() - rewritten):
            place = Frame(f"{self._file.name} (in the baseline)", gone, "")
            edits.append(Edit(place, self._old_code.get(gone), "", is_value=False))
        return edits

    def only_renames(self, edit: Edit) -> bool:
        """Whether a line only has new names, which the file defines, for old ones that the file no longer uses."""
        old, new = literals.tokens_of(edit.old or ""), literals.tokens_of(edit.new)
        if edit.is_value or len(old) != len(new):
            return False
        return all(self._is_renamed(was, now) for was, now in zip(old, new, strict=True) if was != now)

    def _is_renamed(self, was: str, now: str) -> bool:
        if not (was.isidentifier() and now.isidentifier()):
            return False
        code = "\n".join(self._file.source.code)
        definition = rf"^(?:def |class |for |(?:self\.)?(?={now}\s*[=:,])){now}\b"
        return bool(re.search(definition, code, re.MULTILINE)) and not re.search(rf"\b{was}\b", code)

    def _committed_code(self) -> dict[int, str]:
        digests = self._file.old_digests
        code = self.history.code_with(digests) if self._file.gone else None
        numbers = [line for line, digest in enumerate(digests, 1) if digest != NO_CODE]
        return dict(zip(numbers, code, strict=True)) if code else {}

    def _code_of(self, line: Frame) -> str:
        return self._file.source.code[line.line - 1]

    def _with_old_values(self, line: Frame) -> str | None:
        """The old line, if it is today's with the values that the baseline kept. Its digest shows that."""
        for gone in sorted(self._unpaired, key=lambda gone: abs(gone - line.line)):
            code = literals.with_values(self._code_of(line), self._kept_values.get(gone, []))
            if code and digest_of(code) == self._unpaired[gone]:
                del self._unpaired[gone]
                return code
        return None

    def _replaced_by(self, line: Frame) -> str | None:
        """The old line that stood in this one's place. Empty if there was none, and None if its text is not known."""
        candidates = [gone for gone in self._file.gone_around(line.line) if gone in self._unpaired]
        known = {self._old_code[gone]: gone for gone in candidates if gone in self._old_code}
        alike = get_close_matches(self._code_of(line), known, n=1, cutoff=0.5)
        if alike:
            del self._unpaired[known[alike[0]]]
            return alike[0]
        return None if candidates else ""

    def _edits_of(self, line: Frame, old: str | None) -> Iterator[Edit]:
        new = self._code_of(line)
        if not (old and literals.differ_only_in_values(old, new)):
            yield Edit(line, old, new, is_value=False)
            return
        before = self._file.source.code[: line.line - 1][-_LINES_OF_A_STATEMENT:]
        for was, now in zip(literals.literals_in(old), literals.literals_in(new), strict=True):
            if was.text != now.text:
                name, text = literals.named(new, now, before)
                yield Edit(line, literals.named(old, was).text, text, name)


def _without_comment(text: str) -> str:
    strings = literals.literals_in(text)
    for sign in re.finditer("#", text):
        if not any(string.start <= sign.start() < string.stop for string in strings):
            return text[: sign.start()].rstrip()
    return text
