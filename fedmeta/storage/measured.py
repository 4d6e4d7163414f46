"""The finished series of a run's evaluation, which a resume need not measure again."""

from dataclasses import dataclass, field
from pathlib import Path

from fedmeta.core.files import Json
from fedmeta.storage.predictions import PredictionFiles
from fedmeta.storage.records import is_whole, read_record, write_record


@dataclass(frozen=True)
class MeasuredSeries:
    path: Path
    predictions: PredictionFiles
    _checksums: dict[str, str | None] = field(default_factory=dict)  # of the series' predictions

    def save(self, measured: Json, code: str) -> None:
        """`code` is a hash of all the software that measured the series."""
        for series in measured.keys() - self._checksums.keys():
            self._checksums[series] = self.predictions.sha256(series)
        record = {"code": code, "measured": measured, "predictions": self._checksums}
        write_record(self.path, record)

    def load(self, code: str) -> Json:
        """Return the whole series that this same `code` measured. No table mixes two versions."""
        self._checksums.clear()
        stored = read_record(self.path) if is_whole(self.path) else {}
        if stored.get("code") != code:
            return {}
        return {
            series: measures
            for series, measures in stored["measured"].items()
            if stored["predictions"][series] == self.predictions.sha256(series)
        }

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
