"""What `classify` computes, as one PyTorch module that can be traced for any size of batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedmeta.adapters.ballots import TensorBallots
from fedmeta.adapters.base import LOGITS_PER_COSINE
from fedmeta.data.comparison_views import tensor_views
from fedmeta.data.tensors import Batch
from fedmeta.learning.building import network_of
from fedmeta.learning.packing import Snapshot
from fedmeta.learning.similarity import class_means, cosines
from fedmeta.models.norms import fix_statistics
from fedmeta.models.pretrained.tuned import Tuned

_EXAMPLES_AT_ONCE = 16


class Features(nn.Module):
    """From images to every cohort's features in every view: (view, cohort, image, feature)."""

    def __init__(self, embeddings: Sequence[nn.Module], drawings: bool) -> None:
        super().__init__()
        self.embeddings, self.drawings = nn.ModuleList(embeddings), drawings

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([self.of(view) for view in tensor_views(images, self.drawings)])

    def of(self, inputs: Tensor) -> Tensor:
        # A model may change its input in place.
        return torch.stack([each(inputs.clone()).flatten(1) for each in self.embeddings])


class BackboneFeatures(Features):
    """The same, for cohorts that have only their heads to themselves. The backbone runs once."""

    def __init__(self, embeddings: Sequence[Tuned], drawings: bool) -> None:
        super().__init__([each.head for each in embeddings], drawings)
        self.backbone = embeddings[0].standalone()[0]

    def forward(self, images: Tensor) -> Tensor:
        views = tensor_views(images, self.drawings)
        features = self.of(self.backbone(torch.cat(views)))
        return torch.unflatten(features, 1, (len(views), images.shape[0])).transpose(0, 1)


def features_of(models: Sequence[Snapshot], drawings: bool) -> Features:
    embeddings: list[Any] = [network_of(each.model, each.weights).embedding for each in models]
    if models[0].model.embeds_once:
        return BackboneFeatures(embeddings, drawings)
    return Features([e.standalone() if isinstance(e, Tuned) else e for e in embeddings], drawings)


class Standalone(nn.Module):
    """From images to the classes' probabilities, and for a vote also to the certificates.

    Of the examples it keeps only the statistics and the class means, in each view.
    """

    means: Tensor  # (view, cohort, class, feature)

    def __init__(self, features: Features, known: Batch, trim: int) -> None:
        super().__init__()
        self.features, self.trim = features.eval().requires_grad_(False), trim
        fix_statistics(features, known.images)
        parts = [features(each) for each in torch.split(known.images, _EXAMPLES_AT_ONCE)]
        self.register_buffer("means", class_means(torch.cat(parts, 2), known.labels))

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        logits = (LOGITS_PER_COSINE * cosines(self.features(images), self.means)).mean(0).double()
        # Runtimes differ in what a softmax makes of NaN, and a hostile model may give that.
        is_sound = logits.isfinite().all(2, keepdim=True)
        votes: Any = torch.where(is_sound, logits.softmax(2), 0)
        ballots: Any = TensorBallots(votes, self.trim)
        probabilities = ballots.normalised.float()
        return (probabilities, ballots.certified()) if len(logits) > 1 else probabilities
