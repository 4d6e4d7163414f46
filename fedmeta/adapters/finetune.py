"""Supervised fine-tuning, which is what a client does with no defence."""

from collections.abc import Iterable
from dataclasses import dataclass

from fedmeta.adapters.local import Support
from fedmeta.adapters.tuning import Tuning
from fedmeta.core.lazy import Tensor, torch
from fedmeta.learning.batches import Pair
from fedmeta.learning.optimizers import SGD


@dataclass
class Finetune(Tuning):
    name = "finetune"
    about = "takes supervised steps on the support set"
    fine_tunes = uses_head = True


@dataclass
class Sgd(Finetune):
    name = "sgd"
    about = "takes a few plain gradient steps, as MAML's inner loop does"
    optimizer = SGD
    whole_support = True

    steps: int = 3
    rate: float = 0.1
    batch_size: int = 1000  # at most the support set

    def batches(self, support: Support, rows: Tensor) -> Iterable[Pair]:
        return ((support.images[each], support.labels[each]) for each in map(torch.unique, rows))
