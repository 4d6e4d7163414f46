"""Conv4 with other weights in each lane. Nothing here mixes one lane's numbers with another's.

Activations are (lane, channel, image, position). A convolution is then one batched matrix
product, and normalisation sees each lane's channels as channels of their own. Grouped convolutions
would be shorter, but their speed rests on whether cuDNN has a good kernel for the shape.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fedmeta.models.conv4 import BLOCKS, FILTERS, NORM_EPSILON, Conv4

_TAPS = 9


def parts_of(model: Conv4, weights: Tensor) -> list[Tensor]:
    """Cut (lane, parameter) into a (lane, size) view for each of the model's tensors."""
    return list(weights.tensor_split(model.offsets[1:-1], dim=1))


def embed(model: Conv4, parts: Sequence[Tensor], images: Tensor, support: int) -> Tensor:
    """Turn (lane, image, *image_shape) into (lane, image, feature).

    Normalisation uses the statistics of each lane's first `support` images.
    """
    lanes, count = images.shape[:2]
    x = images.reshape(lanes, count, -1, model.channels).permute(0, 3, 1, 2)
    for block, side in enumerate(model.sides[:-1]):
        filters, scale, shift = parts[3 * block : 3 * block + 3]
        x = _convolved(x, side, filters, stride=1 if model.pooled else 2)
        x = _normalised(x, scale, shift, support).relu()
        if model.pooled:
            x = functional.max_pool2d(x.view(-1, count, side, side), 2)
        x = x.view(lanes, FILTERS, count, -1)
    return x.transpose(1, 2).flatten(2)


def supervised_loss(
    model: Conv4, parts: Sequence[Tensor], images: Tensor, labels: Tensor
) -> Tensor:
    """Return the sum of the lanes' mean cross-entropies, whose gradient is each lane's own."""
    lanes, count = labels.shape
    weight, bias = parts[3 * BLOCKS :]
    features = embed(model, parts, images, count)
    logits = torch.baddbmm(bias[:, None], features, weight.view(lanes, model.outputs, -1).mT)
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / count


def lane_bytes(model: Conv4, images: int) -> int:
    """Estimate, from above, the memory that a lane needs for a step on so many images."""
    outputs = [side**2 for side in (model.sides[:-1] if model.pooled else model.sides[1:])]
    inputs = [model.channels] + [FILTERS] * (BLOCKS - 1)
    # Patches are held with their copy or their gradient; so are both outputs of a block.
    each = sum(n * (3 * _TAPS * c + 4 * FILTERS) for n, c in zip(outputs, inputs, strict=True))
    return 4 * (images * (each + 2 * math.prod(model.image_shape)) + 8 * model.parameters)


def _convolved(x: Tensor, side: int, filters: Tensor, stride: int) -> Tensor:
    lanes, channels, count, _ = x.shape
    # As channels of one image, because `unfold` launches a kernel for each image.
    patches = functional.unfold(x.reshape(1, -1, side, side), 3, padding=1, stride=stride)
    patches = patches.view(lanes, channels, count, _TAPS, -1).permute(0, 3, 1, 2, 4)
    rows = _TAPS * channels
    y = torch.bmm(filters.view(lanes, rows, FILTERS).mT, patches.reshape(lanes, rows, -1))
    return y.view(lanes, FILTERS, count, -1)


def _normalised(x: Tensor, scale: Tensor, shift: Tensor, support: int) -> Tensor:
    mean = variance = None
    if support < x.shape[2]:
        variance, mean = torch.var_mean(x[:, :, :support].flatten(0, 1), (1, 2), correction=0)
    return functional.batch_norm(
        x.view(1, scale.numel(), -1),
        mean,
        variance,
        scale.flatten(),
        shift.flatten(),
        training=mean is None,
        eps=NORM_EPSILON,
    ).view(x.shape)
