"""What several people learn by pooling independent answers to one question.

k answers cost kε together. Giving everyone the same stored answer, by a ledger's key, costs ε.
"""

import math
from typing import Any

import numpy as np
import scipy  # its submodules load on first use
from numpy.typing import ArrayLike

from fedmeta.privacy import checks
from fedmeta.privacy.additive import Additive
from fedmeta.privacy.errors import PrivacyError
from fedmeta.privacy.geometric import Geometric, PreRounded
from fedmeta.privacy.staircase import Staircase
from fedmeta.privacy.values import Floats, Seed, floats

__all__ = ["approximate_loss", "median_loss", "simulate_loss", "staircase_estimate"]

_MOST_ANSWERS, _MOST_POINTS = 100_001, 20_000_000
_PIECES = 2000
_NEGLIGIBLE = 1e-13


def _median_tail(mechanism: Additive, answers: int, sizes: ArrayLike) -> Any:
    """The probability that more than half of the noises are above each size."""
    half = (answers + 1) // 2
    return scipy.special.betainc(half, half, mechanism.tail(sizes))


def median_loss(
    mechanism: Additive | PreRounded, *, answers: int, value: ArrayLike = 0, whole: bool = False
) -> float:
    """Return the mean absolute error of the median of an odd number of answers, with no sampling.

    Example:
        >>> laplace = Laplace(epsilon=math.log(5), sensitivity=1)
        >>> round(collusion.median_loss(laplace, answers=25), 4)
        0.111

    Args:
        mechanism: What each answer came from.
        answers: How many are pooled.
        value: The true answer, or several to average over. Only `PreRounded` depends on it.
        whole: The true answer is known to be an integer, so the median is rounded to one.
    """
    if checks.whole("answers", answers, 1, _MOST_ANSWERS) % 2 == 0:
        raise PrivacyError("answers must be odd. For an even number, use simulate_loss.")
    if isinstance(mechanism, PreRounded):
        if whole:
            raise PrivacyError("whole is not for PreRounded, whose answers are rounded already.")
        noise = mechanism.noise
        rounding = np.abs(mechanism.rounded(value) - floats("value", value)).mean()
        unmoved = 1 - 2 * _median_tail(noise, answers, 0)
        return float(median_loss(noise, answers=answers) + unmoved * rounding)
    half = (answers + 1) // 2
    reach = mechanism.margin(1 - 2 * scipy.special.betaincinv(half, half, _NEGLIGIBLE))
    if math.isinf(reach):
        return math.inf
    step = 1 if whole else mechanism.step if isinstance(mechanism, Geometric) else 0
    if reach < step * 1000 * _PIECES:  # on a finer lattice, the sum is as good as the integral
        middles = (np.arange(round(reach / step) + 1) + 0.5) * step
        return float(2 * step * _median_tail(mechanism, answers, middles).sum())
    if not reach:
        return 0.0
    edges = np.linspace(0, reach, _PIECES)
    if isinstance(mechanism, Staircase) and reach / mechanism.sensitivity < _PIECES:
        stairs = np.arange(reach / mechanism.sensitivity)
        corners = np.append(stairs, stairs + mechanism.gamma) * float(mechanism.sensitivity)
        edges = np.union1d(edges, corners)
    nodes, weights = np.polynomial.legendre.leggauss(12)
    widths = np.diff(edges)
    sizes = edges[:-1, None] + widths[:, None] * (nodes + 1) / 2
    return float(widths @ _median_tail(mechanism, answers, sizes) @ weights)


def approximate_loss(mechanism: Additive, *, answers: int) -> float:
    """Return the median's loss for many answers, 1/(f(0)·√(2πk)), where f is the density.

    For geometric noise this is the published formula, and it is wrong: the true loss falls
    exponentially.
    """
    answers = checks.whole("answers", answers, 1, 2**53)
    step = mechanism.step if isinstance(mechanism, Geometric) else 1
    peak = float(mechanism.density(0))
    return step / peak / math.sqrt(math.tau * answers) if peak else math.inf


def staircase_estimate(mechanism: Staircase, answers: ArrayLike) -> Any:
    """Return the likeliest true value, whose error falls like 1/k where the median's is 1/√k.

    Args:
        mechanism: What the answers came from.
        answers: Shape (k,), or (trials, k) for an estimate from each row.
    """
    given = floats("answers", answers)
    if given.ndim not in (1, 2):
        raise PrivacyError("answers must be a flat list, or a matrix with a row for each trial.")
    rows = np.atleast_2d(given)
    centres = np.median(rows, axis=1, keepdims=True)
    rows = (rows - centres) / float(mechanism.sensitivity)
    # Each answer's count of drops is within 1 of its distance, which bounds where the best lies.
    reach = min(2 * np.abs(rows).mean(axis=1).max() + 1, np.abs(rows).max() + 1)
    if rows.shape[1] * reach > _MOST_POINTS / 8:
        raise PrivacyError("The answers span too many stairs to search. Use their median.")
    stairs = math.ceil(reach)
    batches = np.array_split(rows, min(len(rows), rows.size * stairs // 100_000 + 1))
    best = np.concatenate([_likeliest(each, mechanism.gamma, stairs) for each in batches])
    estimates = centres[:, 0] + best * float(mechanism.sensitivity)
    return estimates if given.ndim == 2 else float(estimates[0])


def _likeliest(rows: Floats, gamma: float, stairs: int) -> Floats:
    """Return the middle of each row's likeliest interval, by sweeping the densities' steps."""
    ahead = np.floor(np.abs(rows))[:, :, None] + np.arange(-stairs - 1, stairs + 2)
    # Only steps within `stairs` of 0 matter, and these are all of them, with some to spare.
    offsets = np.maximum(ahead, 0) + gamma
    points = np.concatenate([rows[:, :, None] - offsets, rows[:, :, None] + offsets], axis=2)
    gains = np.concatenate([ahead >= 0, -1 * (ahead >= 0)], axis=2).reshape(len(rows), -1)
    points = np.clip(points, -stairs, stairs).reshape(len(rows), -1)
    order = np.argsort(points, axis=1, kind="stable")
    points = np.take_along_axis(points, order, axis=1)
    heights = np.cumsum(np.take_along_axis(gains, order, axis=1), axis=1)[:, :-1].astype(float)
    if gamma > 1e-12:  # otherwise floats cannot tell a stair's top from a point
        heights[np.diff(points, axis=1) == 0] = -np.inf
    # Among equally likely intervals, take the one nearest the median.
    middles = (points[:, 1:] + points[:, :-1]) / 2
    best = np.argmax(heights - np.abs(middles) / (2 * stairs), axis=1)
    return np.asarray(middles[np.arange(len(rows)), best])


def simulate_loss(
    mechanism: Additive | PreRounded,
    *,
    answers: int,
    trials: int = 10_000,
    likeliest: bool = False,
    value: float = 0,
    seed: Seed,
) -> float:
    """Estimate the mean absolute error of pooled answers, from seeded noise.

    They are pooled by their median, or with `likeliest` by `staircase_estimate`.
    """
    answers = checks.whole("answers", answers, 1, _MOST_ANSWERS)
    value = checks.finite("value", value)
    trials = checks.whole("trials", trials, 1, _MOST_POINTS // answers)
    drawn = mechanism.simulate(value, (trials, answers), seed=seed)
    if not likeliest:
        return float(np.abs(np.median(drawn, axis=1) - value).mean())
    if not isinstance(mechanism, Staircase):
        raise PrivacyError("likeliest is for Staircase only.")
    return float(np.abs(staircase_estimate(mechanism, drawn) - value).mean())
