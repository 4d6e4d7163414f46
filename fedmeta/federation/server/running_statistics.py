"""Aggregating running statistics, which clients measure and do not train."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_VARIANCES = ("running_var", "moving_variance")
_OTHERS = ("running_mean", "moving_mean", "num_batches_tracked")

_OUTLYING = 10  # times as far from the median as a typical client is
_NORM_EPSILON = 1e-5  # what batch normalisation adds to a variance


def statistics_in(state: Mapping[str, NDArray[Any]]) -> tuple[set[str], set[str]]:
    """Return the names of a model's running statistics, and of the variances among them."""
    variances = {name for name in state if name.endswith(_VARIANCES)}
    others = {name for name in state if name.endswith(_OTHERS)}
    # A list of arrays has numbers for names. There PyTorch's batch normalisation is known by its
    # order: a mean, a variance and an integer counter.
    listed = [name for name in state if name.isdecimal()]
    for mean, variance, counter in zip(listed, listed[1:], listed[2:], strict=False):
        is_counter = state[counter].dtype.kind == "i" and state[counter].size == 1
        is_pair = state[mean].ndim == 1 and state[mean].shape == state[variance].shape
        if is_counter and is_pair and (state[variance] >= 0).all():
            others.add(mean)
            variances.add(variance)
    return others | variances, variances


def robust_statistic(
    current: NDArray[Any], values: NDArray[Any], accepted: Sequence[int], *, is_variance: bool
) -> NDArray[Any]:
    """Return each entry's median over the clients, kept within the accepted clients' range.

    A rule such as Krum accepts one client, for its weights alone. So if the accepted range lies
    far from what the other clients measured, the median itself is returned.

    Args:
        current: The server's tensor.
        values: The clients' tensors, stacked.
        accepted: The rows of `values` that the defence accepted.
    """
    ordered, count = np.sort(values, axis=0), len(values)
    # Of two middle values one may be hostile, so the server's own value decides between them.
    median: NDArray[Any] = np.clip(current, ordered[(count - 1) // 2], ordered[count // 2])
    kept = values[list(accepted)]
    within: NDArray[Any] = np.clip(median, kept.min(axis=0), kept.max(axis=0))

    def distance(tensor: NDArray[Any]) -> float:
        pair = np.array([tensor, median], np.float64)
        if is_variance:  # a variance near zero does as much harm as a huge one
            pair = np.log(pair + _NORM_EPSILON)
        return float(np.abs(pair[0] - pair[1]).max())

    typical = sorted(map(distance, values))[count // 2]
    return within if distance(within) <= _OUTLYING * typical else median
