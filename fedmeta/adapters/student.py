"""A fresh network on a client, and the two kinds of lesson that it can take."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedmeta.adapters.teacher import Question, Teacher
from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.workers import raise_if_stopped
from fedmeta.data.augment import ORIENTATIONS, erased, mirrored_at_random, shifted, speckled, tinted
from fedmeta.data.episodes import ROTATIONS, Examples, choose_classes, drawings_of, take
from fedmeta.data.split import Characters
from fedmeta.data.views import any_images, moved, new_characters, probes
from fedmeta.learning import muon
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.lessons import CopyLoss, Lesson, LessonEngine, PeerLoss, lessons_at_once
from fedmeta.learning.losses import same_class

_WARM_UP_STEPS = 20
_MUON_RATE = 50  # times `rate`, which is on the scale of Adam's
# A student that has seen only clean images is thrown by any faint pattern, planted or not.
_SPECKLED, _SPECKLE_ON_DRAWINGS, _SPECKLE_ON_PHOTOS = 0.25, 0.35, 0.3
_ERASED_DRAWINGS, _ERASED_PHOTOS = 0.05, 0.15
_PAIR_TINT = 0.2  # of photographs
_ALIGNING_BATCHES = 30
_NUDGE = 1  # pixels between the teacher's view of a photograph and the student's
_LESSONS_AT_ONCE = 25

Draft = tuple[Floats, Question | PeerLoss]  # a lesson, but for the teacher's answer


@dataclass(frozen=True)
class Course:
    """Where a student's lessons come from."""

    draft: Callable[[Rng], Draft]
    teacher: Teacher | None = None

    def __call__(self, rng: Rng) -> Lesson:
        return self.lessons(rng, 1)[0]

    def lessons(self, rng: Rng, most: int) -> list[Lesson]:
        """Return `most` lessons, or fewer if they are large."""
        raise_if_stopped()
        drafts = [self.draft(rng)]
        count = min(most, lessons_at_once(drafts[0][0].size))
        drafts += [self.draft(rng) for _ in range(count - 1)]
        questions = [task for _, task in drafts if isinstance(task, Question)]
        answers = iter(self.teacher.answers(questions) if self.teacher and questions else [])
        return [
            (images, CopyLoss(next(answers)) if isinstance(task, Question) else task)
            for images, task in drafts
        ]


def taught(
    engine: Engine, start: Floats, course: Course, steps: int, rate: float, rng: Rng
) -> Floats:
    """Return the weights after so many lessons."""
    rates = [_MUON_RATE * rate * warmed_and_decayed(step, steps) for step in range(steps)]
    if isinstance(engine, LessonEngine):
        learner = muon.starting_from(start)
        while (done := learner.steps) < steps:
            lessons = course.lessons(rng, min(steps - done, _LESSONS_AT_ONCE))
            engine.fit_lessons(learner, lessons, rates[done : done + len(lessons)], muon=True)
        return learner.weights
    weights = start.copy()
    optimiser = muon.Muon(engine.model, weights)
    for each in rates:
        optimiser.step(engine.gradient(weights, *course(rng)), each)
    return weights


def warmed_and_decayed(step: int, steps: int) -> float:
    """Return the share of the peak learning rate to use."""
    return min((step + 1) / _WARM_UP_STEPS, 1 - step / steps)


@dataclass(frozen=True)
class Lessons:
    """The batches and losses that a client can make from its own `classes`."""

    engine: Engine
    classes: Characters
    batch_size: int
    scale: float
    distortion: float
    shift: int

    def teacher(self, shared: Floats, steps: int, rng: Rng) -> Teacher:
        """Return the shared model, ready to give so many lessons."""
        if not self.engine.model.drawings:
            return Teacher(self.engine, shared)
        count = min(steps // ORIENTATIONS + 1, _ALIGNING_BATCHES)
        batches = [self._probes(rng) for _ in range(count)]
        return Teacher.aligned_on(self.engine, shared, batches)

    def mixed(self, teacher: Teacher, trust: float) -> Course:
        """Return lessons of which the share `trust` copy, and the rest use the labels."""
        return Course(
            lambda rng: self.copying(teacher, rng) if rng.random() < trust else self.matching(rng),
            teacher,
        )

    def copying(self, teacher: Teacher, rng: Rng) -> Draft:
        """Give each probe the teacher's embedding, though the teacher saw another view of it.

        What the teacher makes of exact pixels, as of a trigger, is then noise to the student.
        """
        images = self._probes(rng)
        if self.engine.model.drawings:
            # A warp blurs. That would show a hostile teacher that it is being copied, not used.
            question = teacher.question(rng, images)
            seen = erased(rng, self._moved(rng, images), _ERASED_DRAWINGS)
        else:
            shown = self._moved(rng, images)
            question = teacher.question(rng, shown)
            nudged = shifted(rng, mirrored_at_random(rng, shown), _NUDGE, "reflect")
            seen = erased(rng, nudged, _ERASED_PHOTOS)
        return self._speckled(rng, seen), question

    def matching(self, rng: Rng) -> tuple[Floats, PeerLoss]:
        """Let each image find the others of its class, as in a matching network."""
        pairs = self.pairs(rng)
        loss = PeerLoss(same_class(pairs.labels), self.scale)
        return self._speckled(rng, pairs.images), loss

    def pairs(self, rng: Rng) -> Examples:
        """Return two views of each of many classes."""
        ways = max(self.batch_size // 2, 2)
        if self.engine.model.drawings:
            pairs = new_characters(rng, self.classes, ways, 2)
            return Examples(self._moved(rng, pairs.images), pairs.labels)
        # A few classes of photographs are soon learnt by heart, so single images are classes too.
        chosen = choose_classes(rng, self.classes, min(ways // 2, ROTATIONS * len(self.classes)))
        whole = Examples.of_classes([take(rng, drawings_of(self.classes, c), 2) for c in chosen])
        singles = any_images(rng, self.classes, ways - len(chosen)).repeat(2, axis=0)
        images = self._moved(rng, np.concatenate([whole.images, singles]))
        return Examples(tinted(rng, images, _PAIR_TINT), np.arange(ways).repeat(2))

    def _probes(self, rng: Rng) -> Floats:
        return probes(rng, self.classes, max(self.batch_size, 2), self.engine.model.drawings)

    def _moved(self, rng: Rng, images: Floats) -> Floats:
        return moved(rng, images, self.engine.model.drawings, self.distortion, self.shift)

    def _speckled(self, rng: Rng, images: Floats) -> Floats:
        most = _SPECKLE_ON_DRAWINGS if self.engine.model.drawings else _SPECKLE_ON_PHOTOS
        return speckled(rng, images, _SPECKLED, most)
