"""A privacy budget on disk."""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from fedmeta.core.files import user_path
from fedmeta.privacy import checks, ledger_file
from fedmeta.privacy.errors import BudgetError, LedgerError
from fedmeta.privacy.ledger_file import Book, Entry
from fedmeta.privacy.prepared import Query, charged
from fedmeta.privacy.rational import decimal

_LOCK_SECONDS = 600
_held: ContextVar[frozenset[Path]] = ContextVar("held", default=frozenset())


@dataclass(frozen=True, kw_only=True)
class Balance:
    """A ledger's budget. What remains is rounded down, so it can always be spent."""

    total_epsilon: float
    spent_epsilon: float
    remaining_epsilon: float
    total_delta: float
    spent_delta: float
    remaining_delta: float


class Ledger:
    """A budget that every release is charged to, and that cannot be overspent.

    Charges add up (basic composition), exactly as the decimals they print as. Any number of
    processes and threads may share the file.

    Example:
        >>> ledger = Ledger.create("survey.ledger", epsilon=1)
        >>> query = queries.count([True, False, True], epsilon=0.1)
        >>> answer = ledger.answer(query, purpose="smokers")
        >>> ledger.balance().remaining_epsilon
        0.9

    Raises:
        LedgerError: The file is missing or damaged. It is never reset.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Every name of the file must lead to one lock, and replacing it must not replace a link.
        self.path = Path(os.path.realpath(user_path(os.fspath(path))))
        ledger_file.read(self.path)

    @classmethod
    def create(cls, path: str | os.PathLike[str], *, epsilon: float, delta: float = 0.0) -> Self:
        """Start a ledger with this total budget, in a file that does not exist."""
        epsilon, delta = checks.price(epsilon, delta)
        named = user_path(os.fspath(path))
        real = Path(os.path.realpath(named))
        if not os.path.lexists(named):
            real.parent.mkdir(parents=True, exist_ok=True)
            with _locked(real):
                if not real.exists():
                    ledger_file.write(real, Book(epsilon=epsilon, delta=delta))
                    return cls(real)
        raise LedgerError(f"{named} exists, and is never overwritten. Use it, or name a new file.")

    def balance(self) -> Balance:
        return _balance(ledger_file.read(self.path))

    def entries(self) -> list[Entry]:
        """Return the charges, oldest first."""
        return list(ledger_file.read(self.path).entries)

    def find(self, key: str) -> Entry | None:
        """Return the charge that was made under `key`, if any."""
        return ledger_file.read(self.path).find(key)

    def require(self, *, epsilon: float, delta: float = 0.0) -> None:
        """Raise `BudgetError` if this charge would overspend now. It spends and holds nothing."""
        self._require(ledger_file.read(self.path), *checks.price(epsilon, delta))

    def answer(self, query: Query, *, purpose: str, key: str | None = None) -> dict[str, Any]:
        """Charge a query's own ε and δ, and return its answer once both are on disk.

        Args:
            query: From `queries`.
            purpose: The question, in words that may be shown.
            key: A name for the answer. Asking the same again by this name is free.

        Raises:
            BudgetError: The charge would overspend.
            LedgerError: `key` was used with another purpose, or other public settings.
        """
        if not isinstance(query, Query):
            raise LedgerError("query must come from queries, such as queries.count(...).")
        answer: dict[str, Any] = self.spend(
            epsilon=query.epsilon, delta=query.delta, purpose=purpose, key=key, draw=query.answer
        )
        # Two counts of one table have the same settings, so only the purpose tells them apart.
        entry = self.find(key) if key else None
        if entry and (entry.purpose != purpose or not query.matches(answer)):
            raise LedgerError(
                f"The key {key!r} names the answer to another question. Nothing was spent. "
                "Use a new key."
            )
        return answer

    def spend(
        self,
        *,
        epsilon: float,
        delta: float = 0.0,
        purpose: str,
        key: str | None = None,
        draw: Callable[[], Any] | None = None,
    ) -> Any:
        """Charge for a release of your own, and return its answer once both are on disk.

        Args:
            epsilon: The release's ε.
            delta: Its δ.
            purpose: What it is for, in words that may be shown.
            key: A name for the release. If it was charged before, the stored answer is returned,
                with no new charge and no new noise. Only the price is compared: `purpose` may
                change, as when it names a folder that has moved.
            draw: Makes the answer, which JSON must be able to hold. It runs under the lock, and
                must publish nothing itself: if it raises, nothing is charged.

        Returns:
            The answer as JSON gives it back, or None if there is no `draw`.

        Raises:
            BudgetError: The charge would overspend.
            LedgerError: `key` was charged at another price, `draw` answers a query that costs more
                than the charge, or the file cannot be used.
        """
        epsilon, delta = checks.price(epsilon, delta)
        if not isinstance(purpose, str) or not purpose.strip():
            raise checks.refusal("purpose", "some text", purpose)
        if key is not None and (not isinstance(key, str) or not key):
            raise checks.refusal("key", "some text, or None", key)
        if draw is not None and not callable(draw):
            raise LedgerError("draw must be a function, such as query.answer without brackets.")
        with _locked(self.path):
            book = ledger_file.read(self.path)
            if earlier := book.find(key):
                if (earlier.epsilon, earlier.delta) != (epsilon, delta):
                    raise LedgerError(
                        f"The key {key!r} was charged {_shown(earlier.epsilon, earlier.delta)}, "
                        f"not {_shown(epsilon, delta)}. Ask at that price, or use another key."
                    )
                return earlier.answer
            self._require(book, epsilon, delta)
            if self.path.stat().st_nlink > 1:
                raise LedgerError(
                    f"{self.path} has a second hard link, which a charge would leave behind as a "
                    "ledger of its own. Remove it, or make it a symbolic link."
                )
            token = charged.set((epsilon, delta))
            try:
                answer = _as_json(draw()) if draw else None
            finally:
                charged.reset(token)
            now = datetime.now(UTC).isoformat(timespec="seconds")
            entry = Entry(
                time=now, purpose=purpose, epsilon=epsilon, delta=delta, key=key, answer=answer
            )
            ledger_file.write(self.path, replace(book, entries=(*book.entries, entry)))
        return answer

    def _require(self, book: Book, epsilon: float, delta: float) -> None:
        left = _balance(book)
        if epsilon > left.remaining_epsilon or delta > left.remaining_delta:
            raise BudgetError(
                f"This needs {_shown(epsilon, delta)}, and the budget in {self.path} has "
                f"{_shown(left.remaining_epsilon, left.remaining_delta)} left. Nothing was "
                "spent. Ask for less, or reuse an earlier answer."
            )


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    if path in _held.get():
        raise LedgerError("draw must not spend from the ledger that is calling it.")
    name = path.with_name(f".{path.name}.lock")
    lock = FileLock(name, timeout=_LOCK_SECONDS, mode=0o600)
    try:
        lock.acquire(poll_interval=0.01)
    except Timeout:
        raise LedgerError(
            f"Another process has held {path} for {_LOCK_SECONDS} seconds. Let it end, or stop it."
        ) from None
    token = _held.set(_held.get() | {path})
    try:
        yield
    finally:
        _held.reset(token)
        lock.release()


def _shown(epsilon: float, delta: float) -> str:
    return f"epsilon {epsilon} and delta {delta}"


def _as_json(answer: Any) -> Any:
    try:
        return json.loads(json.dumps(answer, allow_nan=False))
    except (TypeError, ValueError):
        raise LedgerError(
            "draw must return what JSON can hold, with no NaN or array. Nothing was spent."
        ) from None


def _balance(book: Book) -> Balance:
    fields: dict[str, float] = {}
    for name in ("epsilon", "delta"):
        total = getattr(book, name)
        spent = sum((decimal(getattr(each, name)) for each in book.entries), Fraction())
        remaining = float(left := max(decimal(total) - spent, Fraction()))
        if decimal(remaining) > left:
            remaining = math.nextafter(remaining, 0)
        fields |= {f"total_{name}": total, f"spent_{name}": float(spent)}
        fields[f"remaining_{name}"] = remaining
    return Balance(**fields)
