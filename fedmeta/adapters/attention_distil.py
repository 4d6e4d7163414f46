"""A sanitizer that learns half from the labels, and half from the shared model's attention.

It sees the shared model only through its attention among clean images. That passes on very little
of a backdoor, but also little of what a strong shared model knows.
"""

from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Self

from fedmeta.adapters.base import FORWARD_COST, Role
from fedmeta.adapters.fresh import RANDOM, Retraining
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.adapters.student import warmed_and_decayed
from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.workers import raise_if_stopped
from fedmeta.data.augment import warped
from fedmeta.data.episodes import Examples
from fedmeta.data.split import Characters
from fedmeta.data.views import DISTORTION, SHIFT, Packed, new_characters
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.losses import peer_attention, peer_loss_gradient, same_class
from fedmeta.learning.state import IMAGES_PER_STEP, Learner


@dataclass
class AttentionRecipe(Retraining):
    """The keys of `eval.sanitize`, with this recipe's defaults for those that are null."""

    steps: int = 1000
    rate: float = 0.004
    batch_size: int = 40
    trust: float = 0.5
    keep: float = 0.0
    scale: float = 25.0
    distortion: float = DISTORTION
    shift: int = SHIFT
    start: str = RANDOM

    @classmethod
    def following(cls, sanitizer: Sanitizer) -> Self:
        given = {each.name: getattr(sanitizer, each.name) for each in fields(cls)}
        return cls(**{key: value for key, value in given.items() if value is not None})

    @classmethod
    def configured(cls, evaluation: object) -> Self:
        return cls.following(Sanitizer.configured(evaluation))

    def prepare(self, engine: Engine, weights: Floats, classes: Characters, rng: Rng) -> Floats:
        """Distil the shared `weights` into a student, and return the student's."""
        own, classes = self.student(engine), Packed.of(classes)
        student = Learner.starting_from(self.first_weights(own.model, rng, weights))
        for step in range(self.steps):
            raise_if_stopped()
            batch = self.sample(rng, classes)
            targets = self.targets(engine, weights, batch)
            gradient = partial(peer_loss_gradient, wanted=targets, scale=self.scale)
            own.fit_embedding(student, batch.images, gradient, self.rate_at(step))
        return student.weights

    def targets(self, engine: Engine, teacher: Floats, batch: Examples) -> Floats:
        """Return the (images, images) attention to learn: the labels', mixed with the teacher's."""
        targets = same_class(batch.labels)
        if self.trust:
            features = engine.embed(teacher, batch.images, len(batch.images))
            targets += self.trust * (peer_attention(features, self.scale) - targets)
        return targets

    def sample(self, rng: Rng, classes: Characters) -> Examples:
        pairs = new_characters(rng, classes, max(self.batch_size // 2, 2), 2)
        return Examples(warped(rng, pairs.images, self.distortion, self.shift), pairs.labels)

    def rate_at(self, step: int) -> float:
        return self.rate * warmed_and_decayed(step, self.steps)

    def preparation_cost(self) -> float:
        passes = 1 + FORWARD_COST * bool(self.trust)
        return self.steps * passes * self.batch_size / IMAGES_PER_STEP


class AttentionDistil(AttentionRecipe):
    name = "attention_distil"
    about = (
        "trains a fresh matching network on the client's labels and the shared model's "
        "attention, and matches class means"
    )
    role = Role.DEFENCE
    subject = "Distilling the shared model's attention"


class AttentionAlone(AttentionRecipe):
    name = "attention_alone"
    about = "is `attention_distil` with no teacher and the same compute"
    role = Role.CONTROL
    subject = "A client that trains alone by the same recipe, with no federation,"
    uses_weights = False

    @classmethod
    def configured(cls, evaluation: object) -> Self:
        """Spend the teacher's time on more steps."""
        taught = AttentionDistil.configured(evaluation)
        steps = round(taught.steps * (1 + FORWARD_COST * bool(taught.trust)))
        return replace(cls(**asdict(taught)), steps=steps, trust=0, keep=0)
