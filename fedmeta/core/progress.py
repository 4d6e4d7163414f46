"""How long jobs tell the user what is happening, without knowing about terminals."""

import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

Advance = Callable[[float], None]


def ignore(_: float) -> None:
    """An `Advance` for work that nobody watches."""


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(round(seconds), 1)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Progress:
    """Logs warnings and says nothing else. The command line's subclass draws bars."""

    @cached_property
    def command_id(self) -> str:
        """Each command has one `Progress`, so this sets apart what no other command may reuse."""
        return uuid.uuid4().hex

    def note(self, text: str) -> None:
        """Tell the user a fact."""

    def warn(self, text: str) -> None:
        """Tell the user something that changes what the results mean."""
        logging.getLogger("fedmeta").warning(text)

    def opened(self, folder: Path) -> None:
        """Tell the user where a run is being written, and so can be resumed from."""

    def goes_on_with(self, arguments: list[str]) -> None:
        """Learn the command's arguments by which a sweep goes on after a stop."""

    def beside(self, name: str) -> "Progress":
        """Return what one of several jobs at once reports to."""
        return self

    @contextmanager
    def task(self, title: str, total: float, done: float = 0) -> Iterator[Advance]:
        """Follow a job of `total` units (0: unknown). Any thread may call what is yielded."""
        yield ignore
