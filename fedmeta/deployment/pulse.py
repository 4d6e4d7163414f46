"""Whether a run's app still lives. Flower takes a minute to tell, and a lock tells at once."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def beating(server: Path, run: int) -> Iterator[None]:
    """The app holds this. Only a kill leaves the file behind unlocked."""
    file = _file(server, run)
    with (fresh := file.with_suffix(".new")).open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        fresh.replace(file)
        try:
            yield
        finally:
            file.unlink(missing_ok=True)


def was_killed(server: Path, run: int) -> bool:
    file = _file(server, run)
    try:
        with file.open("rb") as probe:
            fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError):
        return False
    return file.exists()


def _file(server: Path, run: int) -> Path:
    return server / "state" / f"app-{run}.lock"
