"""Formatting of untrusted text for terminals and HTML."""

import textwrap
from collections.abc import Sequence

LINE_WIDTH = 100


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that `text` cannot inject terminal escape sequences."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def truncate_text(text: str, max_length: int) -> str:
    """Escape control characters and truncate the result to `max_length` characters."""
    text = escape_control_characters(text)
    return text if len(text) <= max_length else text[: max_length - 3] + "..."


def format_table(
    headers: Sequence[str],
    rows: Sequence[Sequence[str]],
    as_html: bool = False,
    left_column_count: int = 1,
) -> str:
    """Format a table with `left_column_count` left-aligned columns, then right-aligned ones."""
    from tabulate import tabulate

    columns = range(len(rows[0]) if rows else 0)
    alignments = ["left" if i < left_column_count else "right" for i in columns] or None
    cells = [list(map(escape_control_characters, row)) for row in rows]
    style = "html" if as_html else "simple" if headers else "plain"
    titles = list(map(escape_control_characters, headers))
    return str(tabulate(cells, titles, style, disable_numparse=bool(rows), colalign=alignments))


def format_paragraph(text: str, as_html: bool) -> str:
    import html

    text = escape_control_characters(text)
    return f"<p>{html.escape(text)}</p>" if as_html else textwrap.fill(text, LINE_WIDTH)
