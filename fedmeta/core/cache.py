"""The cache only saves time. So a failure to write to it is a warning, and its size is bounded.

It holds users' images and models trained on them, so only its owner may read it.
"""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from fedmeta.core.errors import ConfigError
from fedmeta.core.files import cache_folder, make_private
from fedmeta.core.progress import Progress

_BOUND, _DEFAULT_GIB = "FEDMETA_CACHE_GIB", 10
# Only what fedmeta can make again with no network. The folder may hold a user's files too.
_PARTS = ("data", "pretrained", "attacks", "prepared", "features", "kernels")
_OURS = re.compile(
    r"(data/(.*-[0-9a-f]{16}(-\d+)?|.*-\d+-[13]-[01]|cifar100-local)"
    r"|pretrained/[0-9a-f]{24}/\d+|(attacks|prepared|features/[0-9a-f]{24})/[0-9a-f]{24})"
    r"\.safetensors|kernels/[0-9a-f]{16}/.*\.nb[ci]"
)

_SLACK = 0.01  # of the bound: what a process writes between two looks at the whole cache

_room: dict[tuple[Path, float], float] = {}  # by folder and bound: the bytes until the next look


@contextmanager
def storing(file: Path | None = None) -> Iterator[None]:
    """Write to the cache in this context, and do nothing else in it.

    If the one `file` that is written is named, the whole cache need not be looked at each time.
    """
    most, written = bound(), math.inf
    try:
        for part in (cache_folder() / name for name in _PARTS):
            with suppress(OSError):  # the write itself will say so, if it needs this part
                part.mkdir(mode=0o700, parents=True, exist_ok=True)
            make_private(part)
        yield
        if file:
            make_private(file)
            with suppress(OSError):  # another process has pruned it
                written = file.stat().st_size
    except OSError as error:
        _warn(cache_folder(), error.strerror or str(error))
    # Also after a failure, since a cache that is over its bound may be what filled the disk.
    key = cache_folder(), most
    room = _room.get(key, 0) - written
    _room[key] = room if room >= 0 else min(most - _tidy(most), _SLACK * most)


def used(path: Path) -> None:
    """Note that a file was read. Many file systems keep that time only roughly, or not at all."""
    make_private(path)
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def bound() -> float:
    """Return the most bytes that the cache may hold."""
    given = os.environ.get(_BOUND) or _DEFAULT_GIB
    with suppress(ValueError):
        if (gibibytes := float(given)) >= 0:
            return gibibytes * 2**30
    raise ConfigError(f"{_BOUND}={given} must be a number of GiB, 0 or more, or inf for no bound.")


@cache
def _warn(folder: Path, reason: str) -> None:
    Progress().warn(
        f"Cannot write to the cache {folder}: {reason}. The results are the same, but later runs "
        "will repeat this work. FEDMETA_CACHE chooses another folder."
    )


def _tidy(most: float) -> int:
    """Make our files private, and delete the longest unused. Return the size of the rest."""
    folder, found = cache_folder(), []
    for part in _PARTS:
        for parent, _, names in os.walk(folder / part):
            for path in (Path(parent, name) for name in names):
                if _OURS.fullmatch(path.relative_to(folder).as_posix()):
                    make_private(path)
                    with suppress(OSError):  # another process has pruned it
                        about = path.stat()
                        found.append((max(about.st_atime, about.st_mtime), about.st_size, path))
    held = sum(size for _, size, _ in found)
    aim = most if held <= most else (1 - _SLACK) * most  # so that a full cache gains some room
    for _, size, path in sorted(found):
        if held <= aim:
            break
        with suppress(OSError):
            path.unlink()
            held -= size
    return held
