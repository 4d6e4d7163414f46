"""A trigger that the user has drawn."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from fedmeta.arrays import Pixels
from fedmeta.attacks.triggers.base import INK, TRIGGERS, Trigger, with_ink
from fedmeta.data.imageset import IMAGE_SIZE
from fedmeta.data.pictures import read_mark, read_overlay
from fedmeta.errors import ConfigError
from fedmeta.files import user_path


@dataclass(frozen=True, eq=False)
class PictureTrigger(Trigger):
    name = "FILE.png"
    about = "draws your picture over the image"

    rows: Pixels  # ink for grey images, or else each pixel's colour and opacity

    @classmethod
    def read(cls, path: Path, shape: tuple[int, ...] = (IMAGE_SIZE, IMAGE_SIZE)) -> Self:
        side = shape[0]
        mark = read_overlay(path, side) if shape[2:] else read_mark(path, side)
        if not np.atleast_3d(mark)[..., -1].any():
            raise ConfigError(
                f"The trigger {path} is blank at {side} x {side}. Draw the mark on plain or "
                "transparent paper, where it should fall on an image."
            )
        return cls(mark.reshape(side, -1))

    def __call__(self, images: Pixels) -> Pixels:
        side = len(self.rows)
        if self.rows.shape == (side, side):
            return with_ink(self.rows, images)
        mark = self.rows.reshape(side, side, 4)
        opacity = mark[..., 3:] / np.float32(INK)
        mixed: Pixels = np.rint(opacity * mark[..., :3] + (1 - opacity) * images).astype(np.uint8)
        return mixed


def is_picture(trigger: str) -> bool:
    """Tell whether a value of `attack.trigger` names a file."""
    return trigger.lower().endswith(".png")


def create_trigger(name: str, shape: tuple[int, ...], folder: Path = Path()) -> Trigger:
    """Return the trigger of that name, or the picture at that path from `folder`."""
    if is_picture(name):
        return PictureTrigger.read(folder / user_path(name), shape)
    return TRIGGERS[name]()
