"""Reading users' pictures as drawings or as photographs.

A drawing becomes grey and square, with ink 255 on paper 0, as Omniglot's scans do. A photograph
keeps its shades and colours.
"""

import numpy as np
from PIL import Image

from fedmeta.core.arrays import Floats, Pixels
from fedmeta.data.decoding import Source, opened
from fedmeta.data.imageset import IMAGE_SIZE

_WHITE = 255
_WORKING_SIDE = 1024
_STROKES_PER_SIDE = 6  # in a photo, anything wider than a sixth of it is shadow and not ink
_BLANK, _FAINT = 8, 128  # darkest ink once shrunk; Omniglot's is above both


def read_mark(source: Source, side: int = IMAGE_SIZE) -> Pixels:
    """Read a picture with its ink as strong as it is. It is padded to a square."""
    pixels = _dark_on_light(source)
    return _shrunk(pixels / np.median(pixels), side)


def read_drawing(source: Source, side: int = IMAGE_SIZE) -> Pixels:
    """Like `read_mark`, with uneven light levelled and faint ink strengthened. Blank is all 0."""
    pixels = _dark_on_light(source)
    paper = np.median(pixels)
    if np.mean(np.abs(pixels - paper) <= 1) < 0.5:  # no single shade of paper: a photo
        from scipy import ndimage  # slow to load, and a deployed client starts for each message

        reach = max(max(pixels.shape) // _STROKES_PER_SIDE, 3)
        smooth = ndimage.uniform_filter(pixels, max(reach // 16, 1))
        shades = pixels / np.maximum(ndimage.grey_closing(smooth, reach), 1)
    elif len(np.unique(pixels)) == 2:  # a mask, whatever its two values
        shades = (pixels >= paper).astype(np.float32)
    else:  # a drawing that is in Omniglot's form already stays exactly as it is
        shades = pixels / (_WHITE if paper >= _WHITE - 1 else paper)
    ink = _shrunk(shades, side)
    if (darkest := int(ink.max())) >= _FAINT:
        return ink
    gain = _WHITE / darkest if darkest >= _BLANK else 0.0
    return np.asarray(np.rint(ink * gain), np.uint8)


def on_paper(picture: Image.Image) -> Image.Image:
    """Return a drawing in grey, without its transparency."""
    if not picture.has_transparency_data:
        return picture.convert("L")
    shade, opacity = picture.convert("RGBA").convert("LA").split()
    # Transparency is paper. Around a drawing it has that paper's shade; under one, it contrasts.
    solid = np.asarray(opacity) > np.max(np.asarray(opacity)) // 2
    typical = int(np.median(np.asarray(shade)[solid])) if solid.any() else 0
    has_paper = solid.mean() > 0.5 and np.ptp(np.asarray(shade)[solid]) > 0
    paper = typical if has_paper else 0 if typical > _WHITE // 2 else _WHITE
    return Image.composite(shade, Image.new("L", picture.size, paper), opacity)


def _dark_on_light(source: Source) -> Floats:
    with opened(source) as picture:
        grey = on_paper(picture)
    grey.thumbnail((_WORKING_SIDE, _WORKING_SIDE), Image.Resampling.BOX)
    pixels = np.asarray(grey, np.float32)
    # Most of a drawing is paper, and ink is on the side of its shade that reaches further.
    paper = np.median(pixels)
    return _WHITE - pixels if pixels.max() - paper > paper - pixels.min() or not paper else pixels


def _shrunk(shades: Floats, side: int) -> Pixels:
    """From shades with paper at 1 to Omniglot's form, padded to a square with paper."""
    picture = Image.fromarray(np.rint(_WHITE * np.minimum(shades, 1)).astype(np.uint8))
    longest = max(picture.size)
    square = Image.new("L", (longest, longest), _WHITE)
    square.paste(picture, ((longest - picture.width) // 2, (longest - picture.height) // 2))
    return np.invert(scaled(square, (side, side)))


def read_photo(source: Source, shape: tuple[int, ...]) -> Pixels:
    """Scale a whole picture to `shape`, with nothing cropped."""
    with opened(source, 2 * shape[0]) as picture:
        return scaled(on_white(picture), shape)


def scaled(picture: Image.Image, shape: tuple[int, ...]) -> Pixels:
    converted = picture.convert("RGB" if shape[2:] else "L")
    return np.asarray(converted.resize((shape[1], shape[0]), Image.Resampling.LANCZOS), np.uint8)


def on_white(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")
