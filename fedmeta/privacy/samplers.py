"""The samplers behind real releases. None takes a seed.

OpenDP adds discrete noise to a value exactly and rounds only the sum, so the low bits of a result
say nothing about the value. Numbers that its types cannot hold go to `integer_samplers`, which draw
from the same distributions.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.core.extras import require
from fedmeta.privacy import checks, integer_samplers
from fedmeta.privacy.rational import LARGEST, Exact, above, cell, nearest, strictest
from fedmeta.privacy.values import Floats, floats

__all__ = ["gaussian"]

_FINEST = Fraction(1, 2**1074)  # every float is a multiple of it
# Up to this scale, noise overflows 64 bits with a probability under e^-8000.
_WIDEST_INTEGER_SCALE = 2**50


def require_opendp() -> None:
    require("opendp", "privacy", "A private release")


@cache
def _opendp() -> ModuleType:
    require_opendp()
    # Its prelude would load scikit-learn, which takes longer than most commands do.
    import opendp.domains
    import opendp.measurements
    import opendp.measures
    import opendp.metrics
    import opendp.mod

    opendp.mod.enable_features("contrib")
    return opendp


def _float_vectors(size: int | None = None) -> Any:
    domains = _opendp().domains
    return domains.vector_domain(domains.atom_domain(T=float, nan=False), size=size)


@lru_cache
def _laplace(scale: float) -> Any:
    dp = _opendp()
    return dp.measurements.make_laplace(_float_vectors(), dp.metrics.l1_distance(T=float), scale)


@lru_cache
def _integer_laplace(scale: float) -> Any:
    dp = _opendp()
    integers = dp.domains.vector_domain(dp.domains.atom_domain(T="i64"))
    return dp.measurements.make_geometric(integers, dp.metrics.l1_distance(T="i64"), scale)


@lru_cache
def _gaussian(sigma: float, size: int | None = None, exponent: int | None = None) -> Any:
    dp = _opendp()
    distance = dp.metrics.l2_distance(T=float)
    return dp.measurements.make_gaussian(_float_vectors(size), distance, sigma, k=exponent)


@lru_cache
def _softmax(scale: float) -> Any:
    dp = _opendp()
    # This measure selects the exponential mechanism. The pure one would select permute-and-flip.
    measure = dp.measures.zero_concentrated_divergence()
    distance = dp.metrics.linf_distance(T=float)
    return dp.measurements.make_noisy_max(_float_vectors(), distance, measure, scale)


@lru_cache
def _response(categories: int, epsilon: float) -> Any:
    """Return None if ε is so small that no float can state the chance of the truth."""
    dp = _opendp()
    truth = 1 / (1 + (categories - 1) * math.exp(-epsilon))
    truth *= 1 - 2**-48  # OpenDP rounds the ε that it certifies up
    if truth * categories <= 1 + 2**-48:
        return None
    respond = dp.measurements.make_randomized_response(list(range(categories)), truth)
    return respond if respond.map(1) <= strictest(epsilon) else None


def _fit_floats(*numbers: Exact) -> bool:
    return all(nearest(each) == each for each in numbers)


@lru_cache
def _widened(scale: Fraction) -> Fraction:
    """Round a scale up to a float, so that OpenDP and the integer samplers use the same one."""
    return Fraction(above(scale)) if scale <= LARGEST else scale


def _add(
    values: Sequence[Exact],
    scale: Fraction,
    measurement: Callable[[float], Any],
    sampler: Callable[[Fraction], int],
) -> list[float]:
    require_opendp()
    scale = _widened(scale)
    if _fit_floats(scale, *values):
        noisy = measurement(float(scale))(np.array(values, dtype=np.float64))
    else:
        noisy = [(cell(each, _FINEST) + sampler(scale / _FINEST)) * _FINEST for each in values]
    return [nearest(each) for each in noisy]


def add_laplace(values: Sequence[Exact], scale: Fraction) -> list[float]:
    return _add(values, scale, _laplace, integer_samplers.laplace)


def add_gaussian(values: Sequence[Exact], sigma: Fraction) -> list[float]:
    return _add(values, sigma, _gaussian, integer_samplers.gaussian)


def add_geometric(values: Sequence[int], scale: Fraction) -> list[int]:
    require_opendp()
    if scale <= _WIDEST_INTEGER_SCALE:
        noise = _integer_laplace(above(scale))(np.zeros(len(values), dtype=np.int64))
    else:
        noise = [integer_samplers.laplace(scale) for _ in values]
    return [value + int(each) for value, each in zip(values, noise, strict=True)]


def choose(scores: Sequence[Exact], scale: Fraction) -> int:
    """Draw an index with weight e^(score/scale)."""
    require_opendp()
    scale = _widened(scale)
    if _fit_floats(scale, *scores):
        return int(_softmax(float(scale))(np.array(scores, dtype=np.float64)))
    return integer_samplers.choice([Fraction(each) for each in scores], scale)


def respond(truths: Sequence[int], categories: int, epsilon: float) -> list[int]:
    """Draw a category for each truth, which has e^ε times the weight of any other."""
    if (measurement := _response(categories, epsilon)) is not None:
        return [int(measurement(truth)) for truth in truths]
    return [integer_samplers.response(truth, categories, strictest(epsilon)) for truth in truths]


def gaussian(values: ArrayLike, sigma: float) -> Floats:
    """Add Gaussian noise to every entry of an array, with OpenDP's sampler.

    It is for callers with an accountant of their own; `Gaussian` finds sigma from ε and δ. For
    speed, entries are first rounded to a grid no coarser than sigma/2^64. For n entries that adds
    at most sigma·√n/2^64 to the L2 sensitivity.

    Example:
        >>> noisy = samplers.gaussian(sum_of_clipped_updates, noise_multiplier * clip)

    Returns:
        A new float64 array of the same shape.

    Raises:
        PrivacyError: sigma is not positive, or an entry is not finite.
        ConfigError: OpenDP is not installed.
    """
    sigma, array = checks.positive("sigma", sigma), floats("values", values)
    exponent = max(math.frexp(sigma)[1] - 65, -1074)
    noisy = _gaussian(sigma, array.size, exponent)(array.ravel())
    return np.clip(np.array(noisy, dtype=np.float64), -LARGEST, LARGEST).reshape(array.shape)
