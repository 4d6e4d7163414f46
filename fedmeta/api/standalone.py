"""What `classify` computes, as one PyTorch module that can be traced for any size of batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedmeta.adapters.ballots import TensorBallots
from fedmeta.adapters.base import LOGITS_PER_COSINE
from fedmeta.data.comparison_views import tensor_views
from fedmeta.data.tensors import Batch
from fedmeta.learning.similarity import class_means, cosines
from fedmeta.models.norms import fix_statistics


class Features(nn.Module):
    """From images to every cohort's features in every view: (view, cohort, image, feature)."""

    def __init__(self, embeddings: Sequence[nn.Module], drawings: bool) -> None:
        super().__init__()
        self.embeddings, self.drawings = nn.ModuleList(embeddings), drawings

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([self._of(view) for view in tensor_views(images, self.drawings)])

    def _of(self, view: Tensor) -> Tensor:
        # A model may change its input in place.
        return torch.stack([each(view.clone()).flatten(1) for each in self.embeddings])


class Standalone(nn.Module):
    """From images to the classes' probabilities, and for a vote also to the certificates.

    Of the examples it keeps only the statistics and the class means, in each view.
    """

    means: Tensor  # (view, cohort, class, feature)

    def __init__(self, features: Features, known: Batch, trim: int) -> None:
        super().__init__()
        self.features, self.trim = features.eval().requires_grad_(False), trim
        fix_statistics(features, known.images)
        self.register_buffer("means", class_means(features(known.images), known.labels))

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        logits = (LOGITS_PER_COSINE * cosines(self.features(images), self.means)).mean(0).double()
        # Runtimes differ in what a softmax makes of NaN, and a hostile model may give that.
        is_sound = logits.isfinite().all(2, keepdim=True)
        votes: Any = torch.where(is_sound, logits.softmax(2), 0)
        ballots: Any = TensorBallots(votes, self.trim)
        probabilities = ballots.normalised.float()
        return (probabilities, ballots.certified()) if len(logits) > 1 else probabilities
