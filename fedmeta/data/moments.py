"""Moment normalisation: drawings brought to one place and size by their ink."""

import numpy as np

from fedmeta.core.arrays import Floats
from fedmeta.data.augment import resampled

_SPREAD = 0.185  # the ink's standard deviation along an axis, as a share of the side
_FAINT = 0.25  # ink up to this is taken for dirt, and has no say
_MOST_ZOOM = 2.5


def standardised(drawings: Floats) -> Floats:
    """Centre each drawing's ink and give it the usual spread. A blank drawing stays as it is.

    A narrow drawing is widened only half of the way, since its shape also tells what it is.
    """
    count, side = drawings.shape[:2]
    ink = np.maximum(drawings.reshape(count, side, side, -1).mean(axis=3) - _FAINT, 0)
    inked = ink.any(axis=(1, 2))
    profiles = np.stack([ink[inked].sum(axis=2), ink[inked].sum(axis=1)], axis=1)
    profiles /= profiles.sum(axis=2, keepdims=True)
    places = np.arange(side, dtype=np.float32) - np.float32((side - 1) / 2)
    centres = (profiles @ places)[:, :, None]
    variances = (profiles * np.square(places - centres)).sum(axis=2)
    spreads = (variances * variances.mean(axis=1, keepdims=True)) ** 0.25
    steps = np.maximum(spreads / (_SPREAD * side), 1 / _MOST_ZOOM)
    result = drawings.copy()
    if inked.any():
        linear = steps[:, :, None] * np.eye(2, dtype=np.float32)
        result[inked] = resampled(drawings[inked], linear, centres)
    return result
