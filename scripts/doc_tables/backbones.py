"""The tables of pretrained backbones."""

from .cells import ACCURACY, SUCCESS, Rows, mean, spread
from .cohorts import BOUND
from .runs import Runs

_SETTINGS = {
    "Groceries, DINOv2, head": "groceries-?-{}",
    "Groceries, DINOv2, LoRA": "groceries-?-{}-a3fl-lora",
    "Groceries, ResNet-18, head": "groceries-?-{}-boosted-resnet18",
    "CIFAR-FS, DINOv2, head": "cifar-?-{}",
}
_ATTACKS = {
    "`boosted`, `dots`": "groceries-?-{}",
    "`skew`, `blend`": "groceries-?-{}-skew",
    "`bad_pfl`": "groceries-?-{}-bad_pfl",
    "`a3fl`": "groceries-?-{}-a3fl",
    "`a3fl`, with LoRA": "groceries-?-{}-a3fl-lora",
}


def _figures(runs: Runs, pattern: str, model: str, adapter: str, key: str) -> list[float]:
    """Return a figure for each split. The vote's come from the runs that have cohorts."""
    names = pattern.format("vote" if adapter == "vote" else "one")
    runs.rows(names.replace("?", "0"))  # without it, the table is left as it is
    return [runs.rows(each, model=model, adapter=adapter)[0][key] for each in runs.finished(names)]


def backbone_accuracy(runs: Runs) -> Rows:
    yield ["", "Frozen", "Alone", "Shared", "Shared, sanitized", "The vote"]
    for title, pattern in _SETTINGS.items():
        adapters = "frozen", "local_only", "class_means", "sanitize", "vote"
        yield [title, *(spread(_figures(runs, pattern, "clean", e, ACCURACY)) for e in adapters)]


def backbone_attacks(runs: Runs) -> Rows:
    yield ["Attack", "Splits", "Frozen", "No defence", "Sanitized", "The vote", "Its bound"]
    for title, pattern in _ATTACKS.items():
        frozen, cells = _figures(runs, pattern, "clean", "frozen", SUCCESS), []
        for adapter in ("class_means", "sanitize", "vote"):
            success, natural, accuracy = (
                mean(_figures(runs, pattern, model, adapter, key))
                for model, key in (
                    ("poisoned", SUCCESS),
                    ("clean", SUCCESS),
                    ("poisoned", ACCURACY),
                )
            )
            cells.append(f"**{success}** ({natural}) at {accuracy}")
        bounds = (_figures(runs, pattern, each, "vote", BOUND) for each in ("clean", "poisoned"))
        yield [title, str(len(frozen)), mean(frozen), *cells, mean(list(map(max, *bounds)))]


TABLES = [backbone_accuracy, backbone_attacks]
