"""The tables of the results page: the thesis's study, the grid and the algorithms."""

from collections.abc import Callable

from .cells import ACCURACY, SUCCESS, Rows, plain, ranged
from .runs import Json, Runs

BACKDOORS = ["boosted", "norm_bounded", "constrain_and_scale", "neurotoxin", "dba"]
UNTARGETED = ["alie", "sign_flip", "label_flip"]
ALGORITHMS = {"reptile": "finetune", "supervised": "fixed_head", "prototypical": "prototypes"}
ALGORITHMS |= {"matching": "attention", "fomaml": "sgd"}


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


def _grid(runs: Runs, wanted: list[str], measures: list[str], interval: bool) -> Rows:
    cells = {(c["defense"], c["attack"], c["measure"]): c for c in runs.cells("grid") if c["value"]}
    seeds = {attack: cell["n"] for (_, attack, name), cell in cells.items() if name in measures}
    attacks = [each for each in ["honest", *wanted] if each in seeds]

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
    return _grid(runs, BACKDOORS, [SUCCESS], interval=True)


def grid_accuracy(runs: Runs) -> Rows:
    return _grid(runs, UNTARGETED, [ACCURACY], interval=True)


def grid_rejected(runs: Runs) -> Rows:
    measures = ["benign_rejected", "attackers_rejected"]
    return _grid(runs, [*BACKDOORS, *UNTARGETED], measures, interval=False)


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


TABLES = [quickstart, study, adapters, grid_success, grid_accuracy, grid_rejected, algorithms]
