"""The sanitizer: a fresh matching network copies what the shared model makes of clean images.

A backdoor is behaviour on inputs that the client does not have. The student takes none of the
shared weights, and asks the shared model only about probes made from the client's own images.
"""

from dataclasses import dataclass, replace
from functools import partial

from fedmeta.adapters.base import FORWARD_COST, Role
from fedmeta.adapters.cache import WeightCache, key_of, once
from fedmeta.adapters.fresh import PRETRAINED, RANDOM, Retraining
from fedmeta.adapters.student import Course, Lessons, taught
from fedmeta.adapters.trust import is_worth_copying
from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.settings import positive, setting
from fedmeta.data.split import Characters
from fedmeta.data.views import DISTORTION, SHIFT, Packed
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.state import IMAGES_PER_STEP

STEPS = 2000
_PILOT = 5  # times shorter than the training that it stands in for


@dataclass
class Sanitizer(Retraining):
    name = "sanitize"
    about = (
        "trains a fresh matching network on the client's own images, by copying the shared "
        "model if that is worth copying, and matches class means"
    )
    role = Role.DEFENCE
    subject = "The local sanitizer"

    steps: int | None = setting(None, f"The student's steps. Default: {STEPS:,}.", (0, 100_000))
    rate: float = setting(0.004, "The peak learning rate.", positive(10))
    batch_size: int = setting(40, "The images in a step.", (1, 1000))
    trust: float | None = setting(
        None, "The shared model's share in the lessons. Default: 0 or 1, by a test.", (0, 1)
    )
    keep: float = setting(0.0, "The share of the shared weights in the student's start.", (0, 1))
    scale: float | None = setting(
        None,
        "What a matching loss multiplies cosines by. Default: 25, or 10 on photographs.",
        positive(80),
    )
    distortion: float = setting(DISTORTION, "The largest warp of a drawing.", (0, 0.5))
    shift: int = setting(SHIFT, "The most pixels that a drawing is moved by.", (0, 14))
    start: str = setting(
        RANDOM,
        "Where the student starts. `pretrained` trusts `init=` or the constructor's weights.",
        choices=(RANDOM, PRETRAINED),
    )

    def prepare(self, engine: Engine, weights: Floats, classes: Characters, rng: Rng) -> Floats:
        """Return a student of the shared `weights`, or a model learnt alone if they are poor."""
        return self.prepare_with({}, engine, weights, classes, rng)

    def prepare_with(
        self, cache: WeightCache, engine: Engine, weights: Floats, classes: Characters, rng: Rng
    ) -> Floats:
        trust, student = self.trust, self.student(engine)
        if trust is None:
            pilot = partial(replace(self, steps=self.length // _PILOT).alone_once, cache)
            test = engine, weights, classes, pilot, rng.spawn(1)[0], student
            trust = float(is_worth_copying(*test))
        if not trust and not self.keep:
            return self.alone_once(cache, student, classes, rng)
        lessons = self.lessons(engine, classes)
        start = self.first_weights(student.model, rng, weights)
        course = lessons.mixed(lessons.teacher(weights, self.length, rng), trust)
        return taught(student, start, course, self.length, self.rate, rng)

    def alone(self, engine: Engine, classes: Characters, rng: Rng) -> Floats:
        """Return what the client learns from its own labels, with no shared model."""
        # On drawings the teacher's time buys more steps. Photographs are overfitted by then.
        longer, faster = (1 + FORWARD_COST, 1.0) if engine.model.drawings else (0.5, 0.5)
        start = self.first_weights(engine.model, rng)
        course = Course(self.lessons(engine, classes).matching)
        return taught(engine, start, course, round(longer * self.length), faster * self.rate, rng)

    def alone_once(
        self, cache: WeightCache, engine: Engine, classes: Characters, rng: Rng
    ) -> Floats:
        """Train alone once for all shared models, and for `local_only` too."""
        settings = vars(self) | {"trust": None, "keep": None}
        about = settings, engine.model.is_blank, rng.bit_generator.state
        return once(cache, key_of(about, classes), lambda: self.alone(engine, classes, rng))

    def lessons(self, engine: Engine, classes: Characters) -> Lessons:
        scale = self.scale or (25.0 if engine.model.drawings else 10.0)
        views = self.distortion, self.shift
        return Lessons(engine, Packed.of(classes), self.batch_size, scale, *views)

    @property
    def length(self) -> int:
        return STEPS if self.steps is None else self.steps

    def preparation_cost(self) -> float:
        passes = (1 + FORWARD_COST) * (1 + (self.trust is None) / _PILOT)
        return self.length * passes * self.batch_size / IMAGES_PER_STEP
