"""Where fedmeta keeps its caches, and how it writes a file without ever leaving half of one."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

Json = dict[str, Any]

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
IMAGE_SUFFIXES |= {".pbm", ".pgm", ".ppm", ".pnm"}


def user_path(text: str) -> Path:
    """Expand `~` as a shell does. `Path.expanduser` would raise for an unknown user."""
    return Path(os.path.expanduser(text))


def cache_folder() -> Path:
    """Return the folder for data sets, compiled kernels and pre-trained models."""
    import platformdirs  # here, since the batched engine's check needs only NumPy and PyTorch

    chosen = os.environ.get("FEDMETA_CACHE")
    return user_path(chosen) if chosen else platformdirs.user_cache_path("fedmeta")


def data_folder() -> Path:
    """Return the folder for what must outlast the cache, such as privacy ledgers."""
    import platformdirs

    return platformdirs.user_data_path("fedmeta")


def make_private(path: Path) -> None:
    """Take away everybody's access to a file or folder but its owner's."""
    # It may be gone, another user's, or on a file system that has no modes.
    with suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & ~0o077)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the path to the error of a failed write, as on a full disk, which names none."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with naming(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_privately(path: Path, content: bytes | str) -> None:
    """Write a file that nobody but its owner can read at any time."""
    with atomic_file(path) as file:
        make_private(Path(file.name))  # while it is still empty
        file.write(content.encode() if isinstance(content, str) else content)


def numbered(path: Path) -> Iterator[Path]:
    """Yield `path`, then `path_2`, `path_3` and so on."""
    return (path.with_name(f"{path.name}_{n}") if n > 1 else path for n in count(1))


def claim_folder(candidates: Iterator[Path]) -> Path:
    """Create the first folder that does not exist, even against another process doing the same."""
    while True:
        path = next(candidates)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.mkdir()
        except FileExistsError:
            continue
        return path


def is_partial(path: Path) -> bool:
    """Tell whether `path` is what a killed `atomic_file` left behind."""
    return path.name.startswith(".") and path.suffix == ".partial"
