"""Errors whose message is written for the user."""


class BisectReproError(Exception):
    """Base of every error that bisect-repro raises on purpose."""


class UsageError(BisectReproError, ValueError):
    """An option or argument cannot be used as given."""


class CaptureFileError(BisectReproError):
    """A file cannot be read as a capture."""


class NotComparableError(BisectReproError):
    """Two captures hold nothing that can be compared."""


class RunError(BisectReproError):
    """The user's command did not start, failed, or left no recording."""

    @property
    def last_line(self) -> str:
        """The end of the message, which is where a script's own error stands."""
        return str(self).splitlines()[-1][:300]
