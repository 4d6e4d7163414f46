"""Measurements beside their targets, as Markdown and JSON."""

import json
import operator
import platform
import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Literal

from fedmeta.core.files import write_atomically

TIMES = "\N{MULTIPLICATION SIGN}"

_COMPARISONS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}

Target = tuple[Literal["≥", "≤", "<"], float]


@dataclass(frozen=True)
class Row:
    measure: str
    samples: Sequence[float]
    unit: str
    target: Target | None = None

    @property
    def met(self) -> bool | None:
        """Whether the median reaches the target, if there is one."""
        if self.target is None:
            return None
        comparison, bound = self.target
        return bool(_COMPARISONS[comparison](median(self.samples), bound))

    def markdown(self) -> str:
        unit = self.unit if self.unit in (TIMES, "%") else f" {self.unit}"
        low, high = min(self.samples), max(self.samples)
        cells = [
            self.measure,
            f"{self.target[0]} {self.target[1]:,g}{unit}" if self.target else "",
            _figure(median(self.samples)) + unit,
            f"{_figure(low)} to {_figure(high)}" if len(self.samples) > 1 else "",
            {True: "met", False: "missed", None: ""}[self.met],
        ]
        return f"| {' | '.join(cells)} |"


def ratio(
    measure: str, above: Sequence[float], below: Sequence[float], target: Target | None = None
) -> Row:
    """Divide run by run, so that a slow spell of the machine falls on both sides."""
    return Row(measure, [a / b for a, b in zip(above, below, strict=True)], TIMES, target)


def publish(measured: Iterable[Row], path: Path | None) -> None:
    rows, machine = list(measured), _machine()
    print(", ".join(f"{name} {value}" for name, value in machine.items()), end="\n\n")
    print("| Measure | Target | Median | Range | Verdict |\n| --- | --- | --- | --- | --- |")
    print("\n".join(row.markdown() for row in rows))
    if path:
        about = {"arguments": shlex.join(sys.argv[1:]), "machine": machine}
        fields = [asdict(row) | {"median": median(row.samples), "met": row.met} for row in rows]
        write_atomically(path, json.dumps(about | {"rows": fields}, indent=1) + "\n")


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _machine() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    machine = {"CPU": next(names, platform.machine()), "Python": platform.python_version()}
    return machine | {name: version(name) for name in ("torch", "numba", "flwr")}
