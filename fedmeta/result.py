"""What a finished run gives its caller."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Result:
    folder: Path
    summary: dict[str, Any] = field(repr=False)  # the content of summary.json

    @property
    def results(self) -> list[dict[str, Any]]:
        """One row per model, adapter, case and number of shots."""
        return list(self.summary["results"])

    @property
    def weights_sha256(self) -> str:
        return str(self.summary["weights_sha256"])

    @property
    def report(self) -> Path:
        return self.folder / "report.html"
