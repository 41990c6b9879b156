"""The exception for invalid data."""

from datapipe.core.formatting import escape_control_characters

_LIST_SEPARATOR = "\n  "


class DataError(ValueError):
    """A file or array contains invalid data. A subclass of `ValueError`.

    Args:
        message: The source and the cause. Control characters are escaped.
    """

    def __init__(self, message: str) -> None:
        super().__init__(escape_message(message))


def escape_message(message: str) -> str:
    """Escape control characters, except the line breaks of an indented list."""
    return _LIST_SEPARATOR.join(map(escape_control_characters, message.split(_LIST_SEPARATOR)))
