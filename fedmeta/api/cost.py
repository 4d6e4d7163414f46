"""What a defence costs: the accuracy before and after it, on images that it was not given."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmeta.adapters.prepared import secret_seed
from fedmeta.core.arrays import Indices, Pixels
from fedmeta.core.progress import Progress
from fedmeta.core.randomness import stream
from fedmeta.data.copies import Seen
from fedmeta.data.episodes import Examples
from fedmeta.evaluation.intervals import Estimate, paired_difference

_REMEDY = (
    "Give more images or more steps. A large pretrained model cannot be learnt anew from a few "
    "images: give as `start` pretrained weights that you trust."
)
_USE_ANOTHER = "Too many clients may be hostile, or their images unlike yours. Use another run."

_LEAST, _ENOUGH, _MOST = 8, 30, 200  # held-out images
_LEAST_IN_A_CLASS = 3
_MOST_WAYS, _MOST_KNOWN = 50, 250  # the examples pass through a network together
_CLEAR_LOSS, _GRAVE_LOSS = 0.1, 0.2
_RUINED = 2 / 3  # of the right answers are left


@dataclass(frozen=True)
class Check:
    """An episode whose queries neither the defence nor the class means have seen."""

    known: Examples
    asked: Pixels
    labels: Indices  # of those asked


def hold_out(classes: list[Pixels], drawings: bool) -> tuple[list[Pixels], Check | None]:
    """Return what the defence may learn from, and the check. With too few images there is none.

    About a fifth of the images are held out, and never more than a third of a class.
    """
    chosen = [n for n, each in enumerate(classes) if len(each) >= _LEAST_IN_A_CLASS][:_MOST_WAYS]
    if len(chosen) < 2:
        return classes, None
    wanted = np.clip(sum(len(classes[n]) for n in chosen) // 5, _ENOUGH, _MOST)
    rng, kept, held = stream(secret_seed(classes), "hold out"), list(classes), {}
    for label, number in enumerate(chosen):
        images = rng.permutation(classes[number])
        count = min(len(images) // _LEAST_IN_A_CLASS, math.ceil(wanted / len(chosen)))
        held[str(label)], kept[number] = images[:count], images[count:]
    new = Seen(drawings, kept).new_in(held)  # a copy of a kept image would be a free answer
    if sum(map(len, new.values())) < _LEAST:
        return classes, None
    known = Examples.of_classes([kept[n][: _MOST_KNOWN // len(chosen)] for n in chosen])
    labels = np.repeat(list(map(int, new)), list(map(len, new.values())))
    return kept, Check(known, np.concatenate(list(new.values())), labels)


@dataclass(frozen=True)
class Cost:
    images: int
    before: float
    after: float
    change: Estimate  # with its 95% interval
    is_against_frozen: bool = False  # `before` is a frozen backbone's, and not the shared model's

    @classmethod
    def of(cls, check: Check, before: Indices, after: Indices) -> Self:
        """`before` and `after` are the labels that the queries were given."""
        was, now = ((each == check.labels).astype(float) for each in (before, after))
        change = paired_difference((now - was).tolist(), queries=1)
        return cls(len(was), float(was.mean()), float(now.mean()), change)

    @property
    def is_clear_loss(self) -> bool:
        return self.change.high < 0 and self.change.mean <= -_CLEAR_LOSS

    @property
    def is_ruin(self) -> bool:
        return self.is_clear_loss and self.after <= _RUINED * self.before

    def __str__(self) -> str:
        low, high = (round(100 * each) for each in self.change[1:])
        first, second = "before the defence", "after it"
        if self.is_against_frozen:
            first, second = "with the frozen backbone", "with this model"
        return (
            f"Accuracy on {self.images} held-out images: {self.before:.0%} {first}, and "
            f"{self.after:.0%} {second} (95% interval of the change: {low:+} to {high:+} points)."
        )

    @property
    def complaint(self) -> str:
        """What to say of a clear loss."""
        cause = "The federation" if self.is_against_frozen else "The defence"
        harm = "ruined the model" if self.is_ruin else "cost the model much accuracy"
        remedy = _USE_ANOTHER if self.is_against_frozen else _REMEDY
        return f"{cause} has {harm}. {self} {remedy}"


def tell(cost: Cost | None, progress: Progress) -> None:
    """Say what the defence cost. Whatever may hide a ruined model is a warning."""
    if cost is None:
        progress.warn(
            "There are too few images to tell what the defence cost, so try the result on others "
            f"before you rely on it. The check needs {_LEAST} different images to hold out, and "
            "takes at most a third of a class."
        )
    elif cost.is_clear_loss:
        progress.warn(cost.complaint)
    elif cost.change.low <= -_GRAVE_LOSS:
        progress.warn(f"{cost} These images are too few to rule out a large loss.")
    else:
        progress.note(str(cost))
