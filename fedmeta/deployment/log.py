"""Progress as lines of a log."""

from datetime import datetime
from pathlib import Path

from fedmeta.core.progress import Progress


class Log(Progress):
    """Writes to standard output, and to `file` too if there is one."""

    def __init__(self, file: Path | None = None) -> None:
        self._file = file

    def note(self, text: str) -> None:
        line = f"{datetime.now():%H:%M:%S} {text}\n".encode(errors="replace")
        if self._file:
            with self._file.open("ab") as file:
                file.write(line)
        print(line.decode(), end="", flush=True)

    def warn(self, text: str) -> None:
        self.note(f"Warning: {text}")


class Silent(Progress):
    def warn(self, text: str) -> None:
        pass
