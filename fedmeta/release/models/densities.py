"""The private histogram and kernel density, which protect whole rows.

Both describe the rows that have a value. The number of those rows is private, so it gets noise
together with the other statistics. That costs no more ε, because emptying a row moves the other
statistics less than changing it does.
"""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.privacy import Laplace, PrivacyError, checks, samplers
from fedmeta.privacy.values import Floats
from fedmeta.release.models.features import MOST_FREQUENCIES, Features, blocks
from fedmeta.release.models.inputs import Box, Rows, checked_epsilon, matrix
from fedmeta.release.models.kernels import NORMAL_MARGIN, SLACK, PathNoise
from fedmeta.release.models.model import MOST_BINS, ReleasedModel
from fedmeta.release.models.plan import Plan


def plan_histogram(X: ArrayLike, *, epsilon: float, bounds_X: Any, bins: int = 20) -> Plan:
    """The statistics are each bin's count, and then the count of missing values."""
    epsilon, values = checked_epsilon(epsilon), matrix(X, nan=True)
    if values.shape[1] != 1:
        raise PrivacyError("A histogram takes one column. For several, use a kernel density.")
    box, bins = Box.of("bounds_X", bounds_X), checks.whole("bins", bins, 1, MOST_BINS)
    laplace = Laplace(epsilon=epsilon, sensitivity=2)
    blank = ReleasedModel(
        kind="histogram",
        epsilon=epsilon,
        rows=len(values),
        settings={"bins": bins, "sensitivity": 2},
        bounds_X=box.listed(),
    )
    places = np.searchsorted(blank.edges[1:-1], values[:, 0], side="right")
    tally = np.bincount(np.where(np.isnan(values[:, 0]), bins, places), minlength=bins + 1)

    def finish(blank: ReleasedModel, statistics: Floats) -> ReleasedModel:
        counts, present = statistics[:-1].clip(0), blank.rows - max(statistics[-1], 0)
        if total := counts.sum():
            shares = counts / total
            # A share is off by its count's noise, and by the total's error in proportion to it.
            tallest = shares.max()
            error = laplace.margin() * math.hypot(1, tallest) + tallest * abs(total - present)
            share_margin = min(error / total, 1)
        else:
            shares, share_margin = np.full(bins, 1 / bins), 1
        margin = float(share_margin * bins / box.width[0])
        return replace(blank, weights=shares.tolist(), margin=margin)

    return Plan(blank, lambda: laplace.release(tally), lambda: tally.astype(np.float64), finish)


def plan_density(
    X: ArrayLike,
    *,
    epsilon: float,
    delta: float,
    bounds_X: Any,
    bandwidth: Any = None,
    frequencies: int = MOST_FREQUENCIES,
    calibration: str = "analytic",
) -> Plan:
    """The statistics are each feature's sum, and then a multiple of the count of complete rows.

    With a δ the noise is a Gaussian process. With δ = 0 each statistic gets Laplace noise.
    """
    epsilon, delta = checked_epsilon(epsilon), checks.share("delta", delta, zero=True)
    rows = Rows(X, bounds_X)
    n, d = rows.X.shape
    scott = rows.box.width / 6 * n ** (-1 / (d + 4))  # as if the bounds were six deviations apart
    features = Features(rows.box, scott if bandwidth is None else bandwidth, frequencies)
    log_peak = -np.log(features.bandwidth).sum() - d * math.log(math.tau) / 2
    if abs(log_peak) > 300:
        raise PrivacyError("In these units the density does not fit a float. Rescale the columns.")
    peak = math.exp(log_peak)

    # `count_scale` is the largest that keeps emptying a row within the sensitivity.
    if delta:
        # The kernel is not negative, so two rows' features are √2 apart. Random ones can be 2.
        sensitivity = math.sqrt(2) if features.on_grid else 2.0
        count_scale = math.sqrt(sensitivity**2 - 1)
        sigma = sensitivity * SLACK * PathNoise(epsilon, delta, calibration).multiplier
        noise_margin = NORMAL_MARGIN * sigma
    else:
        # A wave's cosine and sine move by 2√2 times its amplitude at most, together.
        sensitivity = math.sqrt(2) * float(features.amplitudes.sum())
        count_scale = sensitivity / 2
        laplace = Laplace(epsilon=epsilon, sensitivity=sensitivity * SLACK)
        noise_margin = laplace.margin()

    @cache
    def exact() -> Floats:
        kept = rows.X[rows.complete]
        parts = (features(kept[part]).sum(axis=0) for part in blocks(len(kept)))
        return np.append(sum(parts, np.zeros(len(features.amplitudes))), count_scale * len(kept))

    def noisy() -> Floats:
        return samplers.gaussian(exact(), sigma) if delta else laplace.release(exact())

    def finish(blank: ReleasedModel, statistics: Floats) -> ReleasedModel:
        complete = float(np.clip(statistics[-1] / count_scale, 1, n))
        weights = statistics[:-1] * features.amplitudes / complete
        # The count's noise moves the density in proportion to its height. That is at most the sum
        # of the waves' amplitudes, and at most one kernel's peak.
        height = min(np.hypot(*weights.reshape(2, -1)).sum(), 1)
        margin = noise_margin * math.hypot(1, height / count_scale) / complete
        return replace(blank, weights=(weights * peak).tolist(), margin=margin * peak)

    blank = ReleasedModel(
        kind="density",
        epsilon=epsilon,
        delta=delta,
        rows=n,
        settings=features.facts() | {"sensitivity": sensitivity * (peak / n)},
        bounds_X=rows.box.listed(),
        frequencies=features.frequencies.tolist(),
    )
    return Plan(blank, noisy, exact, finish)
