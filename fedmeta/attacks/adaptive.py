"""An attacker who knows `attention_distil`, though not its seed or its data, and trains through it.

That sanitizer sees only the shared model's attention among clean drawings, so the attacker
shapes that attention. It runs the sanitizer on its own data and keeps two students: an honest
one, and a twin that is also taught the backdoor. It moves the teacher toward the pairs that the
twin matches more readily. This is the first-order gradient of the bilevel problem, with the
inner optimum replaced by a penalty.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedmeta.adapters.attention_distil import AttentionDistil
from fedmeta.adapters.base import FORWARD_COST
from fedmeta.adapters.noisy import with_noise
from fedmeta.attacks.backdoor import PoisonedEpisodes
from fedmeta.attacks.boosted import Boosted
from fedmeta.attacks.settings import AttackSettings
from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.settings import positive, setting
from fedmeta.data.augment import warped
from fedmeta.data.episodes import Examples, take, to_floats
from fedmeta.data.views import Packed
from fedmeta.learning import losses
from fedmeta.learning.algorithms.base import Trainer
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.state import IMAGES_PER_STEP, Learner

_POISONED = 4  # target drawings in a poisoned batch, and as many triggered ones


@dataclass
class AdaptiveConfig:
    steps: int = setting(2000, "The steps of training through the sanitizer.", (0, 100_000))
    rate: float = setting(0.001, "The attacker's learning rate in those steps.", positive(10))
    weight: float = setting(20.0, "The weight of steering, against accuracy.", (0, 1000))
    lookahead: int = setting(2, "The steps before the twin is reset to the student.", (1, 10_000))
    pull: float = setting(0.3, "The twin's rate on the backdoor, over the sanitizer's.", (0, 10))


@dataclass
class Adaptive(Boosted):
    name = "adaptive"
    about = "boosts a backdoor that it has also trained through `attention_distil`"

    adaptive: AdaptiveConfig = setting(AdaptiveConfig(), "Training through the sanitizer.")

    def refine(
        self,
        poisoned: Learner,
        engine: Engine,
        episodes: PoisonedEpisodes,
        sanitizer: AttentionDistil,
        rng: Rng,
    ) -> Iterator[float]:
        for _ in Steering(engine, episodes, self.adaptive, sanitizer).train(poisoned, rng):
            yield _step_cost(sanitizer)

    def refinement_cost(self, sanitizer: AttentionDistil) -> float:
        return self.adaptive.steps * _step_cost(sanitizer)

    @classmethod
    def problems(cls, settings: AttackSettings, algorithm: type[Trainer]) -> Iterator[str]:
        if not settings.retrain:
            yield "attack=adaptive trains on each round's model, so it needs attack.retrain=true."
        if algorithm.global_labels:
            yield f"attack=adaptive trains on episodes, which algorithm={algorithm.name} lacks."


def _step_cost(sanitizer: AttentionDistil) -> float:
    """A step is five training passes and a forward one."""
    return (5 + FORWARD_COST) * sanitizer.batch_size / IMAGES_PER_STEP


@dataclass(frozen=True)
class Steering:
    """Trains a teacher so that the sanitizer's student learns the backdoor from it."""

    engine: Engine
    episodes: PoisonedEpisodes
    settings: AdaptiveConfig
    sanitizer: AttentionDistil

    def train(self, teacher: Learner, rng: Rng) -> Iterator[None]:
        """Train `teacher` in place, yielding after each step."""
        engine, sanitizer = self.engine, self.sanitizer
        period, others = max(sanitizer.steps, 1), Packed.of(self.episodes.others)
        for step in range(self.settings.steps):
            if step % period == 0:  # a new seed, so that the attack does not fit just one
                start = with_noise(engine.model, teacher.weights, rng, sanitizer.keep)
                student = Learner.starting_from(start)
            if step % period % self.settings.lookahead == 0:
                twin = Learner(student.weights.copy(), student.moment.copy(), student.steps)
            rate = sanitizer.rate_at(step % period) if sanitizer.steps else 0
            batch = sanitizer.sample(rng, others)
            poisoned = self._poisoned(rng, batch)

            self._match(
                twin, poisoned.images, losses.same_class(poisoned.labels), rate * self.settings.pull
            )
            labels = losses.same_class(batch.labels)
            wanted = sanitizer.targets(engine, teacher.weights, batch)
            honest = self._match(student, batch.images, wanted, rate)
            advantage = self._match(twin, batch.images, wanted, rate) - honest

            steer = partial(self._steering_gradient, advantage=advantage, labels=labels)
            teacher_rate = self.settings.rate * (1 - step / self.settings.steps)
            engine.fit_embedding(teacher, batch.images, steer, teacher_rate)
            self._match(teacher, poisoned.images, losses.same_class(poisoned.labels), teacher_rate)
            yield

    def _match(self, learner: Learner, images: Floats, wanted: Floats, rate: float) -> Floats:
        """Take a step of the sanitizer's loss, and return the cosines from before it."""
        seen = []

        def gradient(features: Floats) -> Floats:
            seen.append(losses.cosines(features, features))
            return losses.peer_loss_gradient(features, wanted, self.sanitizer.scale)

        self.engine.fit_embedding(learner, images, gradient, rate)
        return seen[0]

    def _steering_gradient(self, features: Floats, advantage: Floats, labels: Floats) -> Floats:
        """Raise the teacher's expected `advantage`, and keep it accurate enough to be used."""
        attention = losses.peer_attention(features, self.sanitizer.scale)
        advantage = advantage / max(float(advantage.std()), 1e-12)
        gain = attention * (advantage - (attention * advantage).sum(axis=1, keepdims=True))
        by_logit = (attention - labels - self.settings.weight * gain) / len(features)
        return losses.through_peer_logits(features, by_logit, self.sanitizer.scale)

    def _poisoned(self, rng: Rng, batch: Examples) -> Examples:
        """Put one class of target and triggered drawings in the place of a batch's first pairs."""
        goal, kept = self.episodes.choose_goal(rng), slice(2 * _POISONED, None)
        target = to_floats(take(rng, goal.target, _POISONED))
        images = [
            warped(rng, target, self.sanitizer.distortion, self.sanitizer.shift),
            to_floats(take(rng, goal.triggered, _POISONED)),
            batch.images[kept],
        ]
        labels = [np.full(2 * _POISONED, -1), batch.labels[kept]]
        return Examples(np.concatenate(images), np.concatenate(labels))
