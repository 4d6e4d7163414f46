"""Conv4's forward and backward passes over `scratch.weights`, and the inner loop."""

import numpy as np

from fedmeta.arrays import Floats, Indices
from fedmeta.learning.conv4 import BLOCKS, FILTERS
from fedmeta.learning.cpu.jit import kernel
from fedmeta.learning.cpu.layers import adam, head_backward, normalize, normalize_backward
from fedmeta.learning.cpu.plan import Plan, Scratch
from fedmeta.learning.cpu.products import multiply, transpose_taps


@kernel
def forward(plan: Plan, scratch: Scratch, pixels: Floats, batch: Indices, support: int) -> None:
    """Embed `pixels[batch]` into `scratch.features`."""
    images, patches, table = len(batch), scratch.patches, plan.patch_pixels
    for position in range(len(table)):
        for tap in range(9):
            pixel = table[position, tap]
            for image in range(images):
                value = pixels[batch[image], pixel] if pixel >= 0 else np.float32(0)
                patches[(position * images + image) * 9 + tap] = value

    x, depth, stride = patches, 9, images * FILTERS
    for block in range(BLOCKS):
        start, end = plan.starts[block] * stride, plan.starts[block + 1] * stride
        filters = scratch.weights[plan.offsets[3 * block] :]
        affine = scratch.weights[plan.offsets[3 * block + 1] :]
        convolved = scratch.convolved[start:end]
        multiply(convolved, x, filters, plan.forward[block], images, depth, False)
        x, depth = scratch.activated[start:end], FILTERS
        normalize(x, convolved, affine, scratch.statistics[block], images, support)

    features, positions = scratch.features, len(x) // stride
    for position in range(positions):
        for image in range(images):
            for channel in range(FILTERS):
                value = x[position * stride + image * FILTERS + channel]
                features[image, channel * positions + position] = value


@kernel
def backward(plan: Plan, scratch: Scratch, images: int) -> None:
    """Carry `scratch.feature_gradient` back through the last `forward`, to `scratch.gradient`."""
    stride = images * FILTERS
    errors = scratch.errors[plan.starts[-2] * stride : plan.starts[-1] * stride]
    feature_gradient, positions = scratch.feature_gradient, len(errors) // stride
    for position in range(positions):
        for image in range(images):
            for channel in range(FILTERS):
                value = feature_gradient[image, channel * positions + position]
                errors[position * stride + image * FILTERS + channel] = value

    for block in range(BLOCKS - 1, -1, -1):
        start, end = plan.starts[block] * stride, plan.starts[block + 1] * stride
        filters, affine = plan.offsets[3 * block], plan.offsets[3 * block + 1]
        errors = scratch.errors[start:end]
        normalize_backward(
            errors,
            scratch.gradient[affine:],
            scratch.convolved[start:end],
            scratch.weights[affine:],
            scratch.statistics[block],
        )
        x, rows = scratch.patches, 9
        if block > 0:
            below = plan.starts[block - 1] * stride
            x, rows = scratch.activated[below:start], FILTERS
            transpose_taps(scratch.transposed, scratch.weights[filters:])
            out, passes = scratch.errors[below:start], plan.input_gradient[block]
            multiply(out, errors, scratch.transposed, passes, images, FILTERS, False)
        out, passes = scratch.gradient[filters:], plan.filter_gradient[block]
        multiply(out, x, errors, passes, rows, images, True)


@kernel
def descend(
    plan: Plan,
    scratch: Scratch,
    moment: Floats,
    steps_taken: int,
    pixels: Floats,
    batches: Indices,
    batch_labels: Indices,
    rate: float,
) -> None:
    """Take one supervised Adam step per row of `batches`."""
    images, head = batches.shape[1], plan.offsets[3 * BLOCKS]
    for step in range(len(batches)):
        forward(plan, scratch, pixels, batches[step], images)
        head_backward(
            scratch.feature_gradient[:images],
            scratch.gradient[head:],
            scratch.features[:images],
            scratch.weights[head:],
            batch_labels[step],
        )
        backward(plan, scratch, images)
        adam(scratch.weights, moment, scratch.gradient, steps_taken + step + 1, rate)
