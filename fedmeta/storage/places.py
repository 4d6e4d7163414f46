"""Finding a new folder for a run or a sweep, and holding it against other processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import filelock

from fedmeta.core.errors import RunError
from fedmeta.core.files import claim_folder, numbered
from fedmeta.storage.links import require_no_links

LOCK = ".lock"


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
