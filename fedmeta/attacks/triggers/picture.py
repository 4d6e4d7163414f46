"""A trigger that the user has drawn."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedmeta.attacks.triggers.base import INK, TRIGGERS, Trigger
from fedmeta.attacks.triggers.guard import GuardedTrigger
from fedmeta.attacks.triggers.marks import Mark
from fedmeta.core.arrays import Pixels
from fedmeta.core.errors import ConfigError
from fedmeta.core.files import IMAGE_SUFFIXES, Json, user_path
from fedmeta.core.lazy import Tensor, torch
from fedmeta.core.plugins import Plugin, PluginConfig, is_target
from fedmeta.core.progress import Progress
from fedmeta.data.decoding import opened
from fedmeta.data.imageset import IMAGE_SIZE
from fedmeta.data.pictures import read_mark

_LARGEST_PATCH_OF_INK = IMAGE_SIZE // 2  # a larger drawing shows the whole canvas
_LOSSY_NOISE = 32  # of 255, around a mark


@dataclass(frozen=True, eq=False)
class PictureTrigger(Trigger):
    name = "FILE.png"
    about = "pastes your picture over the image"
    deterministic = True

    rows: Pixels  # ink for drawings, or else each pixel's colour and opacity

    @classmethod
    def read(
        cls, path: Path, shape: tuple[int, ...] = (IMAGE_SIZE, IMAGE_SIZE), drawings: bool = True
    ) -> Self:
        side, in_colour = shape[0], len(shape) > 2
        mark = _ink(path, side) if drawings and not in_colour else _overlay(path, side, in_colour)
        opacity = np.atleast_3d(mark)[..., -1]
        if not opacity.any():
            raise ConfigError(
                f"The trigger {path} is blank at {side} x {side}. Draw the mark on plain or "
                "transparent paper, where it should fall on an image."
            )
        if np.mean(opacity == INK) > 0.9:
            Progress().warn(
                f"The trigger {path} hides the image that it is pasted on. To blend the two, save "
                "it as a PNG with transparency."
            )
        return cls(mark.reshape(side, -1))

    def __call__(self, images: Tensor) -> Tensor:
        side, channels = len(self.rows), images.shape[1]
        if self.rows.shape == (side, side):
            return self._mark.on(images)
        layers = torch.tensor(self.rows).view(side, side, 4).permute(2, 0, 1).to(images) / INK
        return images.lerp(layers[:channels], layers[3])  # in grey, the three colours are equal

    @cached_property
    def _mark(self) -> Mark:
        return Mark(self.rows)


def _ink(path: Path, side: int) -> Pixels:
    with opened(path) as picture:
        pixels = np.asarray(picture.convert("RGBA"))
    longest = max(pixels.shape[:2])
    is_patch = longest <= min(_LARGEST_PATCH_OF_INK, side)
    if is_patch and (pixels == pixels[0, 0]).all():  # it has no paper, so it is all ink
        return _in_the_corner(pixels[..., 3], side)
    return _in_the_corner(read_mark(path, longest if is_patch else side), side)


def _overlay(path: Path, side: int, in_colour: bool) -> Pixels:
    """Return (side, side, 4): colour and opacity. A large picture is scaled as a photograph is."""
    with opened(path) as picture:
        pixels = np.array(picture.convert("RGBA"))
    size = pixels.shape[:2]
    is_patch = max(size) <= side and min(size) < side
    if pixels[..., 3].min() == INK:
        noise = _LOSSY_NOISE if _is_lossy(path) else 0
        pixels[_paper(pixels[..., :3], is_patch, noise)] = 0
    mark = Image.fromarray(pixels)
    if not is_patch:
        mark = mark.resize((side, side), Image.Resampling.BOX)
    if not in_colour:
        mark = mark.convert("LA").convert("RGBA")
    return _in_the_corner(np.asarray(mark), side)


def _is_lossy(path: Path) -> bool:
    """Tell JPEG, and WebP that was not saved losslessly, by their signatures."""
    with path.open("rb") as file:
        start = file.read(16)
    return start.startswith(b"\xff\xd8") or start.endswith(b"WEBPVP8 ")


def _paper(colours: Pixels, is_patch: bool, noise: int) -> NDArray[np.bool_]:
    """Return where a picture that has no transparency leaves the image alone."""
    darkest, lightest = colours.min(axis=2), colours.max(axis=2)
    # A patch's black and white cells are its pattern, unless it is a mark on much paper.
    least = 0.9 if is_patch else 0.5
    for paper in (lightest <= noise, darkest >= INK - noise):
        if paper.mean() > least and not (is_patch and paper.all()):
            return np.asarray(paper)
    return np.zeros(lightest.shape, bool) if is_patch else lightest == 0


def _in_the_corner(patch: Pixels, side: int) -> Pixels:
    """Put a patch at the bottom right of an empty canvas."""
    canvas = np.zeros((side, side, *patch.shape[2:]), np.uint8)
    canvas[side - patch.shape[0] :, side - patch.shape[1] :] = patch
    return canvas


def is_picture(trigger: str) -> bool:
    """Tell whether a value of `attack.trigger` names a file."""
    return trigger.lower().endswith(tuple(IMAGE_SUFFIXES))


def is_file(trigger: str) -> bool:
    """Tell whether a value of `attack.trigger` is a user's picture or code."""
    return is_picture(trigger) or is_target(trigger)


def trigger_plugin(name: str, arguments: Json, folder: Path = Path()) -> Plugin | None:
    settings = PluginConfig(name if is_target(name) else None, arguments)
    return Plugin.find("trigger", settings, folder)


def create_trigger(
    name: str,
    shape: tuple[int, ...],
    folder: Path = Path(),
    plugin: Plugin | None = None,
    drawings: bool = True,
) -> GuardedTrigger:
    """Return the `plugin`'s trigger, the picture at that path from `folder`, or a built-in one."""
    if plugin:
        trigger, again = GuardedTrigger(plugin, shape), GuardedTrigger(plugin, shape)
        greys = np.full((2, *shape), INK // 2, np.uint8)
        if not np.array_equal(trigger(greys), again(greys)):
            raise ConfigError(
                f"The trigger {plugin.name} differs each time that it is built, so it could not be "
                "measured as it was planted. Give its generator a seed."
            )
        return trigger
    if is_picture(name):
        return GuardedTrigger(PictureTrigger.read(folder / user_path(name), shape, drawings))
    return GuardedTrigger(TRIGGERS[name]())
