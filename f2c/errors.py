"""The errors that users are meant to see."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A fault in the input. The message names the file or key, the cause and the remedy."""


class NotLearning(UserError):
    """A run came to the end of its budget without having learnt. Its files are all there."""


class Stopped(UserError):
    """A signal stopped a run, which saved itself first."""

    def __init__(self, message: str, signal: int = 0) -> None:
        super().__init__(message)
        self.signal = signal


def suggestion(word: str, known: Iterable[str]) -> str:
    """The remedy for a misspelt `word`."""
    choices = sorted(known)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(choices)}."


def check_version(path: object, found: object, supported: int) -> None:
    """Refuse a stored format that this release does not know."""
    if found not in range(1, supported + 1):
        raise UserError(f"{path} has format version {found}, and this f2c reads up to {supported}. Upgrade f2c.")
