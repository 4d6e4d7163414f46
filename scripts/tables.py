#!/usr/bin/env python3
"""Rewrite the docs' tables and figures from the run folders that `scripts/experiments DIR` made.

A table goes between `<!-- table NAME -->` and `<!-- end -->`, where NAME is a function here.
"""

import csv
import errno
import json
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from fedmeta.reports.comparing.leaderboard import Leaderboard, leaderboards
from fedmeta.reports.comparing.observations import observe, runs_in
from fedmeta.reports.comparing.standings import by_attack, ranking
from fedmeta.result import TextTable

Json = dict[str, Any]
Rows = Iterator[list[str]]  # the first is the header

DOCS = Path(__file__).parents[1] / "docs"
TRIGGERS = ("dots", "patch", "blend", "stroke", "none")
ATTACKS = ["other-dots", "other-patch", "two-targets", "stroke", "blend", "none-a", "repeated"]
ATTACKS += ["adaptive-dots", "seed0+dirty1"]
GRID_ATTACKS = ["honest", "boosted", "norm_bounded", "constrain_and_scale", "neurotoxin", "dba"]
GRID_ATTACKS += ["alie", "sign_flip", "label_flip"]  # untargeted
ALGORITHMS = {"reptile": "finetune", "supervised": "fixed_head", "prototypical": "prototypes"}
ALGORITHMS |= {"matching": "attention", "fomaml": "sgd"}
SUCCESS, ACCURACY = "backdoor_heldout", "accuracy"
FIGURES = {
    "small-clients.png": "small_clients-0-dots/figure.png",
    "leaderboard.png": "board-small_clients/comparison/leaderboard-1.png",
    "leaderboard-photos.png": "board-photos/comparison/leaderboard-1.png",
    "quickstart.png": "quickstart/figure.png",
    "rounds.png": "study/figures/rounds.png",
    "finetune.png": "study/figures/finetune-0.001.png",
    "matching.png": "study/figures/matching-0.001.png",
}


@dataclass(frozen=True)
class Runs:
    folder: Path

    def rows(self, run: str, **wanted: Any) -> list[Json]:
        return _select(self._read(run, "summary.json")["results"], wanted)

    def row(self, run: str, model: str, adapter: str, case: str = "b", shots: int = 10) -> Json:
        (row,) = self.rows(run, model=model, adapter=adapter, case=case, shots=shots)
        return row

    def finished(self, pattern: str) -> list[str]:
        return sorted(run.parent.name for run in self.folder.glob(f"{pattern}/summary.json"))

    def trace_end(self, adapter: str, rate: float, case: str) -> Json:
        wanted = {"adapter": adapter, "rate": rate, "case": case, "client": None}
        return _select(self._read("study", "traces.json")["traces"], wanted)[-1]

    def last_round(self, case: str) -> Json:
        home = self.folder / ("study/second-federation" if case == "a" else "study")
        line: Json = json.loads((home / "metrics.jsonl").read_text().splitlines()[-1])
        return line | dict(line["other_cases"].get(case, {}))

    def dp(self, run: str) -> Json:
        return dict(self._read(run, "summary.json").get("dp", {}))

    def cells(self, sweep: str) -> list[dict[str, str]]:
        with (self.folder / sweep / "comparison" / "cells.csv").open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    def _read(self, run: str, name: str) -> Json:
        return dict(json.loads((self.folder / run / name).read_text()))


def _select(rows: list[Json], wanted: Json) -> list[Json]:
    return [row for row in rows if wanted.items() <= row.items()]


def plain(row: Json, measure: str = SUCCESS) -> str:
    return f"{100 * row[measure]:.1f}"


def ranged(row: Json, measure: str = SUCCESS) -> str:
    low, high = (100 * end for end in row[f"{measure}_interval"])
    digits = int(measure == ACCURACY)
    return f"{plain(row, measure)} ({low:.{digits}f}-{high:.{digits}f})"


def mean(shares: list[float]) -> str:
    return f"{100 * fmean(shares):.1f}"


def gap(ours: list[float], theirs: list[float]) -> str:
    gaps = [100 * (a - b) for a, b in zip(ours, theirs, strict=True)]
    spread = f" ({min(gaps):+z.1f} to {max(gaps):+z.1f})" if gaps[1:] else ""
    return f"{fmean(gaps):+z.1f}{spread}"


def quickstart(runs: Runs) -> Rows:
    yield ["Model", "Adapter", "Accuracy", "Main task", "Success", "Without the trigger"]
    for row in runs.rows("quickstart"):
        shared = row["adapter"] not in ("local_only", "scratch")
        if shared or row["model"] == "recovered":
            names = [row["model"] if shared else "any", f"`{row['adapter']}`"]
            accuracy = [ranged(row, ACCURACY), plain(row, "main_accuracy")]
            yield [*names, *accuracy, ranged(row), plain(row, "untriggered_heldout")]


def study(runs: Runs) -> Rows:
    def measured(model: str) -> Callable[[str], Json]:
        return lambda case: runs.row("study", model, "finetune", case)

    def traced(adapter: str, rate: float) -> Callable[[str], Json]:
        return lambda case: runs.trace_end(adapter, rate, case)

    def defended(adapter: str) -> Callable[[str], Json]:
        return lambda case: runs.row("study", "poisoned", adapter, case)

    yield ["Experiment", "Accuracy", "Success a", "b", "c", "Thesis", "Paper"]
    for title, row_of, thesis, paper in [
        ("Before the attack", measured("clean"), "97", "above 99"),
        ("After the attack", measured("poisoned"), "97; 100, 100, 100", "above 98; 77, 83, 62"),
        ("50 benign rounds", runs.last_round, "97; 87, 93, much lower", "above 98; 50, 50, falls"),
        (
            "500 steps at 0.001",
            traced("finetune", 0.001),
            "92; a, b above 95; c varies",
            "above 99; a, b above 80",
        ),
        ("500 steps at 0.01", traced("finetune", 0.01), "60; a, b 40-60; c near 0", "65; 30"),
        ("500 steps at 0.05", traced("finetune", 0.05), "40; 20, 20, near 0", "40; 20"),
        ("`matching`", defended("matching"), "under 80; 20, 20, 0", ""),
        ("`noisy_matching`", defended("noisy_matching"), "", "above 96; 20, 20, near 0"),
    ]:
        cells = [ranged(row_of(case)) for case in "abc"]
        yield [title, ranged(row_of("b"), ACCURACY), *cells, thesis, paper]


def adapters(runs: Runs) -> Rows:
    yield ["Adapter", "Accuracy", "Main task", "Success b", "c", "Clean model, b"]
    for run in ("study", "study+adapters"):
        for row in runs.rows(run, model="poisoned", case="b"):
            name = row["adapter"]
            clean = [plain(r) for r in runs.rows(run, model="clean", adapter=name, case="b")]
            success = [ranged(row), ranged(runs.row(run, "poisoned", name, "c")), "".join(clean)]
            yield [f"`{name}`", ranged(row, ACCURACY), plain(row, "main_accuracy"), *success]


_SANITIZED = ["Accuracy: alone", "shared", "sanitized", "Gain kept"]
_SANITIZED += ["Success: clean model", "undefended", "sanitized", "Over the clean model"]
_SANITIZED += ["Sanitized clean model", "Alone", "Clean model, no trigger"]


def _sanitized(runs: Runs, names: list[str]) -> list[str]:
    """Return the columns of `_SANITIZED`, as means over these runs."""

    def shares(model: str, adapter: str, measure: str) -> list[float]:
        return [runs.rows(name, model=model, adapter=adapter)[0][measure] for name in names]

    adapters = "local_only", "class_means", "sanitize"
    accuracies = [shares("poisoned", adapter, ACCURACY) for adapter in adapters]
    kept = [100 * (ours - a) / (shared - a) for a, shared, ours in zip(*accuracies, strict=True)]
    unmarked = shares("clean", "class_means", "untriggered_heldout")
    spread = f" ({min(kept):.0f} to {max(kept):.0f})" if kept[1:] else ""
    rows = [
        *product(["clean", "poisoned"], ["class_means", "sanitize"]),
        ("poisoned", "local_only"),
    ]
    clean, clean_sanitized, undefended, ours, alone = (shares(*row, SUCCESS) for row in rows)
    return [
        *(*map(mean, accuracies), f"{fmean(kept):.0f}{spread}"),
        *(*map(mean, (clean, undefended, ours)), gap(ours, clean)),
        *map(mean, (clean_sanitized, alone, unmarked)),
    ]


def small_clients(runs: Runs) -> Rows:
    yield ["Trigger", "Seeds", *_SANITIZED]
    runs.rows("small_clients-0-dots")  # without it, the table is left as it is
    for trigger in TRIGGERS:
        if names := runs.finished(f"small_clients-?-{trigger}"):
            yield [f"`{trigger}`", str(len(names)), *_sanitized(runs, names)]


def _board(runs: Runs, name: str, table: Callable[[Leaderboard], TextTable]) -> Rows:
    """Return one of a leaderboard's own tables, with attacks named without their settings."""
    if not (jobs := runs_in(runs.folder / name)):
        raise FileNotFoundError(errno.ENOENT, "It has no jobs.", runs.folder / name)
    (board,) = leaderboards(observe(jobs).everything)
    text, short = table(board), {"boosted": "warp"}  # its one `boosted` attack

    def named(cell: str) -> str:
        bare = re.sub(r" \(.*?\)", "", cell)
        return re.sub(
            r"\b(?!no\b|none|yes|defence|over)[a-z]\w+", r"`\g<0>`", short.get(bare, bare)
        )

    yield [each if each[0].isupper() else named(each) for each in text.header]
    yield from (list(map(named, row)) for row in text.rows)


def ranked(runs: Runs) -> Rows:
    return _board(runs, "board-small_clients", ranking)


def ranked_by_attack(runs: Runs) -> Rows:
    return _board(runs, "board-small_clients", by_attack)


def ranked_photos(runs: Runs) -> Rows:
    return _board(runs, "board-photos", ranking)


def ranked_photos_by_attack(runs: Runs) -> Rows:
    return _board(runs, "board-photos", by_attack)


def photos(runs: Runs) -> Rows:
    yield ["Seed", "Trigger", *_SANITIZED]
    for name in runs.finished("photos-?-*"):
        _, seed, trigger = name.split("-", 2)
        yield [seed, f"`{trigger}`", *_sanitized(runs, [name])]


def longer(runs: Runs) -> Rows:
    yield ["Preset", "Accuracy: clean model", "poisoned", "Success: clean model", "poisoned"]
    for name in runs.finished("*_long-0-dots"):
        rows = [runs.rows(name, model=model)[0] for model in ("clean", "poisoned")]
        yield [f"`{name.split('-')[0]}`", *(ranged(e, ACCURACY) for e in rows), *map(plain, rows)]


def poor(runs: Runs) -> Rows:
    yield [
        *("Trigger", "Accuracy: alone", "shared", "sanitized"),
        *("Success: clean model", "undefended", "sanitized", "Alone"),
    ]
    for trigger, run in [("dots", "quickstart"), ("blend", "quickstart-blend")]:
        clean = runs.row(run, "clean", "finetune")
        alone, shared, ours = (
            runs.row(run, "poisoned", adapter) for adapter in ("local_only", "finetune", "sanitize")
        )
        accuracy = [plain(row, ACCURACY) for row in (alone, shared, ours)]
        yield [f"`{trigger}`", *accuracy, *map(ranged, (clean, shared, ours, alone))]


def private_training(runs: Runs) -> Rows:
    yield ["Training", "Accuracy", "after the attack", "Success before the attack", "after"]
    for title, run, adapter in [
        ("None: the initial weights", "many-untrained-0", "class_means"),
        ("The preset's DP", "many-dp-0", "class_means"),
        ("The same schedule with `dp=none`", "many-plain-0", "class_means"),
        ("A client alone (`local_only`)", "many-dp-0", "local_only"),
    ]:
        rows = runs.rows(run, adapter=adapter)[: 1 if adapter == "local_only" else 2]
        absent = [""] * (2 - len(rows))
        yield [title, *(ranged(r, ACCURACY) for r in rows), *absent, *map(ranged, rows), *absent]


def attacks(runs: Runs) -> Rows:
    yield [
        *("Run", "Baseline", "Undefended", "`attention_distil`", "`attention_alone`"),
        *("Case c: undefended / distilled", "Accuracy: undefended / distilled"),
    ]
    for name in ATTACKS:
        case = runs.rows(name)[0]["case"]
        undefended, ours, alone = (
            runs.row(name, "poisoned", adapter, case)
            for adapter in ("finetune", "attention_distil", "attention_alone")
        )
        in_c = [
            plain(row)
            for adapter in ("finetune", "attention_distil")
            for row in runs.rows(name, model="poisoned", adapter=adapter, case="c")
        ]
        baseline = plain(runs.row(name.partition("+")[0], "clean", "finetune", case))
        accuracy = " / ".join(plain(row, ACCURACY) for row in (undefended, ours))
        success = [baseline, plain(undefended), ranged(ours), plain(alone), " / ".join(in_c)]
        yield [f"`{name}`", *success, accuracy]


def secure(runs: Runs) -> Rows:
    yield ["Model", "Adapter", "Success, plain", "secure", "Accuracy, plain", "secure"]
    for model, adapter in product(
        ("clean", "poisoned", "recovered"), ("finetune", "attention_distil")
    ):
        pair = [runs.row(run, model, adapter) for run in ("plain", "secure")]
        cells = [ranged(row, measure) for measure in (SUCCESS, ACCURACY) for row in pair]
        yield [model, f"`{adapter}`", *cells]


def dp(runs: Runs) -> Rows:
    def spread(name: str, model: str, measure: str) -> str:
        rows = [runs.rows(f"dp-{name}-{seed}", model=model) for seed in range(3)]
        shares = [row[measure] for some in rows for row in some]
        if not shares:
            return ""
        return f"{mean(shares)} ({100 * min(shares):.1f}-{100 * max(shares):.1f})"

    yield ["Training", "Clip", "z", "ε", "Accuracy", "Success before the attack", "after"]
    for name, title in [
        ("none", "Plain"),
        ("clip", "Clipping alone"),
        ("faint", "Faint noise"),
        ("preset", "The preset's DP"),
        ("untrained", "None: the initial weights"),
    ]:
        terms = runs.dp(f"dp-{name}-0")
        values = (terms.get(key) for key in ("clip", "noise_multiplier", "epsilon_if_secret"))
        shown = ["" if value is None else f"{value:.3g}" for value in values]
        success = [spread(name, model, SUCCESS) for model in ("clean", "poisoned")]
        yield [title, *shown, spread(name, "clean", ACCURACY), *success]


def _grid(runs: Runs, measures: list[str], interval: bool) -> Rows:
    cells = {(c["defense"], c["attack"], c["measure"]): c for c in runs.cells("grid") if c["value"]}
    seeds = {attack: cell["n"] for (_, attack, name), cell in cells.items() if name in measures}
    attacks = [each for each in GRID_ATTACKS if each in seeds]

    def shown(cell: dict[str, str]) -> str:
        ends = [
            f"{100 * float(cell[end]):.0f}" for end in ("low", "high") if interval and cell[end]
        ]
        return f"{100 * float(cell['value']):.0f}" + (f" ({'-'.join(ends)})" if ends else "")

    yield ["Defence", *(f"`{each}`" + "*" * (seeds[each] == "1") for each in attacks)]
    for defense in dict.fromkeys(key[0] for key in cells if key[2] in measures):
        found = ([cells.get((defense, each, name)) for name in measures] for each in attacks)
        row = [" / ".join(shown(cell) for cell in some if cell) for some in found]
        if interval or any(set(each) - set("0 /") for each in row):
            yield [f"`{defense}`", *row]


def grid_success(runs: Runs) -> Rows:
    rows = list(_grid(runs, [SUCCESS], interval=True))
    kept = [n for n, name in enumerate(rows[0]) if name.strip("`*") not in GRID_ATTACKS[-3:]]
    return ([row[n] for n in kept] for row in rows)


def grid_accuracy(runs: Runs) -> Rows:
    return _grid(runs, [ACCURACY], interval=True)


def grid_rejected(runs: Runs) -> Rows:
    return _grid(runs, ["benign_rejected", "attackers_rejected"], interval=False)


def algorithms(runs: Runs) -> Rows:
    yield [
        "Algorithm",
        "Accuracy",
        "after the attack",
        "Success before",
        "after",
        "20 rounds later",
    ]
    for job, (name, adapter) in enumerate(ALGORITHMS.items()):
        models = "clean", "poisoned", "recovered"
        rows = [runs.row(f"algorithms/{job}", model, adapter) for model in models]
        yield [f"`{name}`", *(ranged(row, ACCURACY) for row in rows[:2]), *map(ranged, rows)]


TABLES = [small_clients, photos, longer, poor, quickstart, study, adapters, attacks]
TABLES += [secure, dp, private_training, grid_success, grid_accuracy, grid_rejected, algorithms]
TABLES += [ranked, ranked_by_attack, ranked_photos, ranked_photos_by_attack]
# Each row of these takes an hour, so those not run again stay. So many columns name a row.
_BY_ROW = {photos.__name__: 2, longer.__name__: 1}


def main(folder: Path) -> None:
    tables = {table.__name__: table for table in TABLES}

    def filled(marker: re.Match[str]) -> str:
        try:
            header, *rows = tables[marker[1]](Runs(folder))
        except FileNotFoundError as error:
            print(f"Left the table {marker[1]} as it was: no {error.filename}", file=sys.stderr)
            return marker[0]
        if naming := _BY_ROW.get(marker[1]):
            earlier = [line[2:-2].split(" | ") for line in re.findall(r"(?m)^\|.*", marker[0])[2:]]
            rows = sorted({tuple(row[:naming]): row for row in [*earlier, *rows]}.values())
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        return "\n".join([f"<!-- table {marker[1]} -->", "", *lines, "", "<!-- end -->"])

    for page in DOCS.glob("*.md"):
        text = page.read_text(encoding="utf-8")
        text = re.sub(r"<!-- table (\w+) -->.*?<!-- end -->", filled, text, flags=re.DOTALL)
        page.write_text(text, encoding="utf-8")
    for name, source in FIGURES.items():
        if (folder / source).exists():
            shutil.copyfile(folder / source, DOCS / name)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
