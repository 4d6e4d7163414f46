import csv
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from playwright.sync_api import sync_playwright
from typer.main import get_command

from fedmeta.cli.commands import release as app
from fedmeta.core.errors import FedmetaError
from fedmeta.tables import read_table

CLI = get_command(app)  # Typer's own runner builds it again for each call
NOTICE = "not differentially private"
HOSTILE = "<script>document.title='ran'</script>$\\frac$"
TABLE = "table in.csv --identifying zip,age --sensitive pay,job --copies 2 --seed 918273645"
TRIPS = (
    "trips in.csv --id card --origin from --destination to --start at --communities 2 "
    "--model spatial --walkers 20 --restarts 2 --seed 918273645"
)


def staff():
    rng, jobs = np.random.default_rng(0), ["=1+1", HOSTILE, "?"]
    return [["name", "zip", "age", "pay", "job", "high"]] + [
        [f"secret{n}", f"0213{n % 3}", 20 + n % 2, pay, jobs[n // 6 % 3], pay > 0]
        for n, pay in enumerate(rng.normal(0, 9, 60).round(1).tolist())
    ]


def journeys():
    stations = [["=A1", "Zürich", HOSTILE], ["007", "7", "Bern"]]
    return [["card", "from", "to", "at"]] + [
        [f"secret{n % 10}", town[n % 3], town[n // 7 % 3], f"2024-01-{13 + n % 9} {n % 24:02}:10"]
        for n in range(80)
        for town in [stations[n % 2]]
    ]


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def release(rows, line, *more, out="out", delimiter=","):
        with Path("in.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)
        result = CliRunner().invoke(CLI, [*line.split(), *more, "-o", out], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    return release


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("fedmeta.release.synthetic.report.stamped_png", lambda *_: b"")


def grades():
    return [["grade", "points"]] + [["ABCD"[n % 4], 4 - n % 4] for n in range(400)]


def commutes():
    """Ten ids share a route, and each has one of its own."""
    shared = [[f"secret{n % 10}", "a", "b", "2024-01-13 08:00"] for n in range(50)]
    own = [[f"secret{n}", "b", f"home{n}", "2024-01-13 18:00"] for n in range(10)]
    return [["card", "from", "to", "at"], *shared, *own]


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize(
    ("rows", "line", "message"),
    [
        (grades, "table in.csv --identifying grade --sensitive points", "real 'points' of 100%"),
        (grades, "table in.csv --sensitive grade,points --keys grade", "real 'points' of 100%"),
        (staff, f"{TABLE} --identifying zip,name", "Take 'name' out of --identifying"),
        (staff, f"{TABLE} --where high", "28 rows stay wholly real. Leave out --where"),
        (commutes, f"{TRIPS} --communities 1 --min-ids 1", "10 routes that fewer than 5 ids"),
    ],
)
def test_a_disclosure_keeps_every_file_out_of_public(release, rows, line, message):
    result = release(rows(), line)
    assert "To publish" not in result.output
    assert message in result.stderr
    assert [path.name for path in Path("out").iterdir()] == ["private"]
    audit = json.loads(Path("out/private/audit.json").read_text())
    assert audit["publishable"] is False
    assert any(message in each for each in audit["disclosures"])
    assert "Withheld: " in Path("out/private/PRIVATE-audit.html").read_text()


@pytest.mark.usefixtures("no_plots")
def test_by_default_no_route_of_few_ids_is_published(release):
    assert "To publish" in release(commutes(), f"{TRIPS} --communities 1").stdout
    routes = {
        (row["origin"], row["destination"]) for row in rows_of("out/public/synthetic-trips.csv")
    }
    assert routes == {("a", "b")}


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("options", ["", "--where high"])
def test_private_files_are_the_owners_alone_whatever_the_umask(release, options):
    before = os.umask(0)
    try:
        release(staff(), f"{TABLE} {options}")
    finally:
        os.umask(before)
    assert stat.S_IMODE(Path("out/private").stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in Path("out/private").iterdir()} == {0o600}


@pytest.mark.usefixtures("no_plots")
def test_a_release_of_format_1_still_reads_and_its_fields_remain(release):
    stored = Path(__file__).parent / "synthetic_format1"
    assert read_table(stored / "synthetic-1.csv").names == ["site", "pay", "synthetic"]
    release(staff(), TABLE)
    for file in (Path("out/public/synthetic.json"), Path("out/private/audit.json")):
        old, new = json.loads((stored / file.name).read_text()), json.loads(file.read_text())
        assert (old["format"], new["format"]) == (1, 2)
        assert old.keys() <= new.keys()


def rows_of(file):
    with Path(file).open(newline="", encoding="utf-8-sig") as lines:
        return list(csv.DictReader(lines))


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize(
    ("rows", "line"), [(staff, TABLE), (staff, f"{TABLE} --full"), (journeys, TRIPS)]
)
def test_everything_is_marked_and_nothing_holds_an_id_or_the_seed(release, content_of, rows, line):
    said = release(rows(), line).stdout
    assert NOTICE in said
    assert "To publish" in said
    printed = release(rows(), line, "--json", out="again")
    assert NOTICE in printed.stderr
    assert json.loads(printed.stdout) == json.loads(Path("out/private/audit.json").read_text())
    assert json.loads(printed.stdout)["differentially_private"] is False
    files = {file: text for file, text in content_of(Path("out")).items() if file.suffix}
    assert len(files) >= 5
    for file, content in files.items():
        assert NOTICE.encode() in content, file
        assert b"secret" not in content
        assert b"918273645" not in content
        if file.suffix == ".csv":
            assert {row["synthetic"] for row in rows_of(file)} == {NOTICE}
            assert len(read_table(file)) == len(rows_of(file))
            assert not [cell for row in rows_of(file) for cell in row.values() if cell[:1] == "="]


@pytest.mark.usefixtures("no_plots")
def test_cells_keep_their_kind_and_unselected_rows_are_announced(release):
    real = staff()[1:]
    said = release(staff(), TABLE, "--where", "high").stderr
    copy = rows_of("out/private/WITHHELD-synthetic-1.csv")
    assert [(row["zip"], row["age"]) for row in copy] == [(row[1], str(row[2])) for row in real]
    assert {row["job"] for row in copy} == {"'=1+1", HOSTILE, ""}
    kept = [(row[3], float(new["pay"])) for row, new in zip(real, copy, strict=True) if not row[5]]
    assert all(old == new for old, new in kept)
    assert f"{len(kept)} rows stay wholly real" in said
    assert "Left out: 'name', 'high'.\nRead as categories: 'zip', 'job'." in said


@pytest.mark.usefixtures("no_plots")
def test_the_region_na_stays_a_region(release):
    regions = ["NA", "EU", "APAC"] * 100
    spend = np.random.default_rng(0).integers(1, 20, 300)
    rows = [["region", "spend"], *zip(regions, spend, strict=True)]
    release(rows, "table in.csv --identifying region --sensitive spend --seed 0")
    assert [row["region"] for row in rows_of("out/public/synthetic-1.csv")] == regions


@pytest.mark.usefixtures("no_plots")
def test_a_european_export_gives_the_same_copies(release):
    european = [[str(c).replace(".", ",") if type(c) is float else c for c in r] for r in staff()]
    release(staff(), TABLE)
    release([["Staff"], [], *european], TABLE, out="other", delimiter=";")
    assert rows_of("other/public/synthetic-2.csv") == rows_of("out/public/synthetic-2.csv")


@pytest.mark.usefixtures("no_plots")
def test_a_frame_is_read_like_the_table(release):
    Path("frame.csv").write_text("AGE;Zip\n" + "".join(f"{n};02131\n" for n in range(70, 90)))
    release(staff(), f"{TABLE} --full --frame frame.csv --rows 20")
    copy = rows_of("out/public/synthetic-1.csv")
    assert sorted((row["zip"], int(row["age"])) for row in copy) == [
        ("02131", n) for n in range(70, 90)
    ]


@pytest.mark.usefixtures("no_plots")
def test_rare_and_near_duplicate_categories_are_pointed_out(release):
    rows = staff()
    rows[1][4], rows[2][4] = "Cook", "cook."
    said = release(rows, TABLE).stderr
    assert "fewer than 5 people have 'Cook', 'cook.'" in said
    assert "has both 'Cook' and 'cook.'" in said


@pytest.mark.parametrize(
    ("rows", "line", "message"),
    [
        (staff(), f"{TABLE} --keys name", "not released"),
        (staff(), f"{TABLE} --tolerance job=1", "not a key of numbers"),
        (staff(), f"{TABLE} --tolerance age", "as in age=2"),
        (staff(), f"{TABLE} --tolerance age=-1", "0 or more"),
        (staff(), f"{TABLE} --full --keys age", "Leave out --keys"),
        (staff(), f"{TABLE} --where zip", "COLUMN=VALUE"),
        (staff(), f"{TABLE} --where zip=9", "never has '9'"),
        ([*staff(), ["x", "02130", 20, "4o", "a", True]], TABLE, "row 62.*--categorical"),
        (
            [[*r[:3], f"({n})" if n else "pay", *r[4:]] for n, r in enumerate(staff())],
            TABLE,
            "row 2",
        ),
        ([*journeys(), ["x", "a", "b", "soon"]], TRIPS, "row 82"),
        (journeys(), f"{TRIPS} --dates us", "day-first"),
    ],
)
def test_bad_input_leaves_nothing_behind(release, rows, line, message):
    with pytest.raises(FedmetaError, match=message):
        release(rows, line)
    assert not Path("out").exists()


def test_a_folder_in_use_is_left_alone(release, content_of):
    Path("out").mkdir()
    Path("out/mine").write_text("kept")
    with pytest.raises(FedmetaError, match="never overwritten"):
        release(staff(), TABLE)
    assert content_of(Path("out")) == {Path("out/mine"): b"kept"}


@pytest.mark.slow
@pytest.mark.usefixtures("rendered")
def test_the_pages_stand_alone_and_show_text_as_text(release):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    rows = staff()
    rows[0][4] = HOSTILE
    release(rows, TABLE, "--sensitive", f"pay,{HOSTILE}", "--credit", HOSTILE, out="table")
    release(journeys(), TRIPS, "--credit", HOSTILE, out="trips")
    files = sorted(Path.cwd().glob("*/*/*.html"))
    assert len(files) == 4
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_viewport_size({"width": 400, "height": 800})
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        for file in files:
            page.goto(file.as_uri())
            assert "Synthetic" in page.title()
            assert NOTICE in page.inner_text("#banner")
            assert HOSTILE in page.inner_text("body")
            assert page.evaluate("document.documentElement.scrollWidth") <= 400
            pictures = page.evaluate("[...document.images].map(i => i.naturalWidth > 0)")
            assert pictures == [True, True] * (file.parent.name == "private")
    assert [url for url in requests if not url.startswith("data:")] == [f.as_uri() for f in files]


def test_the_packages_load_no_training_code_and_no_plotting():
    code = "import sys, fedmeta.release.synthetic, fedmeta.release.trips; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "flwr", "hydra", "numba", "matplotlib"} & set(loaded)


@pytest.mark.usefixtures("no_plots")
def test_a_table_that_is_sorted_by_a_sensitive_column_is_shuffled(release):
    rows = [["site", "pay"]] + [["ab"[n % 2], 1000 + 7 * n] for n in range(200)]
    result = release(rows, "table in.csv --identifying site --sensitive pay --seed 0")
    assert "The rows are shuffled" in result.stderr
    sites, codes = read_table("out/public/synthetic-1.csv").column("site").categories()
    assert (sites, np.bincount(codes).tolist()) == (["a", "b"], [100, 100])
    assert (codes == np.arange(200) % 2).mean() < 0.7
