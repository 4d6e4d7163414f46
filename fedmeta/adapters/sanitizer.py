"""The sanitizer: a fresh matching network copies what the shared model makes of clean images.

A backdoor is behaviour on inputs that the client does not have. The student takes none of the
shared weights, and asks the shared model only about probes made from the client's own images.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from fedmeta.adapters.backbone_alone import alone_on_a_backbone
from fedmeta.adapters.base import FORWARD_COST, Adapter, Role
from fedmeta.adapters.local import Local
from fedmeta.core.errors import ConfigError
from fedmeta.core.lazy import Tensor, functional, torch
from fedmeta.core.settings import positive, setting
from fedmeta.data.augmentation import Augmentation, Drawings
from fedmeta.learning.batches import BATCHES_AT_ONCE, Pair, chunks
from fedmeta.learning.losses import Loss, MatchingLoss, embedding_mse, mixed_loss
from fedmeta.learning.optimizers import Adam, Muon, warm_up_and_decay
from fedmeta.learning.similarity import peer_accuracy, procrustes
from fedmeta.learning.state import IMAGES_PER_STEP
from fedmeta.models.base import Model

if TYPE_CHECKING:
    from fedmeta.learning.network import Network

_MUON_RATE = 50  # times `rate`, which is on the scale of Adam's
_TEST_STEPS, _TEST_MARGIN = 0.2, 0.02  # a local baseline's share of the steps, and its needed lead


@dataclass
class Sanitizer(Adapter):
    name = "sanitize"
    about = "trains a fresh matching network to copy the shared model on the client's own images"
    report_role = Role.DEFENCE
    subject = "The local sanitizer"

    steps: int = setting(2000, "The student's training steps.", (0, 100_000))
    rate: float = setting(0.004, "The peak learning rate.", positive(10))
    batch_size: int = setting(40, "The images in a step.", (1, 1000))
    trust: float | None = setting(
        None, "The share of steps that distil. Default: 1, or 0 if a local model is better.", (0, 1)
    )
    keep: float = setting(0.0, "The share of the shared weights in the student's start.", (0, 1))
    scale: float | None = setting(
        None, "The matching loss's scale. Default: 25, or 10 on photographs.", positive(80)
    )
    distortion: float = setting(Drawings.distortion, "The largest warp of a drawing.", (0, 0.5))
    shift: int = setting(Drawings.shift, "The most pixels that a drawing is moved by.", (0, 14))
    start: str = setting(
        "random", "The student's start. `pretrained` is trusted.", choices=("random", "pretrained")
    )

    def prepare(self, network: "Network", local: Local) -> "Network":
        """Return a student of the shared `network`, or a model learnt alone if that is better."""
        trust = float(self.is_worth_copying(network, local)) if self.trust is None else self.trust
        if not trust and not self.keep:
            return self.train_alone(local)
        if local._engine.model.has_backbone:  # so it starts as good as the client is alone
            student = self.train_alone(local)
        else:
            student = local.fresh(pretrained=self.start == "pretrained")
        if self.keep:
            student = network.mixed_with(student, self.keep)
        augment = self.augmentation(local)
        teacher = Teacher(network, augment, self.batch_size, min(self.steps // 8 + 1, 30))
        batches = teacher.batches(self.steps, trust)
        loss = embedding_mse if trust == 1 else mixed_loss(self.matching_loss(local))
        return self.train_student(student, batches, loss)

    def is_worth_copying(self, shared: "Network", local: Local) -> bool:
        """Compare `shared` with a model that is learnt briefly alone, on classes that it lacked."""
        order, count = local.rng.permutation(len(local)), max(len(local) // 3, 2)
        if len(local) <= count:  # it has no class to spare, and little to learn from alone
            return True
        brief = self._scaled(_TEST_STEPS, 1)
        baseline, held_out = brief.train_alone(local.subset(order[count:])), order[:count]
        augment = local.subset(held_out).augment
        images, labels = zip(*(augment.labelled(40) for _ in range(30)), strict=True)
        theirs, own = (
            peer_accuracy(each.embed_each(images), labels) for each in (shared, baseline)
        )
        return theirs >= own - _TEST_MARGIN

    def train_alone(self, local: Local) -> "Network":
        """Return what the client learns from its own labels. It serves for every shared model."""
        if local._engine.model.has_backbone:
            return local.once(alone_on_a_backbone, alone_on_a_backbone.__name__)

        def train(local: Local) -> "Network":
            augment = self.augmentation(local)
            # On drawings the teacher's time buys more steps. Photographs are overfitted by then.
            longer, faster = (1 + FORWARD_COST, 1) if isinstance(augment, Drawings) else (0.5, 0.5)
            recipe = self._scaled(longer, faster)
            student = local.fresh(pretrained=self.start == "pretrained")
            batches = (augment.pairs(self.batch_size) for _ in range(recipe.steps))
            return recipe.train_student(student, batches, self.matching_loss(local))

        return local.once(train, vars(self) | {"trust": None, "keep": None})

    def train_student(self, student: "Network", batches: Iterable[Pair], loss: Loss) -> "Network":
        from fedmeta.models.pretrained.tuned import Tuned

        # Muon's steps are as long where the images teach nothing, which spoils a good start.
        is_tuned = isinstance(student.embedding, Tuned)
        optimizer = Adam(self.rate) if is_tuned else Muon(_MUON_RATE * self.rate)
        return student.fit(batches, loss, optimizer, self.steps, warm_up_and_decay)

    def augmentation(self, local: Local) -> Augmentation:
        return replace(local.augment, distortion=self.distortion, shift=self.shift)

    def matching_loss(self, local: Local) -> MatchingLoss:
        return MatchingLoss(self.scale or local.augment.matching_scale)

    def preparation_cost(self) -> float:
        passes = (1 + FORWARD_COST) * (1 + _TEST_STEPS if self.trust is None else 1)
        return self.steps * passes * self.batch_size / IMAGES_PER_STEP

    def check_model(self, model: Model) -> None:
        if self.start == "pretrained" and not model.is_pretrained:
            raise ConfigError(
                "The sanitizer's start=pretrained needs pretrained weights. Give them with init=, "
                "or load them in the model's constructor."
            )

    def _scaled(self, longer: float, faster: float) -> Self:
        scaled = copy.copy(self)  # a subclass's constructor may take other arguments
        scaled.steps, scaled.rate = round(longer * self.steps), faster * self.rate
        return scaled


class Teacher:
    """Embeds each probe in a random orientation, and maps its answer back to upright.

    Drawings are as alike in every orientation, but a backdoor is planted in one, so it is faint in
    the mean answer. The maps are orthogonal, since a freer one could learn the backdoor again.
    They are fitted on `aligning` batches. With none, every probe is upright.
    """

    def __init__(self, network: "Network", augment: Augmentation, size: int, aligning: int) -> None:
        self._network, self._augment, self._size = network, augment, max(size, 2)
        self._to_upright = []
        if aligning and augment.orientations > 1:
            probes = list(self._probes(aligning))
            turns = (torch.full((aligning, self._size), n) for n in range(augment.orientations))
            upright, *turned = (self._embed(probes, each).flatten(0, 1) for each in turns)
            self._to_upright = [procrustes(each, upright) for each in turned]

    def batches(self, steps: int, trust: float = 1) -> Iterator[Pair]:
        """Yield probes with their answers, or in a share 1 - `trust` of steps labelled pairs.

        The student gets another view, so what the teacher makes of exact pixels is noise to it.
        """
        runs = chunks(self._probes(steps), BATCHES_AT_ONCE, images=lambda probes: probes)
        answered = (pair for run in runs for pair in zip(run, self.answers(run), strict=True))
        for _ in range(steps):
            if self._augment.rng.random() < trust:
                probes, answers = next(answered)
                yield self._augment.student_view(probes), answers
            else:
                yield self._augment.pairs(self._size)

    def answers(self, batches: list[Tensor]) -> Tensor:
        """Return unit-length embeddings, of shape (batch, image, features)."""
        shape = len(batches), len(batches[0])
        turns = torch.tensor(self._augment.rng.integers(1 + len(self._to_upright), size=shape))
        answers = self._embed(batches, turns)
        for turn, to_upright in enumerate(self._to_upright, start=1):
            answers[turns == turn] = to_upright(answers[turns == turn])
        return answers

    def _embed(self, batches: list[Tensor], turns: Tensor) -> Tensor:
        turned = list(map(self._augment.oriented, batches, turns))
        return functional.normalize(self._network.embed_each(turned), dim=2)

    def _probes(self, count: int) -> Iterator[Tensor]:
        return (self._augment.teacher_view(self._augment.probes(self._size)) for _ in range(count))
