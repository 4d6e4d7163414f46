"""Images as PyTorch has them, (count, channels, size, size), and as they are stored.

Stored images are (count, row, column), and then any colours.
"""

from typing import NamedTuple

import numpy as np

from fedmeta.core.arrays import Floats
from fedmeta.core.lazy import Tensor, torch


class Batch(NamedTuple):
    images: Tensor  # floats from 0 to 1, of shape (count, channels, size, size)
    labels: Tensor  # from 0 to ways - 1


def channels_first(images: Tensor) -> Tensor:
    """No image is as narrow as it has channels, so the shape tells the layout."""
    if images.ndim == 3:
        return images[:, None]
    return images.permute(0, 3, 1, 2) if images.shape[3] < images.shape[1] else images


def as_tensor(images: Floats, device: str = "cpu") -> Tensor:
    """Return a copy of stored images as (count, channels, size, size)."""
    shared = torch.from_numpy(np.require(images, requirements=["C", "W"]))
    return channels_first(shared).to(device, copy=True, memory_format=torch.contiguous_format)


def as_array(images: Tensor) -> Floats:
    """Invert `as_tensor`."""
    array = images.float().numpy(force=True)
    return np.ascontiguousarray(array[:, 0] if array.shape[1] == 1 else array.transpose(0, 2, 3, 1))
