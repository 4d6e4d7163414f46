"""The private histogram and kernel density, which protect whole rows."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.privacy import Laplace, PrivacyError, checks, queries, samplers
from fedmeta.privacy.bins import tally
from fedmeta.privacy.values import Floats
from fedmeta.release.models.features import MOST_FREQUENCIES, Features, blocks
from fedmeta.release.models.inputs import Box, Rows, checked_epsilon, matrix
from fedmeta.release.models.kernels import NORMAL_MARGIN, SLACK, PathNoise
from fedmeta.release.models.model import MOST_BINS, ReleasedModel
from fedmeta.release.models.plan import Plan


def plan_histogram(X: ArrayLike, *, epsilon: float, bounds_X: Any, bins: int = 20) -> Plan:
    epsilon, values = checked_epsilon(epsilon), matrix(X, nan=True)
    if values.shape[1] != 1:
        raise PrivacyError("A histogram takes one column. For several, use a kernel density.")
    box, bins = Box.of("bounds_X", bounds_X), checks.whole("bins", bins, 1, MOST_BINS)
    margin = Laplace(epsilon=epsilon, sensitivity=2).margin()
    blank = ReleasedModel(
        kind="histogram",
        epsilon=epsilon,
        rows=len(values),
        settings={"bins": bins, "sensitivity": 2},
        bounds_X=box.listed(),
        margin=margin / len(values) * bins / float(box.width[0]),
    )
    binned: dict[str, Any] = {"edges": blank.edges, "categories": None, "rest": True}
    query = queries.histogram(values[:, 0], **binned, epsilon=epsilon, mechanism="laplace")
    return Plan(
        blank,
        lambda: _shares(query.answer()["value"][:-1]),
        lambda: _shares(tally(values[:, 0], **binned)[0][:-1]),
    )


def _shares(counts: list[Any]) -> Floats:
    total = sum(counts)
    return np.array(counts) / total if total else np.full(len(counts), 1 / len(counts))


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
    """With a δ the noise is a Gaussian process. With δ = 0 each weight gets Laplace noise."""
    epsilon, delta = checked_epsilon(epsilon), checks.share("delta", delta, zero=True)
    rows = Rows(X, bounds_X)
    n, d = rows.X.shape
    scott = rows.box.width / 6 * n ** (-1 / (d + 4))  # as if the bounds were six deviations apart
    features = Features(rows.box, scott if bandwidth is None else bandwidth, frequencies)
    log_peak = -np.log(features.bandwidth).sum() - d * math.log(math.tau) / 2
    if abs(log_peak) > 300:
        raise PrivacyError("In these units the density does not fit a float. Rescale the columns.")
    unit = math.exp(log_peak) / n

    if delta:
        # The kernel is not negative, so two rows' features are √2 apart. Random ones can be 2.
        sensitivity = math.sqrt(2) if features.on_grid else 2.0
        sigma = sensitivity * SLACK * PathNoise(epsilon, delta, calibration).multiplier
        margin = NORMAL_MARGIN * sigma
    else:
        # A wave's cosine and sine move by 2√2 times its amplitude at most, together.
        sensitivity = math.sqrt(2) * float(features.amplitudes.sum())
        laplace = Laplace(epsilon=epsilon, sensitivity=sensitivity * SLACK)
        margin = laplace.margin()

    @cache
    def total() -> Floats:
        kept = rows.X[rows.complete]
        parts = (features(kept[part]).sum(axis=0) for part in blocks(len(kept)))
        return sum(parts, np.zeros(len(features.amplitudes)))

    def noisy() -> Floats:
        released = samplers.gaussian(total(), sigma) if delta else laplace.release(total())
        return np.asarray(released * features.amplitudes * unit)

    blank = ReleasedModel(
        kind="density",
        epsilon=epsilon,
        delta=delta,
        rows=n,
        settings=features.facts() | {"sensitivity": sensitivity * unit},
        bounds_X=rows.box.listed(),
        margin=margin * unit,
        frequencies=features.frequencies.tolist(),
    )
    return Plan(blank, noisy, lambda: total() * features.amplitudes * unit)
