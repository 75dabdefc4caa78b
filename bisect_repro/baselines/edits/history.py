"""What git knows of one of the user's files. With no git, or outside a repository, it knows nothing."""

import subprocess
from collections.abc import Iterator
from functools import cache, cached_property
from typing import NamedTuple

from bisect_repro.baselines.sources import NO_CODE, Source, source_of

_MAX_COMMITS = 50
_SECONDS = 10


class Commit(NamedTuple):
    id: str
    subject: str
    path: str  # of the file at that time, from the top of the repository


class History:
    def __init__(self, today: Source) -> None:
        self._today = today
        self._version_at = cache(self._read_version)

    def code_with(self, digests: list[int]) -> list[str] | None:
        """The lines of code of the committed version that has these digests. Comments and blank lines aside."""
        wanted = [digest for digest in digests if digest != NO_CODE]
        for _, version in self._versions():
            if [digest for digest in version.digests if digest != NO_CODE] == wanted:
                return [code for code in version.code if code]
        return None

    def is_uncommitted(self, code: str) -> bool:
        """Whether the file is in git, and its last commit lacks this line."""
        last = next(self._versions(), None)
        return last is not None and not self._has_line(last[1], code)

    def commit_that_wrote(self, code: str) -> Commit | None:
        """The commit since which the file has had this line.

        None unless an earlier one is seen to lack it: the only commit of a shallow clone seems to write every line.
        """
        writer = None
        for commit, version in self._versions():
            if not self._has_line(version, code):
                return writer
            writer = commit
        return None

    def _has_line(self, version: Source, code: str) -> bool:
        return version.code.count(code) >= self._today.code.count(code)

    def _versions(self) -> Iterator[tuple[Commit, Source]]:
        for commit in self._commits:
            if version := self._version_at(commit):
                yield commit, version

    @cached_property
    def _commits(self) -> list[Commit]:
        """Those that changed the file, the newest first."""
        options = (f"--max-count={_MAX_COMMITS}", "--follow", "--no-show-signature", "--no-relative", "--name-only")
        log = self._git("log", *options, "--format=%x00%h %s", "--", self._today.path.name) or ""
        commits = []
        for entry in log.split("\0")[1:]:
            heading, _, path = entry.strip().partition("\n")
            short_id, _, subject = heading.partition(" ")
            if path:
                commits.append(Commit(short_id, self._today.scrub(subject), path.strip()))
        return commits

    def _read_version(self, commit: Commit) -> Source | None:
        text = self._git("cat-file", "blob", f"{commit.id}:{commit.path}")
        return None if text is None else source_of(text, self._today.path, self._today.scrub)

    def _git(self, *arguments: str) -> str | None:
        try:
            done = subprocess.run(
                ["git", "--literal-pathspecs", "-c", "core.quotePath=false", *arguments],
                cwd=self._today.path.parent,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8-sig",
                errors="replace",
                timeout=_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        return None if done.returncode else done.stdout
