"""Opening a user's picture, in whatever way it was saved."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from fedmeta.core.arrays import Pixels
from fedmeta.core.errors import DataError
from fedmeta.core.progress import Progress
from fedmeta.data.deep import DeepFile, is_deep_colour

MOST_PIXELS = 64_000_000
# Formats that Pillow decodes itself. Others, such as EPS, would start a program.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")

_USUAL_WHITES = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))
_MOST_ASPECT = 50  # squaring a longer strip would take much memory and leave nothing to see


@dataclass(frozen=True)
class InMemory:
    """A picture that has no file, with what a message calls it."""

    picture: Image.Image
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Ranged:
    """A picture of more than 8 bits, with the values that its set reads as black and as white."""

    source: "Source"
    black: float
    white: float

    def __str__(self) -> str:
        return str(self.source)


Source = Path | InMemory | Ranged


class Extremes(NamedTuple):
    kind: str  # of the values, in a message's words
    least: float
    most: float


@contextmanager
def opened(source: Source, least_side: int | None = None) -> Iterator[Image.Image]:
    """Yield a copy that is upright, with 8 bits a channel. A failure names `source`.

    With `least_side`, a large JPEG is decoded at a fraction of its size, which is much faster.
    """
    with _file(source.source if isinstance(source, Ranged) else source) as file:
        if least_side and isinstance(source, Path) and isinstance(file, Image.Image):
            file.draft(None, (least_side, least_side))
        if not _is_deep(file):
            assert isinstance(file, Image.Image)
            yield ImageOps.exif_transpose(file)
            return
        values, opacity = _values(file)
        if isinstance(source, Ranged):
            black, white = source.black, source.white
        else:  # it is a set by itself
            black, white = black_and_white(*_extremes(values)[1:])
        picture = Image.fromarray(in_bytes(values, black, white))
        if opacity is not None:  # on the colours' scale, unless it goes beyond that
            picture.putalpha(Image.fromarray(in_bytes(opacity, 0, _opaque(opacity, white))))
        if isinstance(file, DeepFile):
            picture.getexif()[ExifTags.Base.Orientation] = file.orientation
        yield ImageOps.exif_transpose(picture)


def on_one_scale(groups: Sequence[Sequence[Source]], progress: Progress) -> list[list[Source]]:
    """Give the set's deep integer images one black and one white, and its float images another.

    Their files do not say which value is white.
    """
    found = [[_extremes_of(source) for source in sources] for sources in groups]
    deep = [each for some in found for each in some if each]
    ranges = {}
    for kind in sorted({each.kind for each in deep}):
        least = min(each.least for each in deep if each.kind == kind)
        most = max(each.most for each in deep if each.kind == kind)
        black, white = ranges[kind] = black_and_white(least, most)
        progress.note(
            f"The images of {kind} run from {least:g} to {most:g}. In all of them, {black:g} is "
            f"read as black and {white:g} as white."
        )
    return [
        [Ranged(s, *ranges[e.kind]) if e else s for s, e in zip(sources, some, strict=True)]
        for sources, some in zip(groups, found, strict=True)
    ]


def _extremes_of(source: Source) -> Extremes | None:
    """Return the values' range if the picture still needs a scale. No other is decoded."""
    if isinstance(source, Ranged):
        return None
    with _file(source) as file:
        return _extremes(_values(file)[0]) if _is_deep(file) else None


def black_and_white(least: float, most: float) -> tuple[float, float]:
    """Return the usual scale that fits the values, or their own range if it would flatten them."""
    white = _usual_white(most)
    fits = least >= 0 and most >= white / 4 and most - least >= white / 16
    return (0, white) if fits or least == most else (least, most)


def _usual_white(most: float) -> float:
    return next((each for each in _USUAL_WHITES if most <= each), most)


def _opaque(opacity: NDArray[Any], white: float) -> float:
    return _usual_white(max(float(opacity.max()), 1 if opacity.dtype.kind == "f" else white))


@contextmanager
def _file(source: Source) -> Iterator[Image.Image | DeepFile]:
    assert not isinstance(source, Ranged)
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            ExitStack() as stack,
        ):
            file = source.picture if isinstance(source, InMemory) else _open(source, stack)
            if file.size[0] * file.size[1] > MOST_PIXELS:
                raise Image.DecompressionBombError
            if max(file.size) > _MOST_ASPECT * min(file.size):
                raise OSError(f"it is more than {_MOST_ASPECT} times as long as it is wide")
            yield file
    except UnidentifiedImageError as error:
        raise DataError(
            f"Cannot read {source}: it is not an image in one of these formats: "
            f"{', '.join(FORMATS)}. Replace or remove it."
        ) from error
    except Image.DecompressionBombError as error:
        raise DataError(f"{source} has over {MOST_PIXELS:,} pixels. Scale it down.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"Cannot read {source}: {reason}. Replace or remove it.") from error


def _open(path: Path, stack: ExitStack) -> Image.Image | DeepFile:
    try:
        file = stack.enter_context(Image.open(path, formats=FORMATS))
    except UnidentifiedImageError:
        # Pillow knows no TIFF of float colours, or of deep grey with transparency.
        with path.open("rb") as raw:
            if raw.read(4) not in TiffImagePlugin.PREFIXES:
                raise
        return DeepFile(path)
    return DeepFile(path) if is_deep_colour(file) else file


def _is_deep(file: Image.Image | DeepFile) -> bool:
    return isinstance(file, DeepFile) or file.mode.startswith(("I", "F"))


def _values(file: Image.Image | DeepFile) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Return a deep picture's shades or colours, and any opacity."""
    if isinstance(file, DeepFile):
        return file.read()
    return np.asarray(ImageOps.exif_transpose(file)), None


def _extremes(values: NDArray[Any]) -> Extremes:
    if count := int(np.sum(~np.isfinite(values))):
        raise ValueError(f"{count:,} of its values are not finite (NaN or infinite)")
    kind = "floats" if values.dtype.kind == "f" else "16 or 32 bits"
    return Extremes(kind, float(values.min()), float(values.max()))


def in_bytes(values: NDArray[Any], black: float, white: float) -> Pixels:
    """Pillow's `convert` would clip the values at 255."""
    shades = (values.astype(np.float64) - black).astype(np.float32) / (white - black)
    pixels: Pixels = np.rint(np.clip(shades, 0, 1) * 255).astype(np.uint8)
    return pixels
