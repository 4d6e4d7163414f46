"""Smoothing of drawn numbers, so that they are nobody's own.

A draw is moved by a few places in the order of the real values, and is then read off a moving
average of those. Noise on ranks keeps the column's distribution, however skewed it is.
"""

import math

import numpy as np

from fedmeta.core.arrays import Rng
from fedmeta.release.synthetic.variables import Reals
from fedmeta.transparency.pooling import MIN_PEOPLE

_RANK_NOISE = 0.02  # the noise's standard deviation, as a share of the rows
_PEAK = 0.05  # a value that this share of the rows hold, such as 40 hours or no income, is kept


def top_coded(real: Reals) -> Reals:
    """Sort the values, and cut them at the fifth lowest and the fifth highest."""
    ordered = np.sort(real)
    outer = min(MIN_PEOPLE - 1, (len(ordered) - 1) // 2)
    return ordered.clip(ordered[outer], ordered[-1 - outer])


def smoothed(drawn: Reals, real: Reals, rng: Rng) -> Reals:
    """Return the draws, within the top-coded range, with noise on any that equals a real value."""
    ordered = top_coded(real)
    result = drawn.clip(ordered[0], ordered[-1])
    peaks = _peaks(real)
    others = ordered[~np.isin(np.sort(real), peaks)]
    inside = (real >= ordered[0]) & (real <= ordered[-1])
    if np.count_nonzero(inside & ~np.isin(real, peaks)) < MIN_PEOPLE:
        # These are too few to hide among each other, so they mix with the peaks.
        others = ordered
    copied = np.isin(result, others) & ~np.isin(drawn, peaks)
    taken = result[copied]
    ranks = rng.uniform(others.searchsorted(taken), others.searchsorted(taken, side="right"))
    places = rng.normal(ranks, max(MIN_PEOPLE, _RANK_NOISE * len(others))) / len(others)
    places = 1 - abs(places % 2 - 1)  # reflected at 0 and 1
    window = min(MIN_PEOPLE, len(others))
    averages = np.lib.stride_tricks.sliding_window_view(others, window).mean(axis=1)
    result[copied] = np.interp(places, np.linspace(0, 1, len(averages)), averages)
    return result


def rounded(drawn: Reals, real: Reals) -> Reals:
    """Round to the decimals that nearly all real values have, or to fewer if the rest are noise.

    A value that many real rows hold stays as it is.
    """
    # A tenth of the narrowest gap between two percentiles is well within the noise.
    narrowest = np.diff(np.quantile(np.unique(real), np.linspace(0, 1, 101))).min()
    decimals = 1 - math.floor(math.log10(narrowest)) if narrowest > 0 else 12
    shown = real[real != 0]
    for fewer in range(min(decimals, 13)):
        if np.isclose(shown.round(fewer), shown, rtol=1e-13, atol=0).mean() >= 0.95:
            decimals = fewer
            break
    return np.where(np.isin(drawn, _peaks(real)), drawn, drawn.round(decimals) + 0.0)


def is_mostly_kept(real: Reals) -> bool:
    """Tell whether smoothing leaves nearly all values as they are, as on a scale from 1 to 5."""
    present = real[~np.isnan(real)]
    return bool(np.isin(present, _peaks(present)).mean() >= 0.9)


def _peaks(real: Reals) -> Reals:
    values, counts = np.unique(real, return_counts=True)
    return np.asarray(values[counts >= max(MIN_PEOPLE, _PEAK * len(real))])
