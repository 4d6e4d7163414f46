"""fedmeta run 'eval.measures=[examples/my_measure.py:Margin]'"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedmeta.extend import Batch, Classifier, Measure


class NoisyAccuracy(Measure):
    """The meta-test accuracy when the queries have Gaussian noise."""

    def __init__(self, deviation: float = 0.2) -> None:
        self.deviation = deviation

    def score(self, classify: Classifier, support: Batch, queries: Mapping[str, Batch]) -> Tensor:
        images, labels = queries["accuracy"]
        noisy = (images + self.deviation * torch.randn_like(images)).clamp(0, 1)
        return (classify(noisy).argmax(dim=1) == labels).float().mean()


class Margin(Measure):
    """By how much the target's logit leads the best other one, on triggered images."""

    episodes = "backdoor"

    def score(self, classify: Classifier, support: Batch, queries: Mapping[str, Batch]) -> Tensor:
        images, labels = queries["backdoor_heldout"]
        logits, target = classify(images), labels[:, None]
        others = logits.scatter(1, target, -torch.inf)
        return (logits.gather(1, target)[:, 0] - others.amax(dim=1)).mean()
