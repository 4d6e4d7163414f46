"""Keeping a kit, and all that a deployment writes, readable by its owner alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def owner_only() -> Iterator[None]:
    """Give new files mode 0600 and new folders 0700, in this process and those that it starts."""
    former = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(former)


def close_to_others(*folders: Path) -> None:
    """Shut other users out of those of these folders that exist, and that are ours to change."""
    for folder in folders:
        with suppress(FileNotFoundError, PermissionError):
            folder.chmod(0o700)
