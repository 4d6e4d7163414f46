"""Keeping a kit, and all that a deployment writes, readable by its owner alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def owner_only() -> Iterator[None]:
    """Give new files mode 0600 and new folders 0700, in this process and those that it starts."""
    former = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(former)
