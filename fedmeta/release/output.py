"""A release's folder, which keeps what may be published apart from what may not."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedmeta.core.errors import FedmetaError, printable
from fedmeta.core.files import user_path, write_atomically, write_privately

PAGE = "index.html"
AUDIT_PAGE = "PRIVATE-audit.html"


@dataclass(frozen=True)
class Output:
    """A claimed folder. Each method writes one file whole, and returns its path."""

    path: Path

    def publish(self, name: str, content: bytes | str, *, withheld: bool = False) -> Path:
        """Write into `public`, which the user hands out. What is `withheld` is kept private."""
        if withheld:
            return self.keep_private(f"WITHHELD-{name}", content)
        write_atomically(file := self.path / "public" / name, content)
        return file

    def keep_private(self, name: str, content: bytes | str) -> Path:
        """Write into `private`, which only its owner can open and which Git ignores."""
        folder = self.path / "private"
        folder.mkdir(mode=0o700, exist_ok=True)
        write_privately(folder / ".gitignore", "*\n")
        write_privately(folder / name, content)
        return folder / name


@contextmanager
def claim(path: Path) -> Iterator[Output]:
    """Take a new or empty folder, even against another process doing the same.

    The folders made here are removed again if they stay empty, so `public` exists only if
    something was published.

    Example:
        >>> with claim(Path("out")) as output:
        ...     output.publish(PAGE, Page(...).html())
    """
    path = user_path(str(path))
    taken = FedmetaError(
        f"{printable(path)} exists, and is never overwritten. Give --out a new or empty folder."
    )
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise taken
    made = [each for each in (path / "public", path, *path.parents) if not each.exists()]
    try:
        (path / "public").mkdir(parents=True)
    except FileExistsError:
        raise taken from None
    try:
        yield Output(path)
    finally:
        with suppress(OSError):  # a folder with a file in it stays
            for folder in made:
                folder.rmdir()
