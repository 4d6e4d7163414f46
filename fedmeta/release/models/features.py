"""The Gaussian kernel as a finite sum of waves: φ(x)·φ(x') ≈ k(x, x'), and ‖φ(x)‖ = 1.

Independent normal noise on a function's weights is then one sample path of the Gaussian process
with the model's own kernel. So the path is drawn once, and saved without any row.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedmeta.privacy import checks
from fedmeta.privacy.errors import PrivacyError
from fedmeta.privacy.values import Floats
from fedmeta.release.models.inputs import Box, per_column

MOST_FREQUENCIES = 2048
_BLOCK = 2048  # rows
_REACH = 5  # deviations, past which a Gaussian is taken for 0


def blocks(rows: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, rows, _BLOCK))


def waves(scaled: Floats, frequencies: Floats) -> Floats:
    """Return cosines, then sines: (rows, columns) and (count, columns) give (rows, 2·count)."""
    phases = scaled @ frequencies.T
    return np.hstack([np.cos(phases), np.sin(phases)])


class Features:
    """Public features of rows in [-1, 1].

    Attributes:
        bandwidth: In the columns' own units.
        amplitudes: One for each cosine, then the same for each sine.
        on_grid: The frequencies are a full grid, which gives the kernel to 1e-4. Otherwise they
            are random, and give it to about 1/√count.
    """

    def __init__(self, box: Box, bandwidth: Any, most: int) -> None:
        most = checks.whole("frequencies", most, 1, MOST_FREQUENCIES)
        own = per_column("bandwidth", bandwidth, len(box.width))
        if not ((own >= box.width * 1e-6) & (own * 1e-6 <= box.width) & (own > 0)).all():
            raise PrivacyError("bandwidth must be from 1e-6 to 1e6 times the width of the bounds.")
        scaled = own / box.width * 2
        grid = _grid(scaled, most)
        self.bandwidth, self.on_grid = own, grid is not None
        if grid is not None:
            # Each frequency but 0 stands for its negative too.
            power = np.exp(-np.square(grid).sum(axis=1) / 2) * np.where(grid.any(axis=1), 2, 1)
            self.frequencies: Floats = grid / scaled
            self.amplitudes: Floats = np.tile(np.sqrt(power / power.sum()), 2)
        else:
            # The guarantee holds for any frequencies that ignore the data, so they need no secrecy.
            self.frequencies = np.random.default_rng(0).normal(size=(most, len(own))) / scaled
            self.amplitudes = np.full(2 * most, 1 / math.sqrt(most))

    def __call__(self, scaled: Floats) -> Floats:
        return waves(scaled, self.frequencies) * self.amplitudes

    def facts(self) -> dict[str, Any]:
        return {
            "bandwidth": self.bandwidth.tolist(),
            "features": "grid" if self.on_grid else "random",
        }


def _grid(bandwidth: Floats, most: int) -> Floats | None:
    """Return half of the kernel's Fourier series, in units of 1/bandwidth, if it is short enough.

    Its period leaves `_REACH` bandwidths between one end of the bounds and the other's next copy.
    """
    spacing = math.tau / (2 / bandwidth + _REACH)
    counts = [int(_REACH / each) for each in spacing]
    if len(counts) > 3 or math.prod(2 * count + 1 for count in counts) > 8 * most:
        return None
    axes = [
        np.arange(-count, count + 1) * step for count, step in zip(counts, spacing, strict=True)
    ]
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(counts))
    half = points[len(points) // 2 :]
    half = half[np.linalg.norm(half, axis=1) <= _REACH]
    return half if len(half) <= most else None
