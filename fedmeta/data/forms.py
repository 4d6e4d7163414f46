"""The form in which images reach a model: their size, their channels, and drawing or photo."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from fedmeta.core.arrays import Pixels
from fedmeta.core.errors import DataError
from fedmeta.core.progress import Progress
from fedmeta.data.decoding import Source, on_one_scale, opened
from fedmeta.data.imageset import IMAGE_SIZE, ImageSet, cached
from fedmeta.data.pictures import on_paper, on_white, read_drawing, read_photo, scaled
from fedmeta.data.settings import DataSettings

PHOTO_SIZE = 84  # mini-ImageNet's
MOST_BYTES = 4 * 2**30

_LEAST_SIZE = 16  # Conv4 halves an image four times
_UNSEEN_PHOTO_SIZE = 32
_SAMPLES = 48
_GLANCE = (64, 64)
_NEAR = 16  # shades this close count as the same


@dataclass(frozen=True)
class Form:
    side: int = IMAGE_SIZE
    channels: int = 1
    drawings: bool = True  # never in colour

    @classmethod
    def of(cls, shape: tuple[int, ...], drawings: bool) -> Self:
        return cls(shape[0], math.prod(shape[2:]), drawings and not shape[2:])

    @classmethod
    def for_photographs(cls, data: DataSettings) -> Self:
        """Return the form of colour photographs at the largest side, with what the user has set."""
        return cls(data.largest_side or PHOTO_SIZE, 3, drawings=False).amended(data)

    @property
    def shape(self) -> tuple[int, ...]:
        square = (self.side, self.side)
        return (*square, self.channels) if self.channels > 1 else square

    def __str__(self) -> str:
        photos = "colour photographs" if self.channels > 1 else "grey photographs"
        return f"{'drawings' if self.drawings else photos} at {self.side} x {self.side}"

    def amended(self, data: DataSettings) -> Self:
        """Return this form with what the user has set."""
        channels = data.channels or (1 if data.drawings else self.channels)
        drawings = self.drawings if data.drawings is None else data.drawings
        return type(self)(data.image_size or self.side, channels, drawings and channels == 1)

    def read(self, source: Source) -> Pixels:
        return read_drawing(source, self.side) if self.drawings else read_photo(source, self.shape)

    def require_room(self, count: int) -> None:
        if (size := count * math.prod(self.shape)) > MOST_BYTES:
            raise DataError(
                f"{count:,} {self} would take {size / 2**30:.1f} GiB of memory, and the limit is "
                f"{MOST_BYTES // 2**30} GiB. Use fewer images, or a lower data.image_size."
            )


def choose_form(sources: Sequence[Source], data: DataSettings) -> Form:
    """Judge by a sample of the images whatever `data` leaves open. With none, read in colour."""
    if None not in (data.image_size, data.channels, data.drawings):
        return Form().amended(data)
    if not sources:
        side = IMAGE_SIZE if data.drawings else _UNSEEN_PHOTO_SIZE
        return Form(side, 3, drawings=False).amended(data)
    places = np.unique(np.linspace(0, len(sources) - 1, _SAMPLES).astype(int))
    (sample,) = on_one_scale([[sources[place] for place in places]], Progress())
    looks = [_look(source) for source in sample]
    colour = any(look.colour for look in looks)
    drawings = not colour and bool(np.mean([look.ink_on_paper for look in looks]) >= 0.75)
    form = Form(channels=3 if colour else 1, drawings=drawings).amended(data)
    typical = int(np.median([min(look.size) for look in looks]))
    largest = data.largest_side or PHOTO_SIZE
    uniform = all(look.size == (typical, typical) for look in looks) and typical <= PHOTO_SIZE
    side = IMAGE_SIZE if form.drawings and not uniform else min(typical, largest)
    return replace(form, side=data.image_size or max(side, _LEAST_SIZE))


def reformed(images: ImageSet, data: DataSettings) -> ImageSet:
    """Bring a set that comes in a form of its own to the one that `data` asks for."""
    native = Form.of(images.shape, images.drawings)
    if (form := native.amended(data)) == native:
        return images
    form.require_room(sum(images.counts))

    def build() -> ImageSet:
        turned = images.drawings != form.drawings  # a photo of a drawing shows dark ink
        classes = [
            np.stack([scaled(Image.fromarray(image), form.shape) for image in each])
            for each in (map(np.invert, images.images) if turned else images.images)
        ]
        return replace(images, images=classes, drawings=form.drawings)

    key = f"{images.name}-{form.side}-{form.channels}-{form.drawings:d}"
    return cached(key, build, images.sha256)


class _Look(NamedTuple):
    size: tuple[int, int]
    colour: bool
    ink_on_paper: bool


def _look(source: Source) -> _Look:
    with opened(source, 2 * PHOTO_SIZE) as picture:
        small = picture.resize(_GLANCE, Image.Resampling.NEAREST)
        colours, shades = np.asarray(on_white(small)), np.asarray(on_paper(small), np.float32)
    from_paper = np.abs(shades - np.median(shades))
    return _Look(
        picture.size,
        colour=bool(np.mean(np.ptp(colours, axis=2) > _NEAR) > 0.005),
        ink_on_paper=bool(np.mean(from_paper <= _NEAR) > 0.6 and from_paper.max() > 4 * _NEAR),
    )
