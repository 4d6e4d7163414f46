"""The tables of the sanitizer's page, with its leaderboards."""

import errno
import re
from collections.abc import Callable
from itertools import product
from statistics import fmean

from fedmeta.core.result import TextTable
from fedmeta.reports.comparing.leaderboard import Leaderboard, leaderboards
from fedmeta.reports.comparing.observations import observe, runs_in
from fedmeta.reports.comparing.standings import by_attack, ranking

from .cells import ACCURACY, SUCCESS, Rows, gap, mean, plain, ranged
from .runs import Runs

TRIGGERS = ("dots", "patch", "blend", "stroke", "none")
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
        *(*map(mean, (clean, undefended, ours)), gap(ours, clean_sanitized)),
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


TABLES = [small_clients, photos, longer, poor]
TABLES += [ranked, ranked_by_attack, ranked_photos, ranked_photos_by_attack]
