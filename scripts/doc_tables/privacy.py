"""The tables of secure aggregation and of DP training."""

from .cells import ACCURACY, SUCCESS, Rows, mean, ranged
from .runs import Runs


def secure(runs: Runs) -> Rows:
    yield ["Model", "Success, plain", "secure", "Accuracy, plain", "secure"]
    for model in ("clean", "poisoned", "recovered"):
        pair = [runs.row(run, model, "finetune") for run in ("plain", "secure")]
        yield [model, *(ranged(row, measure) for measure in (SUCCESS, ACCURACY) for row in pair)]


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


TABLES = [secure, dp, private_training]
