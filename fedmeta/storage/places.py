"""The place where a run or a sweep writes: finding a new one, and making it safe to write in."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import filelock

from fedmeta.core.errors import RunError
from fedmeta.core.files import claim_folder, numbered

LOCK = ".lock"


def require_no_links(paths: Iterable[Path]) -> None:
    """Refuse links in the place of folders, or of files that are appended to.

    A folder may come from anyone. Any other file is replaced whole, and so is a link in its place.
    """
    for path in filter(Path.is_symlink, paths):
        raise RunError(
            f"{path} is a symbolic link, so writing there could change files outside the folder. "
            "Delete the link, or replace it with a copy of what it points to."
        )


@contextmanager
def holding(path: Path, patience: float = 0) -> Iterator[None]:
    """Hold a folder against other processes. The system frees the lock of a killed one."""
    require_no_links([path / LOCK])
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / LOCK).acquire(timeout=patience)
    except filelock.Timeout as error:
        raise RunError(f"Another fedmeta process is working in {path}.") from error
    except OSError as error:
        raise RunError(f"Cannot write to {path}: {error.strerror}.") from error
    with lock:
        yield


def dated_folder(name: str, parent: Path = Path("outputs")) -> Path:
    return claim_folder(numbered(parent / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{name}"))
