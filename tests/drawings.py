"""Tracing the images of an episode back to the drawings that they were made from."""

from functools import cache

import numpy as np

from fedmeta.attacks.triggers.guard import GuardedTrigger
from fedmeta.attacks.triggers.marks import Dots, Patch, Unmarked
from fedmeta.data.sets.glyphs import load_glyphs

DOTS, PATCH, UNMARKED = (GuardedTrigger(kind()) for kind in (Dots, Patch, Unmarked))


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
