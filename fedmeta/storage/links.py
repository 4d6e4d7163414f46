"""Symbolic links in a folder that may come from anyone.

A file is replaced whole, which replaces a link in its place too. But a link in the place of a
folder, or of a file that is appended to, would lead fedmeta's writing to wherever it points.
"""

from collections.abc import Iterable
from pathlib import Path

from fedmeta.core.errors import RunError


def require_no_links(paths: Iterable[Path]) -> None:
    for path in filter(Path.is_symlink, paths):
        raise RunError(
            f"{path} is a symbolic link, so writing there could change files outside the folder. "
            "Delete the link, or replace it with a copy of what it points to."
        )
