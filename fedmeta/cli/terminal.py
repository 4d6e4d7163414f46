"""Progress on standard error: bars on a terminal, and occasional lines in a log."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import progress as bars
from rich.console import Console

from fedmeta.core.progress import Advance, Progress, duration

_SECONDS_PER_LINE = 20


def plain_console(*, stderr: bool = False) -> Console:
    """Return a console that prints users' text as it is, and never breaks a path."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


class TerminalProgress(Progress):
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.console = plain_console(stderr=True)
        self.continuation: list[str] = []  # the arguments that go on after a stop
        self._warned: set[str] = set()

    def note(self, text: str) -> None:
        self.console.print(self._prefix + text)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.console.print(f"{self._prefix}Warning: {text}", style="yellow")

    def opened(self, folder: Path) -> None:
        self.continuation = self.continuation or ["resume", str(folder)]
        self.note(f"Run folder: {folder}")

    def goes_on_with(self, arguments: list[str]) -> None:
        self.continuation = arguments

    def beside(self, name: str) -> Progress:
        return TerminalProgress(f"{name}: ")

    @contextmanager
    def task(self, title: str, total: float, done: float = 0) -> Iterator[Advance]:
        follow = self._bar if self.console.is_interactive and not self._prefix else self._lines
        with follow(title, total, done) as advance:
            yield advance

    @contextmanager
    def _bar(self, title: str, total: float, done: float) -> Iterator[Advance]:
        columns = [
            bars.TextColumn("{task.description:<22}", markup=False),
            bars.BarColumn(28),
            bars.TaskProgressColumn(),
            bars.TimeElapsedColumn(),
        ]
        if total:
            columns += [bars.TimeRemainingColumn(), bars.TextColumn("left")]
        display = bars.Progress(
            *columns, console=self.console, transient=not total, refresh_per_second=2
        )
        task = display.add_task(title, total=total or None, completed=int(done))
        with display:
            yield lambda amount: display.advance(task, amount)
            display.update(task, completed=total)

    @contextmanager
    def _lines(self, title: str, total: float, done: float) -> Iterator[Advance]:
        lock, added = threading.Lock(), 0.0
        started = printed = time.monotonic()

        def advance(amount: float) -> None:
            nonlocal added, printed
            with lock:
                added += amount
                now = time.monotonic()
                if total and added and now - printed >= _SECONDS_PER_LINE:
                    printed = now
                    left = duration((now - started) * (total - done - added) / added)
                    self.note(f"{title}: {(done + added) / total:.0%}, {left} left")

        yield advance
        self.note(f"{title}: done in {duration(time.monotonic() - started)}")
