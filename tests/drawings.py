"""Tracing the images of an episode back to the drawings that they were made from."""

from functools import cache

import numpy as np
from PIL import Image

from fedmeta.attacks.triggers.guard import GuardedTrigger
from fedmeta.attacks.triggers.marks import Dots, Patch, Unmarked
from fedmeta.data import kernels
from fedmeta.data.augment import with_channels
from fedmeta.data.sets.glyphs import load_glyphs

DOTS, PATCH, UNMARKED = (GuardedTrigger(kind()) for kind in (Dots, Patch, Unmarked))
LABELS = ["=1+1", "a, b", "\xe9", "+", "five", "six", "seven"]  # more than a model's ways


def key(image):
    return (np.rint(255 * image) if image.dtype.kind == "f" else image).astype(np.uint8).tobytes()


def keys(characters):
    return {key(drawing) for drawings in characters for drawing in drawings}


@cache
def origins():
    """Map the key of any rotation of any glyph to its (character, rotation)."""
    glyphs = load_glyphs()
    return {
        drawing.tobytes(): (name, turns)
        for name, drawings in zip(glyphs.characters, glyphs.images, strict=True)
        for turns in range(4)
        for drawing in np.rot90(drawings, turns, axes=(1, 2))
    }


def classes_by_label(examples):
    found = {}
    for image, label in zip(examples.images, examples.labels, strict=True):
        found.setdefault(label, set()).add(origins()[key(image)])
    return found


def save(drawing, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(255 - drawing).save(path)


def resampled(images, linear, moves):
    """Read each image at `linear @ place + move`, from its centre, by the kernel behind warps."""
    out, side = np.empty(images.shape, np.float32), images.shape[1]
    grid = np.indices((side, side), np.float32).reshape(2, -1) - np.float32((side - 1) / 2)
    from_border = moves + (side + 1) / 2
    kernels.interpolate(with_channels(out), with_channels(images), linear @ grid, from_border)
    return out
