"""The tables of the presets with small clients and with photographs."""

from itertools import product
from statistics import fmean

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


TABLES = [small_clients, photos, longer]
