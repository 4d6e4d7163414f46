"""From a path to a file's bytes, and from bytes to text."""

import io
import re
from pathlib import Path

import chardet

from fedmeta.errors import printable
from fedmeta.tables import limits
from fedmeta.tables.errors import SAVE_AS, TableError

# cp950 and cp1257 are left out because Western text is too often taken for them.
_CODE_PAGES = [f"cp{page}" for page in (*range(1250, 1257), 932, 949)] + ["gb18030"]
_WIDE = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", *_WIDE, *_CODE_PAGES]
# A table's numbers would outweigh its few letters. Cutting fours keeps UTF-16 and UTF-32 aligned.
_NUMBERS = re.compile(rb"[0-9][0-9.,;\s]{3}(?:[0-9.,;\s]{4}){,999}")


def read_bytes(path: Path) -> bytes:
    """Read a file or a pipe, once and no further than the limit."""
    if path.is_dir():
        raise TableError(f"{printable(path)} is a folder. Name a CSV or xlsx file.")
    try:
        with path.open("rb") as file:
            content = file.read(limits.BYTES + 1)
    except OSError as error:
        raise TableError(f"Cannot read {printable(path)}: {error.strerror}.") from None
    limits.check(len(content), limits.BYTES, "bytes")
    return content


def decode(content: bytes, encoding: str | None, notes: list[str]) -> str:
    """Return the text with Unix line ends. A code page that had to be guessed gets a note."""
    content = content.removesuffix(b"\x1a")  # the end-of-file mark of DOS
    if encoding is None:
        words = _NUMBERS.sub(b"", content, count=100_000)
        found = chardet.detect(
            words, max_bytes=limits.BYTES, include_encodings=_ENCODINGS, compat_names=False
        )
        if (encoding := found["encoding"]) is None:
            raise TableError(
                f"The file is not text: its type is {found['mime_type']}. An xls workbook, or one "
                f"with a password, is not read. {SAVE_AS} If it is text, give --encoding."
            )
        if encoding in _CODE_PAGES:
            notes.append(f"Read the text as {encoding}. If letters look wrong, give --encoding.")
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeError as error:
        line = len((content[: getattr(error, "start", 0)] + b".").splitlines())
        raise TableError(
            f"Line {line} is not {printable(encoding)} text. Name the right --encoding."
        ) from None
