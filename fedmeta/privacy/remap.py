"""Optimal post-processing of a noisy count, and optimal mechanisms for counts.

A channel is a matrix whose row i is the distribution of outputs when the true answer is i. The
linear programs meet the privacy constraints only to the solver's tolerance, so their channels are
for analysis and not for release.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # its submodules load on first use
from numpy.typing import ArrayLike, NDArray

from fedmeta.privacy import checks
from fedmeta.privacy.errors import PrivacyError
from fedmeta.privacy.values import Floats, column, floats

__all__ = [
    "Optimum",
    "bayes",
    "geometric_channel",
    "losses",
    "minimax",
    "optimal_bayesian",
    "optimal_minimax",
]

Loss = str | ArrayLike
_LOSSES = {"absolute": np.abs, "squared": np.square, "zero-one": lambda error: error != 0}
_LARGEST_CHANNEL, _LARGEST_PROGRAM, _MOST_CONSTRAINTS = 2000, 100, 50_000


@dataclass(frozen=True, kw_only=True)
class Optimum:
    """A linear program's least loss, and a channel that reaches it."""

    loss: float
    channel: Floats


def geometric_channel(largest: int, *, epsilon: float, sensitivity: int = 1) -> Floats:
    """Return the geometric mechanism on the answers 0 to `largest`, clamped to them."""
    answers = np.arange(checks.whole("largest", largest, 1, _LARGEST_CHANNEL) + 1)
    rate = checks.positive("epsilon", epsilon) / checks.whole("sensitivity", sensitivity, 1, 2**53)
    ratio = math.exp(-rate)
    channel: Floats = ratio ** np.abs(answers[:, None] - answers) / (1 + ratio)
    channel[:, 1:-1] *= -math.expm1(-rate)
    return channel


def losses(channel: ArrayLike, loss: Loss = "absolute") -> Floats:
    """Return each true answer's expected loss, when outputs are taken as they come.

    `loss` is "absolute", "squared", "zero-one", or a square matrix by true answer and guess.
    """
    matrix = _channel(channel)
    if matrix.shape[0] != matrix.shape[1]:
        raise PrivacyError("channel must be square, so that its outputs are answers.")
    return np.asarray((matrix * _loss_matrix(loss, len(matrix))).sum(axis=1))


def bayes(channel: ArrayLike, *, prior: ArrayLike, loss: Loss = "absolute") -> NDArray[np.intp]:
    """Return the guess with the least posterior loss for each output. It costs no privacy.

    Example:
        >>> channel = remap.geometric_channel(5, epsilon=math.log(2))
        >>> remap.bayes(channel, prior=[1] * 6, loss="squared")
        array([1, 1, 2, 3, 4, 4])

    Args:
        channel: Shape (answers, outputs).
        prior: A public weight for each answer.
        loss: As for `losses`. Ties go to the lowest guess.
    """
    matrix, weights = _channel(channel), _prior(prior)
    if len(weights) != len(matrix):
        raise PrivacyError("prior must have one weight for each row of the channel.")
    risks = (weights[:, None] * matrix).T @ _loss_matrix(loss, len(matrix))
    ties = np.isclose(risks, risks.min(axis=1, keepdims=True), rtol=1e-12, atol=0)
    return np.asarray(ties.argmax(axis=1))


def minimax(channel: ArrayLike, *, loss: Loss = "absolute") -> Optimum:
    """Find the randomized remap with the least worst-case loss.

    The result's channel is the remap itself, from outputs to guesses.
    """
    matrix = _channel(channel)
    answers, outputs = matrix.shape
    checks.whole("The channel's largest index", max(matrix.shape) - 1, 1, _LARGEST_PROGRAM)
    risks = matrix[:, :, None] * _loss_matrix(loss, answers)[:, None, :]
    return _solve(risks.reshape(answers, -1), (outputs, answers))


def optimal_bayesian(
    *, prior: ArrayLike, epsilon: float, sensitivity: int = 1, loss: Loss = "absolute"
) -> Optimum:
    """Find the ε-DP mechanism with the least expected loss under a prior over 0, 1, 2..."""
    weights = _prior(prior)
    size = len(weights)
    limits = _privacy_constraints(size - 1, epsilon, sensitivity)
    risk = weights[:, None] * _loss_matrix(loss, size)
    return _solve(risk.reshape(1, -1), (size, size), limits)


def optimal_minimax(
    largest: int, *, epsilon: float, sensitivity: int = 1, loss: Loss = "absolute"
) -> Optimum:
    """Find the ε-DP mechanism with the least worst-case loss on the answers 0 to `largest`."""
    limits, size = _privacy_constraints(largest, epsilon, sensitivity), largest + 1
    risks = scipy.sparse.block_diag(list(_loss_matrix(loss, size)[:, None, :]))
    return _solve(risks, (size, size), limits)


def _privacy_constraints(largest: int, epsilon: float, sensitivity: int) -> Any:
    """Return a row e^-ε·z[i, j] - z[k, j] for each output j and each pair of neighbours i, k."""
    size = checks.whole("The largest answer", largest, 1, _LARGEST_PROGRAM) + 1
    ratio = math.exp(-checks.positive("epsilon", epsilon))
    apart = np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
    reach = checks.whole("sensitivity", sensitivity, 1, 2**53)
    one, other = np.nonzero((apart > 0) & (apart <= reach))
    if len(one) * size > _MOST_CONSTRAINTS:
        raise PrivacyError(
            f"The program would have over {_MOST_CONSTRAINTS:,} constraints. Use fewer answers."
        )
    pairs = scipy.sparse.coo_array(ratio * np.eye(size)[one] - np.eye(size)[other])
    return scipy.sparse.kron(pairs, scipy.sparse.eye(size), "csr")


def _solve(risks: Any, shape: tuple[int, int], limits: Any = None) -> Optimum:
    """Minimise the largest of `risks @ z`, over channels z with `limits @ z ≤ 0`."""
    rows, columns = shape
    bounded = [[scipy.sparse.coo_array(risks), -np.ones((risks.shape[0], 1))]]
    upper = scipy.sparse.block_array(bounded if limits is None else [*bounded, [limits, None]])
    sums = scipy.sparse.kron(scipy.sparse.eye(rows), np.ones((1, columns)))
    found = scipy.optimize.linprog(
        np.append(np.zeros(rows * columns), 1),
        A_ub=upper,
        b_ub=np.zeros(upper.shape[0]),
        A_eq=scipy.sparse.hstack([sums, np.zeros((rows, 1))]),
        b_eq=np.ones(rows),
    )
    if not found.success:
        raise PrivacyError(f"The solver failed: {found.message} Try fewer answers.")
    return Optimum(loss=float(found.fun), channel=np.maximum(found.x[:-1], 0).reshape(shape))


def _channel(channel: ArrayLike) -> Floats:
    matrix = floats("channel", channel)
    if matrix.ndim != 2 or matrix.min() < 0 or not np.allclose(matrix.sum(axis=1), 1):
        raise PrivacyError("channel must be a matrix of probabilities whose rows sum to 1.")
    return matrix


def _prior(prior: ArrayLike) -> Floats:
    weights = column("prior", prior)
    if weights.min() < 0 or not weights.any():
        raise PrivacyError("prior must have no negative weight, and one above 0.")
    weights /= weights.max()
    return np.asarray(weights / weights.sum())


def _loss_matrix(loss: Loss, size: int) -> Floats:
    if isinstance(loss, str):
        measure: Any = _LOSSES[checks.one_of("loss", loss, _LOSSES)]
        return np.asarray(measure(np.subtract.outer(np.arange(size), np.arange(size))), dtype=float)
    matrix = floats("loss", loss)
    if matrix.shape != (size, size) or matrix.min() < 0:
        raise PrivacyError(f"loss must be a {size} by {size} matrix with no negative entry.")
    return matrix
