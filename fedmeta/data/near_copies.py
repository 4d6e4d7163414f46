"""Finding images that are almost the same: resized, recompressed, brightened or a little cropped.

Two steps keep this fast. Thumbnails name each image's likeliest originals. Each such pair is then
aligned and compared by the cosine of its edges, which different pictures seldom share.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from fedmeta.core.arrays import Floats, Pixels

_THUMBNAIL, _EDGES = 8, 19  # the sides at which images are compared in the two steps
_LIKELY = 0.8  # the least cosine of two thumbnails that leads to the second step
_SAME = 0.993  # a cosine of edges that makes a copy of two images as they lie
# A lower cosine makes a copy if the pair differs by only `_NEARER` of what is usual in its class.
# Two people may draw a simple character much alike, so drawings must come closer.
_SIMILAR_PHOTOS, _SIMILAR_DRAWINGS, _NEARER = 0.85, 0.97, 0.2
_OTHERS = 5  # the images of a class that show what is usual in it
# In a class that is all one pattern, such as a texture, different images often come close. They
# are told from copies by their noise.
_ONE_PATTERN = 0.6  # a cosine of edges, of either sign
_LEAST_NOISE = 1  # a deviation, of 255
_SHARED_NOISE = 0.3  # a correlation
_MOST_TINT = 48  # of 255: the most by which the colour of a part of a copy may differ
_SAME_SHADES = 0.995  # the correlation of values by which a copy in its class may differ more
_CLIPPED = 250
_SAME_HUE = 0.98  # a cosine of the channels' deviations
_SHIFTS = tuple(pixels / 32 for pixels in (0, -1, 1, -2, 2))  # as shares of the side
_SPANS = (0.875, 0.79, 0.97)  # the middle of an image, and that zoomed in and out by a tenth
# Thin strokes must be aligned more finely.
_FINE_SHIFTS = (*_SHIFTS, *(pixels / 32 for pixels in (-0.5, 0.5, -1.5, 1.5)))
_FINE_SPANS = (*_SPANS, 0.83, 0.92)
_BLOCK = 2**23  # cosines that are computed at once


def near_copies(classes: Sequence[Pixels], drawings: bool, start: int = 0) -> list[int]:
    """Return the number of each image that is almost the same as an earlier one.

    Images are numbered through all the classes. Those before `start` are only compared with.
    """
    images = [image for each in classes for image in each]
    if len(images) <= start:
        return []
    drawings = drawings and images[0].ndim == 2  # they are never in colour
    # A background that all the photographs share, as from a fixed camera, makes none a copy.
    background = np.zeros(images[0].shape, np.float32)
    if not drawings:
        background += sum(each.sum(axis=0) for each in classes) / len(images)
    similar = _SIMILAR_DRAWINGS if drawings else _SIMILAR_PHOTOS
    shifts, spans = (_FINE_SHIFTS, _FINE_SPANS) if drawings else (_SHIFTS, _SPANS)

    def is_copy(number: int, original: int, members: range) -> bool:
        pair = images[number], images[original]
        is_tinted = np.abs(_colours(pair[0]) - _colours(pair[1])).max() > _MOST_TINT
        if is_tinted and not (original in members and _differ_in_exposure(*pair)):
            return False
        if original not in members and _differ_in_hue(*pair):  # colour may be what is labelled
            return False
        moved = np.concatenate([_edges(images[number] - background, shifts, s) for s in spans])

        def cosines(other: int) -> Floats:
            (still,) = _edges(images[other] - background, shifts[:1], spans[0])
            return np.asarray(moved @ still)

        found = cosines(original)
        if found.max() < similar:
            return False
        some = set(members[:: len(members) // _OTHERS or 1]) - {number, original}
        others = [cosines(other) for other in some]
        is_one_pattern = others and np.median(np.abs(others).max(axis=1)) > _ONE_PATTERN
        if is_one_pattern and _have_their_own_noise(*pair):
            return False
        usual = 1 - np.median(np.max(others, axis=1)) if others else 0
        return bool(found[0] >= _SAME or 1 - found.max() < _NEARER * usual)

    thumbnails = np.concatenate([_thumbnail(image - background) for image in images])
    anywhere, copies, end = dict(_likeliest(thumbnails, range(len(images)), start)), [], 0
    for each in classes:
        members, end = range(end, end + len(each)), end + len(each)
        in_class = dict(_likeliest(thumbnails, members, start))
        for number in members:
            likely = {found[number] for found in (in_class, anywhere) if number in found}
            if any(is_copy(number, original, members) for original in likely):
                copies.append(number)
    return copies


def _differ_in_exposure(*pair: Pixels) -> bool:
    """Tell whether one image is the other, pixel for pixel, with more or less light."""
    values = np.stack([image.ravel() for image in pair]).astype(np.float32)
    values = values[:, values.max(axis=0) < _CLIPPED]
    if not values.size:
        return False
    first, second = _unit(values - values.mean(axis=1, keepdims=True))
    return bool(first @ second > _SAME_SHADES)


def _differ_in_hue(*pair: Pixels) -> bool:
    """Tell a thing in another colour from a copy, however little of the image it fills."""
    first, second = _unit(np.stack([np.atleast_3d(image).std(axis=(0, 1)) for image in pair]))
    return bool(first @ second < _SAME_HUE)


def _have_their_own_noise(*pair: Pixels) -> bool:
    """Tell two exposures, each with noise of its own, from a copy, which inherits some."""
    greys = np.stack([_grey(image.astype(np.float32)) for image in pair])
    # Third differences leave little but noise. They magnify it 20 times.
    noises = np.diff(np.diff(greys, 3, axis=1), 3, axis=2).reshape(2, -1) / 20
    is_noisy = noises.std(axis=1).min() > _LEAST_NOISE
    return bool(is_noisy and np.min(np.corrcoef(noises)) < _SHARED_NOISE)


def _likeliest(thumbnails: Floats, among: range, start: int) -> Iterator[tuple[int, int]]:
    """Yield each image from `start` on with the most similar earlier one, if that is likely."""
    rows = _BLOCK // len(thumbnails) or 1
    for first in range(max(start, among.start), among.stop, rows):
        end = min(first + rows, among.stop)
        cosines = thumbnails[first:end] @ thumbnails[among.start : end].T
        cosines[:, first - end :] = np.tril(cosines[:, first - end :], -1)
        for row, best in enumerate(cosines.argmax(axis=1).tolist()):
            if cosines[row, best] >= _LIKELY:
                yield first + row, among.start + best


def _thumbnail(image: Floats) -> Floats:
    weights = _sampling(len(image), _THUMBNAIL)
    small = weights @ _grey(image) @ weights.T
    return _unit((small - small.mean()).reshape(1, -1))


def _colours(image: Pixels) -> Floats:
    """Return the mean colour of each of nine parts of an image."""
    weights = _sampling(len(image), 3)
    colours: Floats = weights @ np.atleast_3d(image).transpose(2, 0, 1) @ weights.T
    return colours


def _edges(image: Floats, shifts: Sequence[float], span: float) -> Floats:
    """Return a unit vector of the image's gradients for each pair of shifts, down and across."""
    weights = np.concatenate([_sampling(len(image), _EDGES, shift, span) for shift in shifts])
    grid = (weights @ _grey(image) @ weights.T).reshape(len(shifts), _EDGES, len(shifts), _EDGES)
    views = grid.swapaxes(1, 2).reshape(-1, _EDGES, _EDGES)
    gradients = [np.diff(views, axis=axis).reshape(len(views), -1) for axis in (1, 2)]
    return _unit(np.concatenate(gradients, axis=1))


def _grey(image: Floats) -> Floats:
    """JPEG keeps this mix of the channels, and blurs the rest."""
    return image @ np.array([0.299, 0.587, 0.114], np.float32) if image.ndim == 3 else image


@cache
def _sampling(side: int, count: int, shift: float = 0, span: float = 1) -> Floats:
    """Return the (count, side) Gaussian weights that shrink `span` of an axis to `count` pixels."""
    centres = shift + span * ((np.arange(count) + 0.5) / count - 0.5)
    distances = (np.arange(side) + 0.5) / side - 0.5 - centres[:, None]
    weights = np.exp(-2 * np.square(distances / max(span / count, 1 / side)))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _unit(rows: Floats) -> Floats:
    """A row with next to no contrast stays short, so that its noise matches nothing."""
    unit: Floats = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)
    return unit
