"""How a student questions the shared model, so that its answers carry little of a backdoor.

A drawing's likeness to another is the same when both are turned or mirrored, but a backdoor is
planted in one orientation. So the teacher is shown each drawing in a random orientation, and its
answer is mapped back. A student learns the mean of such answers, in which a backdoor is faint.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Self

import numpy as np

from fedmeta.core.arrays import Floats, Indices, Rng
from fedmeta.data.augment import ORIENTATIONS, each_oriented, oriented
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.lessons import LessonEngine
from fedmeta.learning.losses import units


class Question(NamedTuple):
    shown: Floats
    orientations: Indices


@dataclass(frozen=True)
class Teacher:
    engine: Engine
    weights: Floats
    to_upright: Sequence[Callable[[Floats], Floats]] = ()  # by orientation. Photographs have none.

    @classmethod
    def aligned_on(cls, engine: Engine, weights: Floats, batches: Sequence[Floats]) -> Self:
        """Find the map from each orientation's embeddings to the upright ones, on `batches`."""
        plain = cls(engine, weights)
        views = [
            np.concatenate([plain.embed(oriented(batch, each)) for batch in batches])
            for each in range(ORIENTATIONS)
        ]
        return cls(engine, weights, best_rotations(views))

    def embed(self, images: Floats) -> Floats:
        return units(self.engine.embed(self.weights, images, len(images)))

    def answer(self, rng: Rng, images: Floats) -> Floats:
        """Return the embedding that a student should give each of `images`."""
        return self.answers([self.question(rng, images)])[0]

    def question(self, rng: Rng, images: Floats) -> Question:
        if not self.to_upright:
            return Question(images, np.zeros(len(images), np.int64))
        chosen = rng.integers(ORIENTATIONS, size=len(images))
        return Question(each_oriented(images, chosen), chosen)

    def answers(self, questions: Sequence[Question]) -> list[Floats]:
        """Answer questions of one size. No answer depends on a student, so they can come early."""
        shown = [each.shown for each in questions]
        if isinstance(self.engine, LessonEngine):
            embedded = units(self.engine.embed_each(self.weights, np.stack(shown)))
        else:
            embedded = np.stack(list(map(self.embed, shown)))
        if not self.to_upright:
            return list(embedded)
        # All at once, since the maps are too large to stay in the CPU's cache.
        chosen = np.concatenate([each.orientations for each in questions])
        return np.split(self._upright(np.concatenate(embedded), chosen), len(questions))

    def _upright(self, answers: Floats, chosen: Indices) -> Floats:
        for each, to_upright in enumerate(self.to_upright):
            answers[chosen == each] = to_upright(answers[chosen == each])
        return answers


def best_rotations(views: Sequence[Floats]) -> list[Callable[[Floats], Floats]]:
    """Return the orthogonal maps that take the rows of each view nearest to those of the first.

    A freer map could learn the backdoor again. This is Procrustes' problem. If the rows are few
    it is solved within their span, which keeps it small however wide the embedding is.
    """
    if len(views[0]) >= views[0].shape[1]:
        return [_times(_nearest_rotation(view.T @ views[0])) for view in views]
    spans = [np.linalg.qr(view.T) for view in views]
    outward, target = spans[0]
    return [
        _times(inward @ _nearest_rotation(source @ target.T), outward.T) for inward, source in spans
    ]


def _nearest_rotation(matrix: Floats) -> Floats:
    left, _, right = np.linalg.svd(matrix)
    rotation: Floats = left @ right
    return rotation


def _times(*matrices: Floats) -> Callable[[Floats], Floats]:
    return lambda rows: reduce(np.matmul, matrices, rows)
