"""The views in which a support set and its queries are compared. Each view errs differently."""

from fedmeta.core.arrays import Floats
from fedmeta.core.lazy import Tensor
from fedmeta.data.augment import MIRRORED, oriented
from fedmeta.data.moments import standardised
from fedmeta.data.tensors import as_array, as_tensor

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
    """Return stored images in each of the first `count` views. Photographs have two at most."""
    wanted, standard = (_OF_DRAWINGS if drawings else _OF_PHOTOGRAPHS)[:count], images
    if any(is_standard for is_standard, _ in wanted):
        standard = as_array(standardised(as_tensor(images)))
    return [oriented(standard if is_standard else images, turn) for is_standard, turn in wanted]


def tensor_views(images: Tensor, drawings: bool) -> list[Tensor]:
    """Return all of the `comparison_views` of a tensor, by operations that can be exported."""
    standard, views = standardised(images) if drawings else images, []
    for is_standard, orientation in _OF_DRAWINGS if drawings else _OF_PHOTOGRAPHS:
        mirror, turns = divmod(orientation, MIRRORED)
        turned = (standard if is_standard else images).rot90(turns, (2, 3))
        views.append(turned.flip(3) if mirror else turned)
    return views
