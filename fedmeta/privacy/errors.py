"""The errors that mechanisms, queries and ledgers raise."""

from fedmeta.core.errors import FedmetaError


class PrivacyError(FedmetaError):
    """A parameter or a value cannot be used. Nothing was released."""


class LedgerError(PrivacyError):
    """A ledger is missing or damaged, or cannot be used as asked."""


class BudgetError(LedgerError):
    """A charge would overspend the budget."""
