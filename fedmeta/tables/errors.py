"""The reader's exception, and helpers that quote a table's text in a message."""

from collections.abc import Sequence

from fedmeta.core.errors import DataError, printable

SAVE_AS = "Save the table as CSV or xlsx."


class TableError(DataError):
    """A table cannot be read, or a cell cannot be used as asked."""


def quoted(text: str) -> str:
    return f"'{printable(text, 60)}'"


def listed(texts: Sequence[str], most: int = 6) -> str:
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(quoted, texts[:most])) + rest
