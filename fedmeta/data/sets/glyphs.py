"""`glyphs`: generated characters that look handwritten, in Omniglot's number and shape.

A character is a few Bezier strokes. Characters of one alphabet draw their strokes from a
shared stock, so they resemble each other; each drawing bends, moves and slants them anew.
"""

import numpy as np
from numpy.typing import NDArray

from fedmeta.core.arrays import Pixels
from fedmeta.core.progress import Progress
from fedmeta.core.randomness import stream
from fedmeta.data.forms import reformed
from fedmeta.data.imageset import CHARACTERS, DRAWINGS, IMAGE_SIZE, ImageSet, cached
from fedmeta.data.sets.base import DataSource, Loaded
from fedmeta.data.settings import DataSettings

TARGET = "Glyphs01/character01"
BACKDOOR = [f"Glyphs{alphabet:02}/character01" for alphabet in (2, 3, 4, 5)]

# Stored runs record these drawings' hash, so different drawings need a data set of a new name.
_ALPHABET_SIZE = 30
_STOCK_STROKES = 8
_POINTS_PER_STROKE = 24
_MOST_SHARING = 600  # more clients would get a single character of the set

Points = NDArray[np.float64]


class Glyphs(DataSource):
    name = "glyphs"
    about = "generates characters, and needs no download"
    title = "generated glyphs, not Omniglot"
    like_omniglot = generated = True
    refuses_root = "data.root has no meaning for data=glyphs, which are generated."
    target, backdoor = TARGET, BACKDOOR

    def load(self, data: DataSettings, progress: Progress) -> Loaded:
        return reformed(load_glyphs(), data), None

    @classmethod
    def characters_each(cls, data: DataSettings, clients: int) -> int | None:
        return data.characters or (12 if clients > _MOST_SHARING else None)


def load_glyphs() -> ImageSet:
    return cached("glyphs", _generate)


def _generate() -> ImageSet:
    places = [divmod(index, _ALPHABET_SIZE) for index in range(CHARACTERS)]
    names = [f"Glyphs{alphabet + 1:02}/character{number + 1:02}" for alphabet, number in places]
    return ImageSet(Glyphs.name, names, np.stack([draw_character(*place) for place in places]))


def draw_character(alphabet: int, number: int) -> Pixels:
    """Return all drawings of one character. They depend on nothing but its place."""
    stock = stream(0, "glyphs", alphabet).uniform(-1, 1, (_STOCK_STROKES, 4, 2))
    rng = stream(0, "glyphs", alphabet, number)
    count = rng.integers(2, 5)
    strokes = stock[rng.choice(_STOCK_STROKES, count, replace=False)]
    strokes = strokes * rng.uniform(0.6, 1.1, (count, 1, 2)) + rng.normal(0, 0.3, (count, 1, 2))
    curves = _trace(strokes)
    centre = (curves.max(axis=(0, 1)) + curves.min(axis=(0, 1))) / 2
    strokes = (strokes - centre) / np.abs(curves - centre).max()

    drawn = strokes + rng.normal(0, 0.14, (DRAWINGS, count, 4, 2))
    drawn += rng.normal(0, 0.08, (DRAWINGS, count, 1, 2))
    slant = np.eye(2) + rng.normal(0, 0.14, (DRAWINGS, 1, 2, 2))
    place = (IMAGE_SIZE - 1) / 2 + rng.normal(0, 1.7, (DRAWINGS, 1, 1, 2))
    return _ink(_trace(drawn @ slant) * 0.31 * IMAGE_SIZE + place)


def _trace(strokes: Points) -> Points:
    """Turn (..., 4, 2) control points into points along cubic Bezier curves."""
    t = np.linspace(0, 1, _POINTS_PER_STROKE)[:, None]
    return np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3]) @ strokes


def _ink(curves: Points) -> Pixels:
    """Render (drawing, stroke, point, 2) with a Gaussian pen, which separates by axis."""
    points = ((curves[:, :, 1:] + curves[:, :, :-1]) / 2).reshape(DRAWINGS, -1, 2)
    lengths = np.linalg.norm(np.diff(curves, axis=2), axis=3).reshape(DRAWINGS, -1, 1)
    distances = np.abs(points[..., None] - np.arange(IMAGE_SIZE))
    pen = np.exp(-(np.minimum(distances / 0.7, 6) ** 2))
    ink = (pen[:, :, 0] * lengths).transpose(0, 2, 1) @ pen[:, :, 1]
    pixels: Pixels = np.rint(255 * np.minimum(0.75 * ink, 1)).astype(np.uint8)
    return pixels
