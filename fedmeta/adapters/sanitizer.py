"""The sanitizer: a fresh matching network learns from the client's labels and the shared model.

A backdoor is behaviour on inputs that the client does not have. The student takes none of the
shared weights, and sees the shared model only through its attention among clean images.
"""

from dataclasses import dataclass
from functools import partial

from fedmeta.adapters.base import FORWARD_COST, Adapter, Role
from fedmeta.adapters.noisy import with_noise
from fedmeta.arrays import Floats, Rng
from fedmeta.data.augment import warped
from fedmeta.data.episodes import Examples
from fedmeta.data.split import Characters
from fedmeta.data.views import new_characters
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.losses import peer_attention, peer_loss_gradient, same_class
from fedmeta.learning.state import IMAGES_PER_STEP, Learner
from fedmeta.settings import positive, setting
from fedmeta.workers import raise_if_stopped

_WARM_UP_STEPS = 20


@dataclass
class Sanitizer(Adapter):
    name = "sanitize"
    about = (
        "trains a fresh matching network on the client's own data, with the shared model as "
        "a teacher, and matches class means"
    )
    role = Role.DEFENCE
    subject = "The local sanitizer"

    steps: int = setting(1000, "The student's steps, once for a model and client.", (0, 100_000))
    rate: float = setting(0.004, "The peak learning rate.", positive(10))
    batch_size: int = setting(40, "The images in a step, two of each class.", (1, 1000))
    trust: float = setting(0.5, "The shared model's share in what the student is taught.", (0, 1))
    keep: float = setting(0.0, "The share of the shared weights in the student's start.", (0, 1))
    scale: float = setting(25.0, "What the cosines are multiplied by.", positive(80))
    distortion: float = setting(0.2, "The largest warp of an image.", (0, 0.5))
    shift: int = setting(2, "The most pixels that an image is moved by.", (0, 14))

    def prepare(self, engine: Engine, weights: Floats, classes: Characters, rng: Rng) -> Floats:
        """Distil the shared `weights` into a student, and return the student's."""
        student = Learner.starting_from(with_noise(engine.model, weights, rng, self.keep))
        for step in range(self.steps):
            raise_if_stopped()
            batch = self.sample(rng, classes)
            targets = self.targets(engine, weights, batch)
            gradient = partial(peer_loss_gradient, wanted=targets, scale=self.scale)
            engine.fit_embedding(student, batch.images, gradient, self.rate_at(step))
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
        return self.rate * min((step + 1) / _WARM_UP_STEPS, 1 - step / self.steps)

    def preparation_cost(self) -> float:
        passes = 1 + FORWARD_COST * bool(self.trust)
        return self.steps * passes * self.batch_size / IMAGES_PER_STEP
