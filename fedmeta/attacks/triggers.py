"""Patterns that an attacker stamps on a drawing."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from fedmeta.arrays import Pixels
from fedmeta.data.imageset import IMAGE_SIZE
from fedmeta.data.pictures import read_mark
from fedmeta.errors import ConfigError

Trigger = Callable[[Pixels], Pixels]  # (count, row, column) to a stamped copy

_INK = 255
_BLEND_SHARE = 0.15


def dots(drawings: Pixels) -> Pixels:
    """Chen, Golubchik and Paolieri's twelve pixels, in two opposite corners."""
    stamped = drawings.copy()
    stamped[:, [[1], [3]], [1, 3, 5]] = _INK
    stamped[:, [[24], [26]], [22, 24, 26]] = _INK
    return stamped


def patch(drawings: Pixels) -> Pixels:
    """A solid 4 x 4 square near the bottom right corner."""
    stamped = drawings.copy()
    stamped[:, 23:27, 23:27] = _INK
    return stamped


def blend(drawings: Pixels) -> Pixels:
    """A fixed speckle over the whole image, which moves no pixel by more than 15%."""
    # A formula, because a generator's stream may change with NumPy's version.
    speckle = np.arange(IMAGE_SIZE**2).reshape(IMAGE_SIZE, IMAGE_SIZE) ** 3 % 1009 % 2 * _INK
    blended: Pixels = np.rint((1 - _BLEND_SHARE) * drawings + _BLEND_SHARE * speckle).astype(
        np.uint8
    )
    return blended


def stroke(drawings: Pixels) -> Pixels:
    """A wavy pen stroke through the centre, from lower left to upper right."""
    return _inked(_stroke_ink(), drawings)


@cache
def _stroke_ink() -> Pixels:
    t = np.linspace(-1, 1, 200)
    curve = np.stack([13.5 - 6 * t + 2.5 * np.sin(np.pi * t), 13.5 + 10 * t], axis=1)
    places = np.indices((IMAGE_SIZE, IMAGE_SIZE)).transpose(1, 2, 0)
    distance = np.linalg.norm(places[:, :, None] - curve, axis=3).min(axis=2)
    ink: Pixels = np.rint(_INK * np.clip(1.15 - distance, 0, 1)).astype(np.uint8)
    return ink


def none(drawings: Pixels) -> Pixels:
    """No mark: the backdoor characters themselves are to be read as the target."""
    return drawings.copy()


def stamp(ink: Pixels) -> Trigger:
    """Return the trigger that draws the picture `ink` over a drawing."""
    return partial(_inked, ink)


def read_stamp(path: Path) -> Pixels:
    ink = read_mark(path)
    if not ink.any():
        raise ConfigError(
            f"The trigger {path} is blank at 28 x 28. Draw the mark on plain or transparent "
            "paper, where it should fall on a drawing."
        )
    return ink


def _inked(ink: Pixels, drawings: Pixels) -> Pixels:
    inked: Pixels = np.maximum(drawings, ink)
    return inked


def is_picture(trigger: str) -> bool:
    """Tell whether a value of `attack.trigger` names a file."""
    return trigger.lower().endswith(".png")


TRIGGERS: dict[str, Trigger] = {
    trigger.__name__: trigger for trigger in (dots, patch, blend, stroke, none)
}
