"""Files with several channels of more than 8 bits. Pillow would keep only the upper 8 of each."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin


def is_deep_colour(file: Image.Image) -> bool:
    """Tell whether an opened file is such a one. Grey with transparency is, too."""
    if len(file.getbands()) == 1:
        return False
    if isinstance(file, TiffImagePlugin.TiffImageFile):
        return bool(np.max(file.tag_v2.get(ExifTags.Base.BitsPerSample, 1)) > 8)
    stored = getattr(file, "tile", None) and file.tile[0][3]  # type: ignore[attr-defined]
    if file.format == "PPM":
        return isinstance(stored, tuple) and stored[-1] > 255
    return file.format == "PNG" and ";16" in str(stored)


class DeepFile:
    """A PNG, TIFF or PNM file whose header has been read."""

    def __init__(self, path: Path) -> None:
        import OpenImageIO  # slow to load, and most sets have no such file

        as_stored = OpenImageIO.ImageSpec()
        as_stored.attribute("oiio:UnassociatedAlpha", 1)
        self._file: Any = OpenImageIO.ImageInput.open(str(path), as_stored)
        if self._file is None:
            raise OSError(OpenImageIO.geterror().strip().splitlines()[0])
        self._spec = self._file.spec()
        self.size: tuple[int, int] = self._spec.width, self._spec.height
        self.orientation: int = self._spec.get_int_attribute("Orientation", 1)

    def read(self) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """Return the values, as (row, column) with any 3 channels last, and any opacity."""
        channels, alpha = self._spec.nchannels, self._spec.alpha_channel
        if channels > 4 or self._spec.depth > 1:
            raise OSError("it has more channels or layers than a picture")
        values = self._file.read_image("unknown")
        if values is None:
            raise OSError(self._file.geterror().strip().splitlines()[0])
        colours = values[..., :3] if channels > 2 else values[..., 0]
        return colours, values[..., alpha] if alpha >= 0 else None
