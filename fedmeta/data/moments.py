"""Moment normalisation: drawings brought to one place and size by their ink."""

from fedmeta.core.lazy import Tensor, functional, torch

_SPREAD = 0.185  # the ink's standard deviation along an axis, as a share of the side
_FAINT = 0.25  # ink up to this is taken for dirt, and has no say
_SPECK = 0.005  # the say of ink with none beside it. A few far specks would shrink the drawing.
_MOST_ZOOM = 2.5


def standardised(drawings: Tensor) -> Tensor:
    """Centre each drawing's ink and give it the usual spread. A blank drawing stays as it is.

    A narrow drawing is widened only half of the way, since its shape also tells what it is.
    Exported models hold this too, so it branches on no value.
    """
    side = drawings.shape[3]
    ink = (drawings.mean(1, keepdim=True) - _FAINT).relu()
    beside = 9 * functional.avg_pool2d(ink, 3, stride=1, padding=1) - ink
    ink = (ink * (beside / _FAINT).clamp(_SPECK, 1.0))[:, 0]
    profiles = torch.stack([ink.sum(2), ink.sum(1)], 1)  # (drawing, axis, place)
    total = profiles.sum(2, keepdim=True)
    profiles = profiles / torch.where(total > 0, total, 1)
    places = torch.arange(side).to(drawings) - (side - 1) / 2
    centres = (profiles * places).sum(2, keepdim=True)
    variances = (profiles * (places - centres).square()).sum(2, keepdim=True)
    spreads = (variances * variances.mean(1, keepdim=True)).sqrt().sqrt()
    steps = torch.where(total > 0, (spreads / (_SPREAD * side)).clamp_min(1 / _MOST_ZOOM), 1)
    # Bilinear interpolation along an axis is a product with these weights.
    weights = (1 - ((centres + steps * places)[..., None] - places).abs()).relu()
    return weights[:, :1] @ drawings @ weights[:, 1:].mT
