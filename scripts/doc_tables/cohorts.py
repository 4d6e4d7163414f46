"""The tables and the chart of the vote."""

import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedmeta.pages.style import BLUE, GREEN, GREY, ORANGE, VERMILION, WIDTH, tidy
from fedmeta.reports.comparing.leaderboard import leaderboards
from fedmeta.reports.comparing.observations import observe, runs_in
from fedmeta.reports.comparing.standings import by_attack

from .cells import ACCURACY, SUCCESS, Rows, gap, mean, spread
from .runs import Runs

CERTIFIED, BOUND, OWN = "certified_accuracy", "backdoor_bound", "main_accuracy"
PRESETS = ("cohorts", "cohorts_photos")
_ADAPTERS = {
    "local_only": "A client alone",
    "class_means": "The poisoned cohort's model",
    "sanitize": "That model, sanitized",
    "vote": "The vote",
}
_COLOURS = {1: BLUE, 2: GREEN, 5: ORANGE, 10: VERMILION}  # by the number of attackers


def _seeds(runs: Runs, preset: str) -> list[str]:
    runs.rows(f"{preset}-0")  # without it, the table is left as it is
    return runs.finished(f"{preset}-?")


def cohorts(runs: Runs) -> Rows:
    yield ["Preset", "", "Accuracy", "Certified", "Own classes", "Success", "With no attacker"]
    for preset in PRESETS:
        for adapter, title in _ADAPTERS.items():
            clean, poisoned = (
                [runs.rows(name, model=model, adapter=adapter)[0] for name in _seeds(runs, preset)]
                for model in ("clean", "poisoned")
            )
            cells = [
                spread([row[key] for row in poisoned]) if key in poisoned[0] else ""
                for key in (ACCURACY, CERTIFIED, OWN, SUCCESS)
            ]
            yield [f"`{preset}`", title, *cells, mean([row[SUCCESS] for row in clean])]


def bounds(runs: Runs) -> Rows:
    yield ["Preset", "Trigger", "Success with no attacker", "Bound", "Difference"]
    for preset in PRESETS:
        seeds = [runs.read(name, "marks.json") for name in _seeds(runs, preset)]
        for trigger in seeds[0]:
            natural, bound = ([each[trigger][key] for each in seeds] for key in (SUCCESS, BOUND))
            yield [f"`{preset}`", f"`{trigger}`", mean(natural), mean(bound), gap(bound, natural)]


def leaderboard(runs: Runs) -> Rows:
    """The board's table by attack, turned so that the defences are its rows."""
    runs.read("board", "comparison/comparison.json")
    (board,) = leaderboards(observe(runs_in(runs.folder / "board")).everything)
    table, accuracies = by_attack(board), board.standings["accuracy"]
    names = [_short(row[0]) for row in table.rows]
    yield ["Defence", "Accuracy", *names]
    for column, title in list(enumerate(table.header))[3:]:
        accuracy = mean([accuracies[title]]) if title in accuracies else ""
        yield [title, accuracy, *(row[column] for row in table.rows)]


def _short(attack: str) -> str:
    many = re.search(r"attackers=(\d+)", attack)
    sampled = f", {many[1] if many else 1} from round 1" if "sampled=true" in attack else ""
    return f"`{attack.split()[0]}`{sampled}"


def draw_chart(runs: Runs, file: Path) -> None:
    """Draw accuracy and the bound against the number of cohorts, if those runs are there."""
    names = {int(name.rpartition("-")[2]): name for name in runs.finished("by-cohorts-*")}
    found = {count: runs.read(names[count], "attackers.json") for count in sorted(names)}
    if not found:
        return
    figure = Figure((WIDTH, 3.8), layout="constrained")
    accuracy, success = figure.subplots(1, 2)
    for axes, key in ((accuracy, ACCURACY), (success, SUCCESS)):
        shares = [each["0"][key] for each in found.values()]
        axes.plot(list(found), shares, "o--", color=GREY, label="no attacker")
    for attackers, colour in _COLOURS.items():
        able = {count: e[str(attackers)] for count, e in found.items() if str(attackers) in e}
        label = f"{attackers} attacker{'s' if attackers > 1 else ''}"
        for axes, key in ((accuracy, CERTIFIED), (success, BOUND)):
            axes.plot(list(able), [e[key] for e in able.values()], "o-", color=colour, label=label)
    for axes, title in ((accuracy, "Certified accuracy"), (success, "Bound on backdoor success")):
        tidy(axes, title)
        axes.set(xlabel="cohorts", xticks=list(found))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    success.set_ylim(bottom=0)
    entries = success.get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper right", ncols=5, frameon=False)
    figure.savefig(file, dpi=150)


TABLES = [cohorts, bounds, leaderboard]
