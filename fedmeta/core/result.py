"""What the commands give. `fedmeta.api.loading` adds the methods that Python callers get."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


@dataclass(frozen=True)
class FinishedRun:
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


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    words: tuple[int, ...]  # the columns that hold no figures
    note: str


@dataclass(frozen=True)
class ComparedRuns:
    """Several runs side by side. `rows` and `cells` are what runs.csv and cells.csv hold."""

    folder: Path
    runs: Sequence[FinishedRun] = field(repr=False)
    rows: list[dict[str, Any]] = field(repr=False)  # one per run, case and number of shots
    cells: list[dict[str, Any]] = field(repr=False)  # one per cell and measure, over its seeds
    left_out: dict[Path, str]  # why, by the run's folder
    _adapters: list[dict[str, Any]] = field(default_factory=list, repr=False)  # adapters.csv
    _rankings: dict[str, TextTable] = field(default_factory=dict, repr=False)  # by their titles

    @property
    def report(self) -> Path:
        return self.folder / "report.html"


@dataclass(frozen=True)
class Prediction:
    image: Path
    probabilities: dict[str, float]  # by label; they sum to 1
    # The most hostile clients that could not have changed the answer. None: there was no vote.
    certified: int | None = None
    abstains: bool = False

    @property
    def label(self) -> str | None:
        """None if it abstains."""
        likeliest = max(self.probabilities, key=self.probabilities.__getitem__)
        return None if self.abstains else likeliest

    @property
    def confidence(self) -> float:
        """The likeliest label's probability, given that the image is of one of the classes."""
        return max(self.probabilities.values())
