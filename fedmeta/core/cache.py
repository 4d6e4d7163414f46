"""The cache only saves time. So a failure to write to it is a warning, and its size is bounded.

It holds users' images and models trained on them, so only its owner may read it.
"""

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
_PARTS = ("data", "pretrained", "attacks", "prepared", "kernels")
_OURS = re.compile(
    r"(data/(.*-[0-9a-f]{16}(-\d+)?|.*-\d+-[13]-[01]|cifar100-local)"
    r"|pretrained/[0-9a-f]{24}/\d+|(attacks|prepared)/[0-9a-f]{24})"
    r"\.safetensors|kernels/[0-9a-f]{16}/.*\.nb[ci]"
)


@contextmanager
def storing() -> Iterator[None]:
    """Write to the cache in this context, and do nothing else in it."""
    most = bound()
    try:
        for part in (cache_folder() / name for name in _PARTS):
            with suppress(OSError):  # the write itself will say so, if it needs this part
                part.mkdir(mode=0o700, parents=True, exist_ok=True)
            make_private(part)
        yield
    except OSError as error:
        _warn(cache_folder(), error.strerror or str(error))
    # Also after a failure, since a cache that is over its bound may be what filled the disk.
    _tidy(most)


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


def _tidy(most: float) -> None:
    """Make our files private, and delete the longest unused until the rest take `most` bytes."""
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
    for _, size, path in sorted(found):
        if held <= most:
            return
        with suppress(OSError):
            path.unlink()
            held -= size
