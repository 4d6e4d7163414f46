"""The figures on synthetic data in docs/release.md, as Markdown tables.

`scale` runs the commands on Adult and on the bike trips, at their size and at ten times that.
`reference` repeats the reference experiments on red wine and on the bike trips, and counts the
exact values that a release of Adult holds.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from random import Random

ADULT, BIKES, WINE = "adult.data", "bayarea_bike_trips_2014-09.csv", "winequality-red.csv"
METHODS = ["linear", "tree", "forest", "network"]
MODELS = ["spatial", "temporal", "spatio-temporal"]
COLUMNS = (
    "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,sex,"
    "capital-gain,capital-loss,hours-per-week,native-country,income"
)
TABLE = f"--columns {COLUMNS} --identifying sex,education --sensitive age,hours-per-week,income"
TRIPS = (
    "--id bike_id --origin origin --destination destination --start start_time --end end_time "
    "--communities 3"
)


def enlarge(source: Path, target: Path, times: int) -> None:
    """Repeat a table. Each repeat has ages and hours, or bikes and weeks, of its own."""
    with source.open(newline="") as file:
        rows = [row for row in csv.reader(file, skipinitialspace=True) if row]
    random = Random(0)
    with target.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerows(rows)
        for repeat in range(1, times):
            for row in map(list, rows if source.name == ADULT else rows[1:]):
                if source.name == ADULT:
                    for index in (0, 12):
                        row[index] = str(max(int(row[index]) + random.randint(-2, 2), 1))
                else:
                    row[1] = str(int(row[1]) + 1000 * repeat)
                    for index in (2, 3):
                        later = datetime.fromisoformat(row[index]) + timedelta(weeks=5 * repeat)
                        row[index] = f"{later:%Y-%m-%d %H:%M}"
                writer.writerow(row)


def measure(command: str, table: Path, options: str) -> tuple[str, Path]:
    """Run a command on one thread, and return its CPU time and peak memory, and its audit."""
    out = Path(tempfile.mkdtemp(dir=table.parent))
    line = [sys.executable, "-m", "fedmeta", "release", command, str(table), *options.split()]
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*line, "--seed", "0", "--out", out], stdout=log, stderr=log, env=os.environ | threads
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    mebibytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    cost = f"{usage.ru_utime + usage.ru_stime:.1f} | {mebibytes:,.0f}"
    return cost, out / "private" / "audit.json"


def scale(data: Path, sizes: Sequence[int], only: Sequence[str]) -> None:
    jobs = {name: ("table", ADULT, f"{TABLE} --method {name}") for name in METHODS}
    jobs["full"] = ("table", ADULT, f"{TABLE} --full")
    jobs |= {name: ("trips", BIKES, f"{TRIPS} --model {name}") for name in MODELS}
    print("| Job | Size | CPU seconds | Peak MiB | Scores |\n| --- | ---: | ---: | ---: | --- |")
    for times in sizes:
        with tempfile.TemporaryDirectory() as folder:
            for name in (ADULT, BIKES):
                enlarge(data / name, Path(folder) / name, times)
            for job in only or jobs:
                command, name, options = jobs[job]
                cost, audit = measure(command, Path(folder) / name, options)
                print(f"| {job} | {times} | {cost} | {scores(audit)} |", flush=True)


def scores(file: Path) -> str:
    audit = json.loads(file.read_text())
    if audit["kind"] == "trips":
        found = {key: [c[key] for c in audit["communities"]] for key in ("accuracy", "jaccard")}
    else:
        names = ("overlap", "kl_score", "pair_score")
        found = {key: [column[key] for column in audit["utility"].values()] for key in names}
        found["unique_row"] = [audit["copied_rows"]["unique_row"]]
        for key in sorted({"match", "match_unaltered"} & audit.keys()):
            found[key] = [audit[key]["true_rate"], audit[key]["false_rate"]]
    return "; ".join(f"{key} {', '.join(span([v]) for v in found[key])}" for key in found)


def span(values: Sequence[float | None]) -> str:
    if not (known := [value for value in values if value is not None]):
        return "none"
    return " to ".join(dict.fromkeys(f"{value:.3f}" for value in (min(known), max(known))))


def wine(data: Path, seeds: range) -> None:
    import numpy as np

    from fedmeta.release import synthetic
    from fedmeta.tables import read_table

    source = read_table(data / WINE)
    real = {name: source.column(name).numbers() for name in source.names}
    real["alcohol"] = real["alcohol"].round(1)
    others, acidity = [name for name in real if name != "alcohol"], np.floor(real["fixed acidity"])

    def risk(copies: Sequence[object]) -> list[float | None]:
        keyed = [{"quality": real["quality"], "acidity": acidity, "alcohol": c} for c in copies]
        own = keyed[0] | {"alcohol": real["alcohol"]}
        found = synthetic.match_risk(own, keyed, list(own), {"alcohol": 0.2})
        return [found.true_rate, found.false_rate]

    print("| Method | Overlap | KL score | True | False |\n| --- | --- | --- | --- | --- |")
    for method in METHODS:
        runs = []
        for seed in seeds:
            made = synthetic.synthesize(
                real, identifying=others, sensitive=["alcohol"], method=method, seed=seed
            )
            useful = synthetic.utility(real, made)["alcohol"]
            runs.append(
                [useful.overlap, useful.kl_score, *risk([c["alcohol"] for c in made.copies])]
            )
        print(f"| {method} | {' | '.join(map(span, zip(*runs, strict=True)))} |", flush=True)
    print(f"| unaltered | | | {' | '.join(span([each]) for each in risk([real['alcohol']]))} |\n")


def exact_values(data: Path, seeds: range) -> None:
    """Print how many people of Adult find their own `fnlwgt` anywhere in the five copies."""
    import numpy as np

    from fedmeta.release import synthetic
    from fedmeta.tables import TableFormat, read_table

    source = read_table(data / ADULT, TableFormat(columns=COLUMNS.split(",")))
    real = {
        "sex": source.column("sex").categories()[1],
        "fnlwgt": source.column("fnlwgt").numbers(),
    }
    shares, scores = [], []
    for seed in seeds:
        made = synthetic.synthesize(real, identifying=["sex"], sensitive=["fnlwgt"], seed=seed)
        shares.append(np.isin(real["fnlwgt"], [copy["fnlwgt"] for copy in made.copies]).mean())
        scores.append(synthetic.utility(real, made)["fnlwgt"].kl_score)
    print(f"Exact values of fnlwgt: {span(shares)}, at a KL score of {span(scores)}\n")


def bikes(data: Path, seeds: range) -> None:
    from sklearn.metrics import adjusted_rand_score

    from fedmeta.release import trips

    with (data / BIKES).open(newline="") as file:
        rows = list(csv.DictReader(file))
    regions: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        city = row["origin_city"]
        regions[row["bike_id"]][city if city in ("San Francisco", "San Jose") else "other"] += 1
    real = {name: [row[name] for row in rows] for name in rows[0]}
    print("| Model | Rand index | Accuracy | Jaccard | Real | Identical, by community | Real |")
    print("| --- " * 7 + "|")
    for model in MODELS:
        rands, runs = [], []
        for seed in seeds:
            made = trips.synthesize(
                ids=real["bike_id"],
                origins=real["origin"],
                destinations=real["destination"],
                starts=real["start_time"],
                ends=real["end_time"],
                communities=3,
                model=model,
                seed=seed,
            )
            usual = [regions[bike].most_common(1)[0][0] for bike in made.membership]
            rands.append(adjusted_rand_score(usual, list(made.membership.values())))
            runs.append(made.communities)
        every, count = [each for run in runs for each in run], len(made.membership)
        cells = [
            span(rands),
            span([each.accuracy for each in every]),
            span([each.jaccard for each in every]),
            span([sum(c.real_jaccard * c.members for c in run) / count for run in runs]),
            "; ".join(span([c.identical for c in same]) for same in zip(*runs, strict=True)),
            span([sum(c.real_identical * c.members for c in run) / count for run in runs]),
        ]
        print(f"| {model} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["scale", "reference"])
    parser.add_argument("data", type=Path, help=f"a folder with {ADULT}, {BIKES} and {WINE}")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--only", nargs="+", default=[], choices=[*METHODS, "full", *MODELS])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if missing := [name for name in (ADULT, BIKES, WINE) if not (options.data / name).is_file()]:
        parser.error(f"{options.data} lacks {', '.join(missing)}")
    if min(options.seeds, *options.sizes) < 1:
        parser.error("give at least one seed, and sizes of 1 or more")
    if options.what == "scale":
        scale(options.data, options.sizes, options.only)
    else:
        exact_values(options.data, range(options.seeds))
        wine(options.data, range(options.seeds))
        bikes(options.data, range(options.seeds))


if __name__ == "__main__":
    main()
