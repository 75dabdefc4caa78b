"""The commit that a run was started from."""

import subprocess

_STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no")
_COMMIT = "# branch.oid "


def describe_revision() -> str | None:
    """The working folder's commit, and whether tracked files differ from it. None outside a repository."""
    try:
        done = subprocess.run(_STATUS, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    lines = done.stdout.splitlines()
    commits = [line.removeprefix(_COMMIT)[:12] for line in lines if line.startswith(_COMMIT)]
    if not commits:
        return None
    is_dirty = any(not line.startswith("#") for line in lines)
    return f"{commits[0]} with changes" if is_dirty else commits[0]
