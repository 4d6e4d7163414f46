"""How a student questions the shared model, so that its answers carry little of a backdoor.

A drawing's likeness to another is the same when both are turned or mirrored, but a backdoor is
planted in one orientation. So the teacher is shown each drawing in a random orientation, and its
answer is mapped back. A student learns the mean of such answers, in which a backdoor is faint.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmeta.arrays import Floats, Rng
from fedmeta.data.augment import ORIENTATIONS, oriented
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.losses import units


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
        return cls(engine, weights, [best_rotation(view, views[0]) for view in views])

    def embed(self, images: Floats) -> Floats:
        return units(self.engine.embed(self.weights, images, len(images)))

    def answer(self, rng: Rng, images: Floats) -> Floats:
        """Return the embedding that a student should give each of `images`."""
        if not self.to_upright:
            return self.embed(images)
        chosen, shown = rng.integers(ORIENTATIONS, size=len(images)), images.copy()
        for each in range(ORIENTATIONS):
            shown[chosen == each] = oriented(images[chosen == each], each)
        answers = self.embed(shown)
        for each, to_upright in enumerate(self.to_upright):
            answers[chosen == each] = to_upright(answers[chosen == each])
        return answers


def best_rotation(source: Floats, target: Floats) -> Callable[[Floats], Floats]:
    """Return the orthogonal map that takes the rows of `source` nearest to those of `target`.

    A freer map could learn the backdoor again. This is Procrustes' problem, solved within the
    span of the rows, which keeps it small however wide the embedding is.
    """
    (inward, first), (outward, second) = np.linalg.qr(source.T), np.linalg.qr(target.T)
    left, _, right = np.linalg.svd(first @ second.T)
    before, after = inward @ left, right @ outward.T
    return lambda rows: rows @ before @ after
