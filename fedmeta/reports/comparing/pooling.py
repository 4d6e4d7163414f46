"""Pooling figures over seeds."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import pandas as pd
from scipy.special import stdtrit


class Pooled(NamedTuple):
    mean: float
    deviation: float | None  # the sample's; None with one seed
    seeds: int  # that have a value
    is_complete: bool  # whether all of them do

    @property
    def interval(self) -> tuple[float, float] | None:
        """A share's 95% interval, by Student. Without any spread it would have no width."""
        if not self.deviation:
            return None
        reach = float(stdtrit(self.seeds - 1, 0.975)) * self.deviation / self.seeds**0.5
        return max(self.mean - reach, 0.0), min(self.mean + reach, 1.0)


def over_seeds(figures: pd.DataFrame, by: list[str]) -> dict[Hashable, Pooled]:
    """Pool each column over the rows that agree in the columns `by`.

    The keys are the values of `by`, followed by the column's name. A group with no value has none.
    """
    values = figures.melt(by, var_name="measure").astype({"value": float})
    groups: Any = values.groupby([*by, "measure"], sort=False)["value"]
    pooled = groups.agg(["mean", "std", "count", "size", "min", "max"])
    return {
        key: Pooled(low if low == high else mean, std if count > 1 else None, count, count == size)
        for key, mean, std, count, size, low, high in pooled.itertuples()
        if count
    }
