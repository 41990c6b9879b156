"""Natural sort order, for class names and filenames."""

import re
from typing import Any

_split_at_digits = re.compile(r"([0-9]{1,18})").split


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that orders "2" before "10"."""
    tokens: list[Any] = _split_at_digits(name)
    tokens[1::2] = map(int, tokens[1::2])
    return tokens, name
