"""The views in which a support set and its queries are compared. Each view errs differently."""

from fedmeta.core.arrays import Floats
from fedmeta.data.augment import MIRRORED, oriented
from fedmeta.data.moments import standardised

# Drawings of one character differ most in place and size, so most of their views leave those out.
# Each is whether it does so, and its orientation. The first few are the least alike.
_OF_DRAWINGS = [
    (False, 0),
    (True, 5),
    (False, MIRRORED),
    *((True, n) for n in (2, 0, 1, 3, 4, 6, 7)),
]
_OF_PHOTOGRAPHS = [(False, 0), (False, MIRRORED)]
MOST_VIEWS = len(_OF_DRAWINGS)


def comparison_views(images: Floats, drawings: bool, count: int) -> list[Floats]:
    """Return the images in each of the first `count` views. Photographs have two at most."""
    wanted = (_OF_DRAWINGS if drawings else _OF_PHOTOGRAPHS)[:count]
    standard = standardised(images) if any(is_standard for is_standard, _ in wanted) else images
    return [oriented(standard if is_standard else images, turn) for is_standard, turn in wanted]
