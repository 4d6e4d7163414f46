"""The multiplications and additions in a training step's matrix products."""

from fedmeta.models.conv4 import BLOCKS, FILTERS, Conv4


def step_flops(model: Conv4, images: int, *, padding: bool) -> int:
    """Count the forward pass and both gradients. `padding` includes products with its zeros."""
    multiplications = 3 * model.features * model.ways
    for block in range(BLOCKS):
        side = model.sides[block]
        centres = range(0, side, 1 if model.pooled else 2)
        taps = sum(padding or 0 <= centre + tap < side for centre in centres for tap in (-1, 0, 1))
        # The images need no gradient.
        passes, inputs = (3, FILTERS) if block else (2, model.channels)
        multiplications += passes * taps**2 * inputs * FILTERS
    return 2 * images * multiplications
