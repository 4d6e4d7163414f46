"""A fit whose input has been checked, ready for its noise."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from fedmeta.privacy import Ledger, LedgerError, PrivacyError
from fedmeta.privacy.values import Floats
from fedmeta.release.models.model import ReleasedModel

Draw = Callable[[], Floats]


def _as_weights(blank: ReleasedModel, weights: Floats) -> ReleasedModel:
    return replace(blank, weights=weights.tolist())


@dataclass(frozen=True)
class Plan:
    """A plan holds the private rows, so it is never kept or shown.

    Attributes:
        blank: The model without its weights. All of it is public before the draw.
        noisy: Draws the private statistics. Each call spends the price again.
        exact: Returns the statistics without privacy, for the audit.
        finish: Makes the model from `blank` and the statistics, and sees no row. By default the
            statistics are the weights.
    """

    blank: ReleasedModel
    noisy: Draw = field(repr=False)
    exact: Draw = field(repr=False)
    finish: Callable[[ReleasedModel, Floats], ReleasedModel] = _as_weights

    def named(self, columns: list[str] | None, target: str | None = None) -> Self:
        return replace(self, blank=replace(self.blank, columns=columns, target=target))

    def draw(self) -> ReleasedModel:
        return self.finish(self.blank, self.noisy())

    def unprotected(self) -> ReleasedModel:
        return self.finish(self.blank, self.exact())

    def charge(self, ledger: Ledger, key: str | None = None) -> ReleasedModel:
        """Record the model and its cost in the ledger, then return it. A known key is free."""
        blank = self.blank
        subject = blank.target or ", ".join(blank.columns or [])
        stored = ledger.spend(
            epsilon=blank.epsilon,
            delta=blank.delta,
            purpose=f"{blank.kind} model" + (f" of {subject}" if subject else ""),
            key=key,
            draw=lambda: self.draw().document(),
        )
        try:
            model = ReleasedModel.from_document(stored)
        except PrivacyError:
            if key is None:
                raise
        else:
            if replace(model, weights=[], frequencies=blank.frequencies) == blank:
                return model
        raise LedgerError(
            f"The key {key!r} names another release. Nothing was spent. Use a new key."
        )
