"""The sanitizer: a fresh matching network learns from the client's labels and the shared model.

A backdoor is behaviour on inputs that the client does not have. The student takes none of the
shared weights, and sees the shared model only through its attention among clean drawings.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from fedmeta.adapters.noise import with_noise
from fedmeta.arrays import Floats
from fedmeta.config.schema import SanitizeConfig
from fedmeta.data.augment import spliced, warped
from fedmeta.data.episodes import ROTATIONS, Examples, take, to_floats
from fedmeta.data.split import Characters
from fedmeta.learning.engines.base import Engine, Learner
from fedmeta.learning.matching import peer_attention, peer_loss_gradient, same_class
from fedmeta.workers import raise_if_stopped

Rng = np.random.Generator

_WARM_UP_STEPS = 20
# A client with this many characters splices half of its classes; one with fewer, more.
_HALF_SPLICED_AT = 25
# Asking the teacher costs a forward pass, which is a third of a training step.
TEACHER_COST = 1 / 3


def distil(
    engine: Engine, teacher: Floats, own: Characters, rng: Rng, settings: SanitizeConfig
) -> Floats:
    """Return the student's weights. `own` is the client's labelled data."""
    student = Learner.starting_from(with_noise(engine.model, teacher, rng, settings.keep))
    for step in range(settings.steps):
        raise_if_stopped()
        lesson = sample_lesson(rng, own, settings)
        wanted = wanted_attention(engine, teacher, lesson, settings)
        gradient = partial(peer_loss_gradient, wanted=wanted, scale=settings.scale)
        engine.fit_embedding(student, lesson.images, gradient, rate_at(step, settings))
    return student.weights


def wanted_attention(
    engine: Engine, teacher: Floats, lesson: Examples, settings: SanitizeConfig
) -> Floats:
    """Return what the student is taught: the labels, mixed with the teacher's attention."""
    wanted = same_class(lesson.labels)
    if settings.trust:
        features = engine.embed(teacher, lesson.images, len(lesson.images))
        wanted += settings.trust * (peer_attention(features, settings.scale) - wanted)
    return wanted


def without_teacher(settings: SanitizeConfig) -> SanitizeConfig:
    """Return the settings of `local_only`, which spends the teacher's time on more steps."""
    steps = round(settings.steps * (1 + TEACHER_COST * bool(settings.trust)))
    return replace(settings, steps=steps, trust=0, keep=0)


def rate_at(step: int, settings: SanitizeConfig) -> float:
    return settings.rate * min((step + 1) / _WARM_UP_STEPS, 1 - step / settings.steps)


def sample_lesson(rng: Rng, own: Characters, settings: SanitizeConfig) -> Examples:
    """Return a batch of pairs: two warped drawings of each of many classes.

    A class is a character in one of eight orientations, or two such joined along a line. The
    joined ones stand in for the variety that a client with few characters lacks. In colour there
    are four orientations, since a photograph's mirror image shows the same kind of thing.
    """
    orientations = ROTATIONS if own[0].ndim == 4 else 2 * ROTATIONS
    pairs, classes = max(settings.batch_size // 2, 2), orientations * len(own)
    whole = min(math.ceil(pairs * len(own) / (len(own) + _HALF_SPLICED_AT)), classes)

    def pair(class_: int) -> Floats:
        character, orientation = divmod(class_, orientations)
        drawings = np.rot90(take(rng, own[character], 2), orientation % ROTATIONS, axes=(1, 2))
        return to_floats(drawings[:, :, ::-1] if orientation >= ROTATIONS else drawings)

    drawn = [pair(class_) for class_ in rng.choice(classes, whole, replace=False)]
    while len(drawn) < pairs:
        drawn.append(spliced(rng, *map(pair, rng.choice(classes, 2, replace=False))))
    images = warped(rng, np.concatenate(drawn), settings.distortion, settings.shift)
    return Examples(images, np.repeat(np.arange(pairs), 2))
