"""A backbone's features by the hash of each image, so that no image is embedded twice."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save
from xxhash import xxh3_128_digest

from fedmeta.core.arrays import Floats, Indices
from fedmeta.core.cache import storing, used
from fedmeta.core.files import cache_folder, write_atomically

_MOST_FILES = 50  # more are merged into one when they are read
_MOST_BYTES = 2**30  # in memory


class Features:
    """Any number of threads may ask at once. With a `key`, later processes find them on disk."""

    def __init__(self, key: str | None = None) -> None:
        self._rows: dict[bytes, Floats] = {}
        self._folder = cache_folder() / "features" / key if key else None
        files = sorted(self._folder.glob("*.safetensors")) if self._folder else []
        read, size = set(), 0
        for file in files:
            if size < _MOST_BYTES:
                size += self._read(file)
                read.add(file)
        if len(read) > _MOST_FILES and (merged := self._write(self._rows)) and merged.exists():
            with storing():
                for file in read - {merged}:
                    file.unlink(missing_ok=True)

    def of(self, images: Floats, embed: Callable[[Indices], Floats]) -> Floats:
        """Return a row for each image. `embed` is given the places of those that are new."""
        # An ordinary hash would take longer than all the rest of an episode.
        digests = [xxh3_128_digest(each.data) for each in images]
        rows = self._rows
        if places := {each: place for place, each in enumerate(digests) if each not in rows}:
            new = dict(zip(places, embed(np.array([*places.values()])), strict=True))
            rows.update(new)
            self._write(new)
        found = np.stack([rows[each] for each in digests])
        if len(rows) * found[0].nbytes > _MOST_BYTES:
            self._rows = {}
        return found

    def _read(self, file: Path) -> int:
        """Return the bytes read. A file is named by its hash, and a damaged one is passed over."""
        with suppress(OSError):
            used(file)
            if _name_of(content := file.read_bytes()) == file.name:
                tensors = load(content)
                digests = map(np.ndarray.tobytes, tensors["digests"])
                self._rows.update(zip(digests, tensors["features"], strict=True))
                return len(content)
        return 0

    def _write(self, rows: dict[bytes, Floats]) -> Path | None:
        if not (self._folder and rows):
            return None
        digests = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)
        content = save({"digests": digests, "features": np.stack([*rows.values()])})
        with storing(path := self._folder / _name_of(content)):
            write_atomically(path, content)
        return path


def _name_of(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:24]}.safetensors"
