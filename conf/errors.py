"""The error that every layer raises for something the user can put right, and safe wording."""

import re


class UserError(Exception):
    """Shown as one message, without a traceback."""


def redact(text: str) -> str:
    """Hides the credentials of any URL in the text."""
    return re.sub(r"(?<=://)[^/\s]*@|(?<=password=)[^&\s]*", "***", text)


def summary(error: BaseException) -> str:
    """One line, for a log or the status."""
    return redact(f"{type(error).__name__}: {error}").partition("\n")[0][:500]
