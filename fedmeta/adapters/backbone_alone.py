"""What a client makes of a backbone by itself.

A few classes are too few to train a head on, but they do show how images of one class vary. So the
head is set to shrink those directions. Whatever else the model can train gets a few steps first.
"""

from typing import TYPE_CHECKING

from fedmeta.adapters.local import Local
from fedmeta.core.lazy import Tensor, torch
from fedmeta.learning.losses import MatchingLoss
from fedmeta.learning.optimizers import Adam, warm_up_and_decay

if TYPE_CHECKING:
    from fedmeta.learning.network import Network

_STEPS, _BATCH, _RATE = 30, 36, 0.004  # more steps overfit the client's classes
_COMMON = 0.1  # the weight of the features' second moment, beside their covariance within classes
_SHRINKAGE = 3.0  # times the mean variance. Directions that vary less are left nearly as they are.


def alone_on_a_backbone(local: Local) -> "Network":
    network = local.fresh().eval()
    if not local._engine.model.embeds_once:
        batches = (local.augment.labelled(_BATCH) for _ in range(_STEPS))
        loss = MatchingLoss(local.augment.matching_scale)
        network.fit(batches, loss, Adam(_RATE), _STEPS, warm_up_and_decay)
    with torch.no_grad():
        head = network.get_parameter("embedding.head.offset").zero_()
        head.copy_(_whitening([network.embed(images).double() for images in local.classes]))
    return network


def _whitening(classes: list[Tensor]) -> Tensor:
    """Return the matrix that whitens these features, less the identity."""
    within, every = torch.cat([each - each.mean(0) for each in classes]), torch.cat(classes)
    variances, axes = torch.linalg.eigh(within.T @ within + _COMMON * every.T @ every)
    shares = (1 + variances.clamp_min(0) / (_SHRINKAGE * variances.mean())).rsqrt()
    offset: Tensor = axes * (shares - 1) @ axes.T
    return offset
