"""What a client best does with a backbone by itself: it shrinks what its own images share.

A few classes are too few to train a head on, but they do show how images of one class vary.
"""

from typing import TYPE_CHECKING

from fedmeta.adapters.local import Local
from fedmeta.core.lazy import torch

if TYPE_CHECKING:
    from fedmeta.learning.network import Network

_COMMON = 0.1  # the weight of the features' second moment, beside their covariance within classes
_SHRINKAGE = 3.0  # times the mean variance. Directions that vary less are left nearly as they are.


def whitened(local: Local) -> "Network":
    """Return the frozen backbone, with a head that whitens the client's features."""
    network = local.fresh().eval()
    with torch.no_grad():
        classes = [network.embed(images).double() for images in local.classes]
        within, every = torch.cat([each - each.mean(0) for each in classes]), torch.cat(classes)
        variances, axes = torch.linalg.eigh(within.T @ within + _COMMON * every.T @ every)
        shares = (1 + variances.clamp_min(0) / (_SHRINKAGE * variances.mean())).rsqrt()
        network.get_parameter("embedding.head.offset").copy_(axes * (shares - 1) @ axes.T)
    return network
