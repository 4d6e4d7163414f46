"""A data set in memory, and its cache on disk."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedmeta.arrays import Pixels
from fedmeta.files import cache_folder, write_atomically

IMAGE_SIZE = 28
CHARACTERS = 1623
DRAWINGS = 20


@dataclass(frozen=True)
class ImageSet:
    name: str
    characters: list[str]  # "Alphabet/characterNN", sorted
    images: Pixels  # (character, drawing, row, column); ink is 255 and paper 0

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256(json.dumps(self.characters).encode())
        digest.update(self.images.tobytes())
        return digest.hexdigest()


def cached(key: str, build: Callable[[], ImageSet]) -> ImageSet:
    """Return the set cached under `key`, building it if it is absent or damaged."""
    path = cache_folder() / "data" / f"{key}.safetensors"
    if (found := _read(path)) is not None:
        return found
    built = build()
    about = {"name": built.name, "characters": json.dumps(built.characters), "sha256": built.sha256}
    write_atomically(path, save({"images": built.images}, about))
    return built


def _read(path: Path) -> ImageSet | None:
    try:
        with safe_open(path, "numpy") as file:
            about, images = file.metadata() or {}, file.get_tensor("images")
        found = ImageSet(about["name"], json.loads(about["characters"]), images)
        return found if found.sha256 == about["sha256"] else None
    except (OSError, SafetensorError, KeyError, ValueError):
        return None
