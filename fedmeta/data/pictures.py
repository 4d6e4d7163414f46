"""Users' image files, read as Omniglot's scans are: grey, 28 x 28, ink 255 on paper 0."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedmeta.arrays import Pixels
from fedmeta.data.imageset import IMAGE_SIZE
from fedmeta.errors import DataError

MOST_PIXELS = 64_000_000
# Formats that Pillow decodes itself. Others, such as EPS, would start a program.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")

_WHITE = 255
_MOST_ASPECT = 50  # squaring a longer strip would take much memory and leave nothing to see
_WORKING_SIDE = 1024


def read_drawing(path: Path) -> Pixels:
    """Read dark ink on light paper, or the reverse. The picture is padded to a square."""
    grey = _read_grey(path)
    grey.thumbnail((_WORKING_SIDE, _WORKING_SIDE), Image.Resampling.BOX)
    pixels = np.asarray(grey)
    edge = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    paper = int(np.median(edge))
    # Ink is on whichever side of the paper's shade reaches further, which also suits dim photos.
    if int(pixels.max()) - paper > paper - int(pixels.min()) or paper == 0:
        grey, paper = ImageOps.invert(grey), _WHITE - paper
    whitened = grey.point([min(round(shade * _WHITE / paper), _WHITE) for shade in range(256)])
    side = max(grey.size)
    square = Image.new("L", (side, side), _WHITE)
    square.paste(whitened, ((side - grey.width) // 2, (side - grey.height) // 2))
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
        top = next((top for top in (1, _WHITE) if values.max() <= top), 65535)
        return Image.fromarray(np.rint(np.clip(values / top, 0, 1) * _WHITE).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture.convert("L")
    shade, opacity = picture.convert("RGBA").convert("LA").split()
    # Transparency is paper: white, unless all that is drawn on it is light.
    visible = np.asarray(shade)[np.asarray(opacity) > _WHITE // 2]
    light_ink = visible.size and visible.min() > _WHITE // 2 and np.median(np.asarray(opacity)) == 0
    return Image.composite(shade, Image.new("L", picture.size, 0 if light_ink else _WHITE), opacity)
