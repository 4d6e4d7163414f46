"""An episode as an attack sees it, to alter what its client trains on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedmeta.core.arrays import Indices, Rng
from fedmeta.core.lazy import Tensor, torch
from fedmeta.data import episodes
from fedmeta.data.tensors import as_array, as_tensor


@dataclass(frozen=True)
class Examples:
    images: Tensor  # floats from 0 to 1, of shape (count, channels, size, size)
    labels: Indices


Alteration = Callable[[Examples, Rng], Examples]


def altered(sample: episodes.Sampler, alter: Alteration, rng: Rng) -> episodes.Examples:
    """Draw an episode, and return what `alter` makes of it, in the layout of the engines."""
    episode = sample(rng)
    given = Examples(as_tensor(episode.images), episode.labels.copy())
    result = alter(given, rng)
    images, labels = torch.as_tensor(result.images), np.asarray(result.labels)
    wanted = (len(labels), *given.images.shape[1:])
    if images.shape != wanted or not images.is_floating_point():
        raise TypeError(
            f"`alter` must return a float image for each label, in a tensor of shape {wanted}, "
            f"and not {images.dtype} of shape {tuple(images.shape)}"
        )
    return replace(episode, images=as_array(images), labels=labels)
