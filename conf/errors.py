"""The error that every layer raises for something the user can put right."""


class UserError(Exception):
    """Shown as one message, without a traceback."""
