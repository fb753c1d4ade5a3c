"""The error that every layer raises for a user's mistake, and messages that hold no secret."""

import re

URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|(?<=password=)[^&\s]*")


class UserError(Exception):
    """Something that the user can put right. It is shown as one message, without a traceback."""


def redact(text: str) -> str:
    """Hide the credentials of any URL in the text."""
    return URL_CREDENTIALS.sub("***", text)


def summary(error: BaseException) -> str:
    """Describe an error in one redacted line, for a log or the status."""
    return redact(f"{type(error).__name__}: {error}").partition("\n")[0][:500]
