"""A ledger's file: one JSON document with a checksum, replaced whole at each charge."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedmeta.core.files import is_partial, write_privately
from fedmeta.privacy import checks
from fedmeta.privacy.errors import LedgerError

FORMAT = 1
MOST_BYTES = 64 * 2**20
_KIND = "fedmeta privacy ledger"


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One charge. `time` is in ISO 8601, and `answer` is what was released for it, or None."""

    time: str
    purpose: str
    epsilon: float
    delta: float
    key: str | None
    answer: Any


@dataclass(frozen=True, kw_only=True)
class Book:
    """The budget, and the charges against it."""

    epsilon: float
    delta: float
    entries: tuple[Entry, ...] = ()

    def find(self, key: str | None) -> Entry | None:
        return next((each for each in self.entries if key is not None and each.key == key), None)


def _checksum(content: dict[str, Any]) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def _damaged(path: Path, cause: str) -> LedgerError:
    return LedgerError(
        f"{path} is not a ledger, or is damaged: {cause}. It is never reset, since that would "
        "forget what was spent. Check the path, or restore the latest copy."
    )


def read(path: Path) -> Book:
    if not path.exists():
        raise LedgerError(
            f"There is no ledger at {path}. Check the path, or start one with: "
            "fedmeta privacy init FILE --epsilon TOTAL"
        )
    if not path.is_file() or path.stat().st_size > MOST_BYTES:
        raise _damaged(path, f"it is not a file of at most {MOST_BYTES // 2**20} MiB")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise _damaged(path, "it is not whole JSON") from None
    if not isinstance(content, dict) or content.get("kind") != _KIND:
        raise _damaged(path, "it holds something else")
    if isinstance(version := content.get("format"), int) and version > FORMAT:
        raise LedgerError(
            f"{path} has ledger format {version}, and this fedmeta reads up to {FORMAT}. "
            "Upgrade fedmeta."
        )
    try:
        intact = content.pop("sha256") == _checksum(content) and version == FORMAT
        epsilon, delta = checks.price(content["epsilon"], content["delta"])
        entries = tuple(Entry(**stored) for stored in content["entries"])
        for entry in entries:
            checks.price(entry.epsilon, entry.delta)
    except (KeyError, TypeError, ValueError):
        raise _damaged(path, "a field is missing or wrong") from None
    if not intact:
        raise _damaged(path, "its checksum does not match")
    return Book(epsilon=epsilon, delta=delta, entries=entries)


def write(path: Path, book: Book) -> None:
    """Replace the file so that a power cut leaves the old one or the new. Hold the lock."""
    content = {"kind": _KIND, "format": FORMAT, **asdict(book)}
    text = json.dumps(content | {"sha256": _checksum(content)}, indent=1) + "\n"
    if len(text) > MOST_BYTES:
        raise LedgerError(
            f"{path} would pass {MOST_BYTES // 2**20} MiB, so nothing was charged. Store smaller "
            "answers, or retire it and start a ledger with the budget that remains."
        )
    # A killed writer may have left an answer that was never charged.
    for other in path.parent.iterdir():
        if is_partial(other) and other.name.rsplit(".", 2)[0] == f".{path.name}":
            other.unlink(missing_ok=True)
    write_privately(path, text)
    if os.name == "posix":  # the new name is on disk only once its folder is
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
