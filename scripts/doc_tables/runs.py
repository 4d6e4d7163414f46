"""Reading the run folders that `scripts/experiments` made."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Runs:
    folder: Path

    def rows(self, run: str, **wanted: Any) -> list[Json]:
        return _select(self.read(run, "summary.json")["results"], wanted)

    def row(self, run: str, model: str, adapter: str, case: str = "b", shots: int = 10) -> Json:
        (row,) = self.rows(run, model=model, adapter=adapter, case=case, shots=shots)
        return row

    def finished(self, pattern: str) -> list[str]:
        return sorted(run.parent.name for run in self.folder.glob(f"{pattern}/summary.json"))

    def trace_end(self, adapter: str, rate: float, case: str) -> Json:
        wanted = {"adapter": adapter, "rate": rate, "case": case, "client": None}
        return _select(self.read("study", "traces.json")["traces"], wanted)[-1]

    def last_round(self, case: str) -> Json:
        home = self.folder / ("study/second-federation" if case == "a" else "study")
        line: Json = json.loads((home / "metrics.jsonl").read_text().splitlines()[-1])
        return line | dict(line["other_cases"].get(case, {}))

    def dp(self, run: str) -> Json:
        return dict(self.read(run, "summary.json").get("dp", {}))

    def cells(self, sweep: str) -> list[dict[str, str]]:
        with (self.folder / sweep / "comparison" / "cells.csv").open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    def read(self, run: str, name: str) -> Json:
        return dict(json.loads((self.folder / run / name).read_text()))


def _select(rows: list[Json], wanted: Json) -> list[Json]:
    return [row for row in rows if wanted.items() <= row.items()]
