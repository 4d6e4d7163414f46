"""A module and images that a Python caller hands over, and giving the module back."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from fedmeta.core.arrays import Floats, Pixels, Rng
from fedmeta.core.errors import DataError
from fedmeta.data.episodes import to_pixels
from fedmeta.data.tensors import as_array, as_tensor
from fedmeta.data.views import any_images
from fedmeta.learning.building import set_tensors
from fedmeta.models.embeddings import PREFIX
from fedmeta.models.module import HandedModel
from fedmeta.models.norms import SupportNorm, batch_norms, estimate_statistics

_LEAST_SIZE = 8
_PAPER, _PAPERS_SHARE = 25, 0.6  # a drawing has at least this share of pixels below that shade
_BATCHES, _BATCH_SIZE = 8, 64  # behind running statistics


def as_classes(given: Iterable[Any] | Mapping[Any, Any]) -> list[Pixels]:
    """Check a tensor of images for each class, or a pair of images and labels, and store them."""
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise DataError("The classes must be a list or a dict, with a tensor of images for each.")
    try:
        parts = [
            _tensor(each) for each in (given.values() if isinstance(given, Mapping) else given)
        ]
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"Each class must be a tensor of images: {error}.") from error
    if len(parts) == 2 and parts[1].shape == parts[0].shape[:1]:
        parts = [parts[0][parts[1] == label] for label in sorted(set(parts[1].tolist()))]
    if len(parts) < 2:
        raise DataError(f"Two or more classes are needed, and there are {len(parts)}.")
    for number, images in enumerate(parts):
        shape = tuple(images.shape)
        is_square = len(shape) == 4 and shape[2] == shape[3] >= _LEAST_SIZE
        if not (is_square and shape[0] and shape[1] in (1, 3) and shape[1:] == parts[0].shape[1:]):
            raise DataError(
                f"Class {number} has the shape {shape}. Each needs (count, channels, size, size), "
                f"with 1 or 3 channels and one size of {_LEAST_SIZE} or more."
            )
        if images.dtype != torch.uint8 and not ((images >= 0) & (images <= 1)).all():
            raise DataError(
                f"Class {number} has values outside 0 to 1. Let the module itself normalise them."
            )
    return [to_pixels(as_array(e / 255 if e.dtype == torch.uint8 else e)) for e in parts]


def _tensor(images: Any) -> torch.Tensor:
    if isinstance(images, list | tuple) and images:
        return torch.stack([_tensor(each) for each in images])
    return images.cpu() if isinstance(images, torch.Tensor) else torch.tensor(np.array(images))


def model_for(module: nn.Module, classes: list[Pixels], drawings: bool | None) -> HandedModel:
    side, _, channels = (*classes[0].shape[1:], 1)[:3]
    if drawings is None:
        paper = np.mean([np.mean(each < _PAPER) for each in classes])
        drawings = channels == 1 and bool(paper >= _PAPERS_SHARE)
    return HandedModel(2, side, channels=channels, drawings=drawings, module=module).settled()


def give_back(
    module: nn.Module, model: HandedModel, weights: Floats, classes: list[Pixels], rng: Rng
) -> None:
    """Put trained weights into `module`, with the running statistics that go with them."""
    device = str(next(module.parameters()).device)
    # A frozen tensor is left alone, since the model's copy of it is rounded to float32.
    trained = {**(model.built_in if model.is_blank else {}), **model.tensors(weights)}
    own = {n.removeprefix(PREFIX): each for n, each in trained.items() if n.startswith(PREFIX)}
    set_tensors(module, own, device)
    stale = [name for name in batch_norms(module) if name not in model.template.frozen_norms]
    dtype = next(module.parameters()).dtype
    batches = [any_images(rng, classes, _BATCH_SIZE) for _ in range(_BATCHES)]
    estimate_statistics(module, stale, [as_tensor(each, device).to(dtype) for each in batches])


def keep_statistics(module: nn.Module) -> None:
    """Give running statistics to each normalisation that has none, and so goes by its batch."""
    for norm in batch_norms(module).values():
        if norm.running_mean is None:
            own: Any = (kind for kind in type(norm).__mro__ if not issubclass(kind, SupportNorm))
            norm.__class__ = nn.SyncBatchNorm if type(norm) is SupportNorm else next(own)
            like, width = next(module.parameters()), norm.num_features
            norm.running_mean, norm.running_var = like.new_zeros(width), like.new_ones(width)
            norm.num_batches_tracked = like.new_zeros((), dtype=torch.long)
            norm.track_running_stats = True
