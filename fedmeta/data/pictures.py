"""Users' image files, read as Omniglot's scans are: grey, 28 x 28, ink 255 on paper 0."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedmeta.arrays import Floats, Pixels
from fedmeta.data.imageset import IMAGE_SIZE
from fedmeta.errors import DataError

MOST_PIXELS = 64_000_000
# Formats that Pillow decodes itself. Others, such as EPS, would start a program.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")

_WHITE = 255
_MOST_ASPECT = 50  # squaring a longer strip would take much memory and leave nothing to see
_WORKING_SIDE = 1024
_STROKES_PER_SIDE = 6  # in a photo, anything wider than a sixth of it is shadow and not ink
_BLANK, _FAINT = 8, 128  # darkest ink at 28 x 28; Omniglot's is above both


def read_mark(path: Path) -> Pixels:
    """Read a picture with its ink as strong as it is. It is padded to a square."""
    pixels = _dark_on_light(path)
    return _shrunk(pixels / np.median(pixels))


def read_drawing(path: Path) -> Pixels:
    """Like `read_mark`, with uneven light levelled and faint ink strengthened. Blank is all 0."""
    pixels = _dark_on_light(path)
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
    ink = _shrunk(shades)
    if (darkest := int(ink.max())) >= _FAINT:
        return ink
    strengthened: Pixels = np.rint(ink * (_WHITE / darkest if darkest >= _BLANK else 0.0)).astype(
        np.uint8
    )
    return strengthened


def _dark_on_light(path: Path) -> Floats:
    grey = _read_grey(path)
    grey.thumbnail((_WORKING_SIDE, _WORKING_SIDE), Image.Resampling.BOX)
    pixels = np.asarray(grey, np.float32)
    # Most of a drawing is paper, and ink is on the side of its shade that reaches further.
    paper = np.median(pixels)
    return _WHITE - pixels if pixels.max() - paper > paper - pixels.min() or not paper else pixels


def _shrunk(shades: Floats) -> Pixels:
    """From shades with paper at 1 to Omniglot's form."""
    whitened = Image.fromarray(np.rint(_WHITE * np.minimum(shades, 1)).astype(np.uint8))
    side = max(whitened.size)
    square = Image.new("L", (side, side), _WHITE)
    square.paste(whitened, ((side - whitened.width) // 2, (side - whitened.height) // 2))
    small = square.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.LANCZOS)
    return np.invert(np.asarray(small, np.uint8))


def _read_grey(path: Path) -> Image.Image:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=FORMATS) as file,
        ):
            if file.width * file.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            if max(file.size) > _MOST_ASPECT * min(file.size):
                raise OSError(f"it is more than {_MOST_ASPECT} times as long as it is wide")
            return _flattened(ImageOps.exif_transpose(file))
    except UnidentifiedImageError as error:
        raise DataError(
            f"Cannot read {path}: it is not an image in one of these formats: {', '.join(FORMATS)}."
        ) from error
    except Image.DecompressionBombError as error:
        raise DataError(f"{path} has over {MOST_PIXELS:,} pixels. Scale it down.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"Cannot read {path}: {reason}.") from error


def _flattened(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        values = np.asarray(picture, np.float32)
        top = next((top for top in (1, _WHITE) if values.max() < 2 * top), 65535)
        return Image.fromarray(np.rint(np.clip(values / top, 0, 1) * _WHITE).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture.convert("L")
    shade, opacity = picture.convert("RGBA").convert("LA").split()
    # Transparency is paper. Around a drawing it has that paper's shade; under one, it contrasts.
    solid = np.asarray(opacity) > np.max(np.asarray(opacity)) // 2
    typical = int(np.median(np.asarray(shade)[solid])) if solid.any() else 0
    has_paper = solid.mean() > 0.5 and np.ptp(np.asarray(shade)[solid]) > 0
    paper = typical if has_paper else 0 if typical > _WHITE // 2 else _WHITE
    return Image.composite(shade, Image.new("L", picture.size, paper), opacity)
