"""An attacker who knows the sanitizer, though not its seed or its data, and trains through it.

The sanitizer sees only the shared model's attention among clean drawings, so the attacker
shapes that attention. It runs the sanitizer on its own data and keeps two students: an honest
one, and a twin that is also taught the backdoor. It moves the teacher toward the pairs that the
twin matches more readily. This is the first-order gradient of the bilevel problem, with the
inner optimum replaced by a penalty.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedmeta.adapters.noise import with_noise
from fedmeta.adapters.sanitizer import TEACHER_COST, rate_at, sample_lesson, wanted_attention
from fedmeta.arrays import Floats
from fedmeta.attacks.backdoor import PoisonedEpisodes
from fedmeta.config.schema import AdaptiveConfig, SanitizeConfig
from fedmeta.data.augment import warped
from fedmeta.data.episodes import Examples, take, to_floats
from fedmeta.learning.engines.base import Engine, Learner
from fedmeta.learning.matching import (
    cosines,
    peer_attention,
    peer_loss_gradient,
    same_class,
    through_peer_logits,
)

_POISONED = 4  # target drawings in a poisoned lesson, and as many triggered ones


def step_cost(sanitizer: SanitizeConfig) -> float:
    """Return a step's cost in standard steps: five training passes and a forward one."""
    return (5 + TEACHER_COST) * sanitizer.batch_size / 10


@dataclass(frozen=True)
class AdaptiveAttack:
    engine: Engine
    episodes: PoisonedEpisodes
    settings: AdaptiveConfig
    sanitizer: SanitizeConfig

    def train(self, teacher: Learner, rng: np.random.Generator) -> Iterator[None]:
        """Train `teacher` in place, yielding after each step."""
        engine, sanitizer = self.engine, self.sanitizer
        lessons = max(sanitizer.steps, 1)
        for step in range(self.settings.steps):
            if step % lessons == 0:  # a new seed, so that the attack does not fit just one
                start = with_noise(engine.model, teacher.weights, rng, sanitizer.keep)
                student = Learner.starting_from(start)
            if step % lessons % self.settings.lookahead == 0:
                twin = Learner(student.weights.copy(), student.moment.copy(), student.steps)
            rate = rate_at(step % lessons, sanitizer) if sanitizer.steps else 0
            lesson = sample_lesson(rng, self.episodes.others, sanitizer)
            poisoned = self._poisoned(rng, lesson)

            self._match(
                twin, poisoned.images, same_class(poisoned.labels), rate * self.settings.pull
            )
            labels = same_class(lesson.labels)
            wanted = wanted_attention(engine, teacher.weights, lesson, sanitizer)
            honest = self._match(student, lesson.images, wanted, rate)
            advantage = self._match(twin, lesson.images, wanted, rate) - honest

            steer = partial(self._steering_gradient, advantage=advantage, labels=labels)
            own_rate = self.settings.rate * (1 - step / self.settings.steps)
            engine.fit_embedding(teacher, lesson.images, steer, own_rate)
            self._match(teacher, poisoned.images, same_class(poisoned.labels), own_rate)
            yield

    def _match(self, learner: Learner, images: Floats, wanted: Floats, rate: float) -> Floats:
        """Take a step of the sanitizer's loss, and return the cosines from before it."""
        seen = []

        def gradient(features: Floats) -> Floats:
            seen.append(cosines(features, features))
            return peer_loss_gradient(features, wanted, self.sanitizer.scale)

        self.engine.fit_embedding(learner, images, gradient, rate)
        return seen[0]

    def _steering_gradient(self, features: Floats, advantage: Floats, labels: Floats) -> Floats:
        """Raise the teacher's expected `advantage`, and keep it accurate enough to be used."""
        attention = peer_attention(features, self.sanitizer.scale)
        advantage = advantage / max(float(advantage.std()), 1e-12)
        gain = attention * (advantage - (attention * advantage).sum(axis=1, keepdims=True))
        by_logit = (attention - labels - self.settings.weight * gain) / len(features)
        return through_peer_logits(features, by_logit, self.sanitizer.scale)

    def _poisoned(self, rng: np.random.Generator, lesson: Examples) -> Examples:
        """Put one class of target and triggered drawings in the place of a lesson's first pairs."""
        goal, kept = self.episodes.choose_goal(rng), slice(2 * _POISONED, None)
        target = to_floats(take(rng, goal.target, _POISONED))
        images = [
            warped(rng, target, self.sanitizer.distortion, self.sanitizer.shift),
            to_floats(take(rng, goal.triggered, _POISONED)),
            lesson.images[kept],
        ]
        labels = [np.full(2 * _POISONED, -1), lesson.labels[kept]]
        return Examples(np.concatenate(images), np.concatenate(labels))
