"""Batches that a client makes from its own images. The kind of image decides how.

Images come and go as tensors on the CPU, of shape (count, channels, size, size).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.lazy import Tensor, torch
from fedmeta.data import augment
from fedmeta.data.episodes import (
    ROTATIONS,
    CleanEpisodes,
    Examples,
    choose_classes,
    drawings_of,
    pick_classes,
    take,
)
from fedmeta.data.split import Characters
from fedmeta.data.tensors import Batch, as_array, as_tensor
from fedmeta.data.views import (
    DISTORTION,
    SHIFT,
    AugmentedClasses,
    Packed,
    any_images,
    moved,
    new_characters,
)

_SPECKLED = 0.25  # the share of images that get noise


@dataclass(frozen=True)
class Augmentation(ABC):
    orientations: ClassVar[int]  # in which images are as alike as they are upright
    matching_scale: ClassVar[float]  # what a matching loss best multiplies cosines by
    _speckle: ClassVar[float]  # the greatest opacity of noise
    _erased: ClassVar[float]  # the share of a student's views that lose some small boxes

    classes: Packed
    rng: Rng
    distortion: float = DISTORTION  # the largest warp of a drawing
    shift: int = SHIFT  # the most pixels that a drawing is moved by

    @abstractmethod
    def probes(self, count: int) -> Tensor:
        """Return unlabelled images that range far beyond the client's own."""

    def moved(self, images: Tensor) -> Tensor:
        """Return another view of each image, which shows the same class."""
        return as_tensor(self._moved(as_array(images)))

    def oriented(self, images: Tensor, orientations: Tensor) -> Tensor:
        """Turn each image by so many quarters. From the fifth orientation on, mirror it too."""
        return as_tensor(augment.each_oriented(as_array(images), orientations.numpy()))

    @abstractmethod
    def teacher_view(self, probes: Tensor) -> Tensor:
        """Return the probes as a model meets images in use, so that it cannot tell them apart."""

    def student_view(self, shown: Tensor) -> Tensor:
        """Return other views of what a teacher was shown, some with stray marks."""
        return as_tensor(self.marked(self._nudged(as_array(shown))))

    def marked(self, images: Floats) -> Floats:
        """Give some stored images stray marks. Otherwise a network is thrown by any pattern."""
        return self._speckled(augment.erased(self.rng, images, self._erased))

    def pairs(self, count: int) -> Batch:
        """Return `count` images, which are two views of each of many classes."""
        pairs = self.stored_pairs(count)
        return replace(pairs, images=self._speckled(pairs.images)).batch()

    def stored_pairs(self, count: int) -> Examples:
        """Return `pairs` as stored arrays, with no noise on them."""
        images = self._pairs(max(count // 2, 2))
        return Examples(images, np.arange(len(images)) // 2)

    @abstractmethod
    def own_classes(self, count: int) -> Batch:
        """Return about `count` views of the client's classes as they are, some with stray marks."""

    @abstractmethod
    def clean_pairs(self, ways: int) -> Batch:
        """Return two views of each of up to `ways` classes, with no noise on them."""

    def episode(self, ways: int, shots: int) -> tuple[Batch, Batch]:
        """Return a support set and queries, each with `shots` unchanged images of each class."""
        ways = min(ways, ROTATIONS * len(self.classes))
        picks = pick_classes(self.rng, self.classes, ways, 2 * shots)
        drawn = [pick.images(self.classes) for pick in picks]
        support = Examples.of_classes([each[:shots] for each in drawn])
        return support.batch(), Examples.of_classes([each[shots:] for each in drawn]).batch()

    @abstractmethod
    def labelled(self, count: int) -> Batch:
        """Return about `count` views of a few classes, as federated matching trains on."""

    @abstractmethod
    def _moved(self, images: Floats) -> Floats: ...

    @abstractmethod
    def _nudged(self, images: Floats) -> Floats: ...

    @abstractmethod
    def _pairs(self, ways: int) -> Floats: ...

    def _speckled(self, images: Floats) -> Floats:
        return augment.speckled(self.rng, images, _SPECKLED, self._speckle)


class Drawings(Augmentation):
    orientations, matching_scale = augment.ORIENTATIONS, 25.0
    _speckle, _erased = 0.35, 0.05

    def probes(self, count: int) -> Tensor:
        return as_tensor(new_characters(self.rng, self.classes, count, 1).images)

    def teacher_view(self, probes: Tensor) -> Tensor:
        return probes  # a warp would blur them

    def labelled(self, count: int) -> Batch:
        return self.clean_pairs(count // 2)

    def own_classes(self, count: int) -> Batch:
        ways = min(count // 2, ROTATIONS * len(self.classes))
        picks = pick_classes(self.rng, self.classes, ways, 2)
        images, labels = Examples.of_classes([pick.images(self.classes) for pick in picks]).batch()
        # Some of `comparison_views` are mirrored.
        mirrored = augment.MIRRORED * self.rng.integers(2, size=ways).repeat(2)
        images = self.oriented(images, torch.tensor(mirrored))
        return Batch(self.student_view(images), labels)

    def clean_pairs(self, ways: int) -> Batch:
        return AugmentedClasses(self.classes, ways, 2, True, 1)(self.rng).batch()

    def _moved(self, images: Floats) -> Floats:
        return moved(self.rng, images, True, self.distortion, self.shift)

    _nudged = _moved

    def _pairs(self, ways: int) -> Floats:
        return self._moved(new_characters(self.rng, self.classes, ways, 2).images)


class Photographs(Augmentation):
    orientations, matching_scale = 1, 10.0
    _speckle, _erased = 0.3, 0.15

    def probes(self, count: int) -> Tensor:
        rng, half = self.rng, count // 2
        images, others = (any_images(rng, self.classes, number) for number in (count, half))
        images[:half] = augment.spliced(images[:half], others, augment.random_lines(rng, half))
        turned = augment.turned_at_random(rng, images, share=0.3)
        return as_tensor(augment.tinted(rng, turned, strength=0.3))

    def teacher_view(self, probes: Tensor) -> Tensor:
        return self.moved(probes)

    def labelled(self, count: int) -> Batch:
        ways = min(len(self.classes), count // 2)
        return AugmentedClasses(self.classes, ways, count // ways, False, 1)(self.rng).batch()

    def own_classes(self, count: int) -> Batch:
        images, labels = self.labelled(count)
        return Batch(self.student_view(images), labels)

    def clean_pairs(self, ways: int) -> Batch:
        return AugmentedClasses(self.classes, ways, 2, False, ROTATIONS)(self.rng).batch()

    def _moved(self, images: Floats) -> Floats:
        return moved(self.rng, images, drawings=False)

    def _nudged(self, images: Floats) -> Floats:
        mirrored = augment.mirrored_at_random(self.rng, images)
        return augment.shifted(self.rng, mirrored, most=1, edge="reflect")

    def _pairs(self, ways: int) -> Floats:
        """A few classes of photographs are soon learnt by heart, so single images count too."""
        rng, classes = self.rng, self.classes
        chosen = choose_classes(rng, classes, min(ways // 2, ROTATIONS * len(classes)))
        whole = Examples.of_classes([take(rng, drawings_of(classes, each), 2) for each in chosen])
        singles = any_images(rng, classes, ways - len(chosen)).repeat(2, axis=0)
        views = self._moved(np.concatenate([whole.images, singles]))
        return augment.tinted(rng, views, strength=0.2)


class FixedViews(Augmentation):
    """For a frozen backbone, to which a known image costs nothing and a new one a whole pass."""

    orientations, matching_scale = 1, 10.0

    def probes(self, count: int) -> Tensor:
        return as_tensor(any_images(self.rng, self.classes, count))

    def teacher_view(self, probes: Tensor) -> Tensor:
        return probes

    def marked(self, images: Floats) -> Floats:
        return images

    def labelled(self, count: int) -> Batch:
        ways = min(len(self.classes), count // 2)
        # With no other views, an image that came twice would be its own nearest neighbour.
        shots = max(min(count // ways, *map(len, self.classes)), 2)
        return CleanEpisodes(self.classes, ways, shots, 1)(self.rng).batch()

    own_classes = labelled

    def clean_pairs(self, ways: int) -> Batch:
        return self.labelled(2 * min(ways, len(self.classes)))

    def _pairs(self, ways: int) -> Floats:
        return as_array(self.clean_pairs(ways).images)

    _moved = _nudged = _speckled = marked


def augmentation_for(
    classes: Characters, rng: Rng, drawings: bool, *, fixed: bool = False
) -> Augmentation:
    kind = FixedViews if fixed else Drawings if drawings else Photographs
    return kind(Packed.of(classes), rng)
