"""Reptile with a matching loss, whose inner steps are orthogonal in the way of Muon's.

Adam's first step is only the gradient's sign. A long schedule of such single steps leaves most of
the last layer's features at zero. Orthogonal steps keep them, and learn faster.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedmeta.core.arrays import Floats
from fedmeta.learning.algorithms.base import LocalTraining
from fedmeta.learning.algorithms.reptile_matching import ReptileMatching
from fedmeta.learning.lessons import Lesson
from fedmeta.learning.muon import orthogonalised
from fedmeta.learning.state import Learner


@dataclass
class ReptileMuon(ReptileMatching):
    name = "reptile_muon"
    about = "is `reptile_matching` with orthogonal inner steps in the place of Adam's"

    def descend(self, local: LocalTraining, learner: Learner, lessons: Iterator[Lesson]) -> None:
        model = local.engine.model
        weights = model.tensors(learner.weights)
        for images, loss in lessons:
            slopes = model.contiguous(local.engine.gradient(learner.weights, images, loss))
            for name in model.embedding_shapes:
                weights[name] -= local.settings.inner_rate * direction(slopes[name])


def direction(slope: Floats) -> Floats:
    """Return a step whose entries have a root mean square of about 1, as a sign's have."""
    if slope.ndim < 2:
        scaled: Floats = slope / (np.sqrt(np.mean(np.square(slope))) + np.float32(1e-12))
        return scaled
    matrix = slope.reshape(len(slope), -1)
    return (orthogonalised(matrix) * math.sqrt(max(matrix.shape))).reshape(slope.shape)
