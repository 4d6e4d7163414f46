import csv
import json
import re
from collections import Counter
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from typer.main import get_command

from fedmeta.cli.commands import app
from fedmeta.core.errors import FedmetaError
from fedmeta.transparency import optimal_rule
from fedmeta.transparency.binning import even_edges

CLI = get_command(app)  # Typer's own runner builds it again for each call
COUNTS = """gender,income,people,approved
F,low,12,0
F,middle,5,0
F,top,3,1
M,low,9,0
M,middle,7,0.5
M,top,4,1
"""
MIXED = """gender,income,people,approved
F,low,1237,0.0713
F,middle,1051,0.2371
F,top,1319,0.9137
"""
ROLES = "--public gender --private income --decision approved --min-people 3"
PLAIN = f"{ROLES} --fidelity 0.9"
ADULT = (
    "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,"
    "sex,capital-gain,capital-loss,hours-per-week,native-country,income"
)


def people(yes="yes", no="no"):
    """Twice the people of `COUNTS`, one a row."""
    lines = ["gender,income,approved"]
    for gender, income, count, rate in csv.reader(COUNTS.splitlines()[1:]):
        size = 2 * int(count)
        lines += [f"{gender},{income},{yes if n < size * float(rate) else no}" for n in range(size)]
    return "\n".join(lines) + "\n"


def ages(values):
    return "age,approved\n" + "".join(f"{age},{n % 2}\n" for n, age in enumerate(values))


@pytest.fixture
def atr(tmp_path, monkeypatch):
    """Run the command in this process. Return the audit that it judged, its report and words."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedmeta.transparency.publish.audit_figure", lambda _: b"")

    def atr(table, options=PLAIN):
        if isinstance(table, str):
            Path("table.csv").write_text(table)
            table = "table.csv"
        line = ["atr", str(table), *options.split(), "--json"]
        result = CliRunner().invoke(CLI, line, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        folder = Path(result.stderr.split("Keep private: ")[1].strip())
        audit = json.loads(max(folder.glob("*.json")).read_text())  # the pooled one, if any
        report = json.loads(result.stdout)
        assert ("To publish" in result.stderr) == audit["verdict"]["published"] == bool(report)
        return audit | {"report": report, "said": result.stderr}

    return atr


def labels(report):
    return [row["private"][0] for row in report["rule"]]


def test_the_plain_command_writes_a_report_and_an_audit_beside_it(command, tmp_path):
    (tmp_path / "table.csv").write_text(MIXED)
    result = command("atr", "table.csv", *PLAIN.split(), "--people", "people")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("The best attack recovers the true rate of 0.0% of people.")
    assert "To publish" in result.stdout
    public, audit = sorted((tmp_path / "outputs").iterdir())
    assert audit.name == f"{public.name}-PRIVATE"
    assert {path.name for path in public.iterdir()} == {"report.html", "report.json", "rule.csv"}
    rule = (public / "rule.csv").read_text().splitlines()
    assert rule[:3] == ["gender,income,announced approved", "F,low,0.15", "F,middle,0.3"]


WARDS = "ward,status,treated,n\nA,positive,1,6\nB,positive,0.5,40\nB,negative,0.3,60\n"
BY_WARD = "--public ward --private status --decision treated"


def test_a_ward_with_one_private_value_is_pooled_or_withheld(atr):
    weighted = atr(WARDS, f"{BY_WARD} --count n --fidelity 0.9 --out rows")
    assert weighted["report"] is None
    assert not Path("rows").exists()
    assert "--people in place of --count" in weighted["said"]
    assert "It passes with --fidelity 0.8." in weighted["said"]
    report = atr(WARDS, f"{BY_WARD} --people n --fidelity 0.8")["report"]
    assert [row["public"] for row in report["rule"]] == [["(pooled)"]] * 2
    assert report["beta"] == 0.57  # 60 of 106 people


def test_weights_do_not_make_one_widow_five_people(atr):
    rows = [f"{'FM'[n % 2]},{['single', 'married'][n // 2 % 2]},{n % 3 // 2}" for n in range(80)]
    others = "".join(f"{row},{20_000 + n}\n" for n, row in enumerate(rows))
    table = f"sex,status,approved,weight\nF,widowed,1,18340\n{others}"
    options = "--public sex --private status --decision approved --count weight --fidelity 0.9"
    audit = atr(table, f"{options} --out out")
    assert sorted(row["people"] for row in audit["rule"]) == [20, 20, 20, 21]
    assert ["widowed" in path.read_text() for path in Path("out").iterdir()] == [False] * 3


def test_an_aggregated_table_is_told_how_to_count_its_people(atr):
    assert "It then passes." in atr(MIXED, f"{PLAIN} --count people")["said"]
    assert atr(MIXED, f"{PLAIN} --people people")["report"]["min_people"] == 3


@pytest.mark.parametrize("option", ["--count", "--people"])
def test_a_rule_that_rounding_undoes_is_withheld_and_its_audit_says_so_first(atr, option):
    table = "gender,income,approved,n\nF,low,0,120\nF,middle,0,50\nF,top,1,30\n"
    options = f"--public gender --private income --decision approved {option} n --fidelity 0.9"
    audit = atr(table, f"{options} --out out")
    assert audit["best_attack"] == {"name": "rounding", "recovered": 1}
    assert audit["said"].startswith("The best attack recovers the true rate of 100.0% of people.")
    assert not Path("out").exists()
    page = Path("out-PRIVATE/PRIVATE-audit.html").read_text()
    assert page.index("100.0% of people") < page.index("is withheld") < page.index("<table>")


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (people("+", "-"), ""),
        (people("1", "0"), ""),
        (people("Approved", "Denied"), ""),
        (people(">50K", "<=50K"), ""),
        (people("1", "2"), "--positive 1"),
        (people() + "F,top,?\n", ""),
        (COUNTS, "--people people"),
        (COUNTS + "F,none,0,0.77\n", "--people people"),
        (COUNTS.replace(",", ";").replace("0.5", "0,5"), "--people people"),
        (COUNTS.split("\n", 1)[1], "--people people --columns gender,income,people,approved"),
    ],
    ids=range(10),
)
def test_every_spelling_of_the_table_gives_the_same_rule(atr, table, options):
    report = atr(table, f"{PLAIN} {options}")
    assert report["beta"] == 0.675
    assert [row["announced"][0] for row in report["rule"]] == [0.1, 0.02, 0.9, 0.1, 0.4, 0.9]


def test_alpha_a_required_beta_and_the_protected_attribute(atr):
    men = "".join(line for line in COUNTS.splitlines(True) if not line.startswith("F"))
    exact = 0.700389  # rounding keeps 0.5 from moving the last 0.01 of its way to 0.45
    assert exact <= atr(men, f"{PLAIN} --people people --alpha")["beta"] < exact + 0.01
    report = atr(people(), f"{ROLES} --beta 0.6 --protected income --given gender")
    assert report["beta"] == 0.6
    assert 0.65 <= report["fidelity"] <= 0.727273  # the greatest, without rounding
    (entry,) = report["fairness"]["parity"]
    assert (entry["attribute"], entry["given"]) == ("income", ["gender"])


def test_an_unknown_pair_of_outcomes_is_not_guessed(atr):
    with pytest.raises(FedmetaError, match="--positive"):
        atr(people("green", "red"))
    assert atr(people("eligible", "ineligible"))["outcomes"] == ["approved: eligible"]


def test_one_outcome_is_set_against_the_rest(atr):
    report = atr(people() + "F,low,review\n", f"{PLAIN} --positive yes --fidelity 1")
    assert "the rest: 'no', 'review'" in report["said"]
    assert [row["announced"][0] for row in report["rule"]] == [0, 0, 1, 0, 0.5, 1]


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%b %d %Y", "%Y-%m-%d %H:%M"])
def test_no_birthday_is_published(atr, form):
    days = [date(1960, 1, 1) + timedelta(73 * n) for n in range(200)]
    table = ages(f"{day:{form}}" for day in days)
    options = "--private age --decision approved --fidelity 0.9"
    if form == "%b %d %Y":  # the reader knows no such dates
        with pytest.raises(FedmetaError, match="'age' would single people out: it has 200"):
            atr(table, options)
        return
    decades = ["1970-01-01 to < 1980-01-01", "1980-01-01 to < 1990-01-01"]
    assert labels(atr(table, options)) == ["< 1970-01-01", *decades, ">= 1990-01-01"]
    own = labels(atr(table, f"{options} --edges age=1965,1970-07-04"))
    assert own == ["< 1965-01-01", "1965-01-01 to < 1970-07-04", ">= 1970-07-04"]
    with pytest.raises(FedmetaError, match="single people out"):
        atr(table, f"{options} --bins none")


def test_a_table_too_small_for_any_report_gets_only_its_audit(cli, tmp_path):
    (tmp_path / "table.csv").write_text(ages([1, 2, 3]))
    result = cli("atr", "table.csv", "--private=age", "--decision=approved", "--fidelity=0.9")
    assert "too few people" in result.stdout
    assert "To publish" not in result.stdout
    assert [path.name[-7:] for path in (tmp_path / "outputs").iterdir()] == ["PRIVATE"]


@pytest.mark.parametrize("stray", ["f", "F.", "\N{FULLWIDTH LATIN CAPITAL LETTER F}"])
def test_a_stray_spelling_is_pointed_out(atr, stray):
    assert "spell them alike" in atr(f"{people()}{stray},low,no\n")["said"]


def test_three_outcomes(atr):
    table = "income,verdict\n" + 5 * "low,deny\nlow,review\ntop,grant\n"
    report = atr(
        table, "--private income --decision verdict --fidelity 0.8 --all-outcomes --positive grant"
    )
    assert report["outcomes"] == ["grant", "deny", "review"]
    assert 8 / 9 - 1e-9 <= report["beta"] < 8 / 9 + 0.01


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (range(1, 100), "--bins 2", ["< 50", ">= 50"]),
        (range(1, 100), "--edges age=18,64.5", ["< 18", "18 to < 64.5", ">= 64.5"]),
        (range(1, 100), "--bins none", list(map(str, range(1, 100)))),
        ([*[0] * 500, *range(114, 140), "?"], "", ["< 100", ">= 100", "?"]),
        ([10, 9, 100], "", ["9", "10", "100"]),
        (range(1, 19), "--bins 2", ["< 10", ">= 10"]),
        ([10, 9, 100, 101], "--bins age=2", ["< 100", ">= 100"]),
    ],
)
def test_bins(atr, values, options, expected):
    report = atr(ages([*values] * 5), f"--private age --decision approved --fidelity 0.9 {options}")
    assert labels(report) == expected


@pytest.mark.parametrize("scale", [1e-300, 1e-3, 1, -1e6, 1e300])
def test_edges_give_even_bins_at_any_scale_and_are_nobodys_value(scale):
    values = np.random.default_rng(0).normal(1, 2, 1000) * scale
    edges = even_edges(values, np.ones(1000), 4)
    assert np.bincount(np.digitize(values, edges)) == pytest.approx([250] * 4, abs=77)
    assert not set(edges) & set(values)


def test_cells_stay_text_in_the_csv_and_on_the_terminal(atr):
    yes, no = "approved\x1b[2J", "b\x1b[2J"
    rows = [f"=1+1,{yes}"] * 23 + [f"=1+1,{no}"] * 77 + [f"@été,{yes}"] * 64 + [f"@été,{no}"] * 36
    table = "\n".join(["income,approved", *rows])
    said = atr(table, "--private income --decision approved --fidelity 0.9 --out out")["said"]
    assert "\x1b" not in said
    rows = csv.reader(Path("out/rule.csv").read_text("utf-8-sig").splitlines()[1:])
    assert [row[0] for row in rows] == ["'=1+1", "'@été"]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (COUNTS, ROLES, "either --fidelity"),
        (COUNTS, f"{PLAIN} --beta 0.7", "not both"),
        (COUNTS, f"{ROLES} --fidelity nan", "--fidelity must be"),
        (COUNTS, f"{ROLES} --people people --beta 0.5", r"at least 0\.6,"),
        (COUNTS, f"{PLAIN} --public sex", "'gender'"),
        (COUNTS, f"{PLAIN} --public income", "named twice"),
        (COUNTS, f"{PLAIN} --public approved", "two roles"),
        (COUNTS, f"{PLAIN} --protected people", "public or private"),
        (COUNTS, f"{PLAIN} --bins 1", "--bins takes"),
        (COUNTS, f"{PLAIN} --bins people=2", "neither public nor private"),
        (COUNTS, f"{PLAIN} --bins income=2", "row 2, column 'income'"),
        (COUNTS, f"{PLAIN} --edges income=2,1", "rising"),
        (COUNTS, f"{PLAIN} --out .", "never overwritten"),
        (COUNTS, f"{PLAIN} --out a --audit a/b", "would be published"),
        (COUNTS.replace("12", "-1"), f"{PLAIN} --count people", "row 2, column 'people'"),
        (COUNTS.replace("12", ""), f"{PLAIN} --count people", "row 2, column 'people'"),
        (COUNTS.replace("12", "1.5"), f"{PLAIN} --people people", "row 2.*whole number"),
        (COUNTS.replace("0.5", "50"), PLAIN, "row 6, column 'approved'"),
        (people() + "F,low,yse\n", PLAIN, "row 82, column 'approved'.*--all-outcomes"),
        ("gender,income,approved\nF,low,?\n", PLAIN, "No row"),
        (ages([*range(30), "3O"]), f"{PLAIN} --public= --private age", "row 32, column 'age'"),
    ],
    ids=range(21),
)
def test_bad_input_is_named_and_nothing_is_written(atr, tmp_path, table, options, message):
    with pytest.raises(FedmetaError, match=message):
        atr(table, options)
    assert [path.name for path in tmp_path.rglob("*") if path.name != "outputs"] == ["table.csv"]


@pytest.fixture
def tables(real_data):
    if not (real_data / "tables").is_dir():
        pytest.skip("FEDMETA_DATA has no tables folder")
    return real_data / "tables"


def beta_by_counting(path, key):
    """`key` gives a row's group, its private values and whether its outcome is positive."""
    lines = filter(None, path.read_text().splitlines())
    seen = Counter(key(row) for row in csv.reader(lines, skipinitialspace=True))
    cells = sorted({each[:2] for each in seen})
    yes, no = (np.array([seen[*cell, side] for cell in cells]) for side in (True, False))
    return optimal_rule(yes + no, yes / (yes + no), groups=[cell[0] for cell in cells]).beta


def test_the_credit_table(atr, tables):
    path, names = tables / "crx.data", ",".join(f"A{n}" for n in range(1, 17))
    options = f"--columns {names} --private A9,A11 --decision A16 --fidelity 0.9"
    report = atr(path, f"{options} --public A4,A5,A6,A7 --out out")
    whole = json.loads(Path("out-PRIVATE/PRIVATE-audit.json").read_text())
    assert (whole["beta"], whole["mass_in_single_record_groups"]) == (1, 42)
    assert (len(whole["rule"]), report["mass"], report["report"]) == (203, 690, None)
    assert min(record["mass"] for record in report["rule"]) >= 5

    def key(row):
        return row[11], (row[8], int(row[10]) >= 1, int(row[10]) >= 4), row[15] == "+"

    assert atr(path, f"{options} --public A12 --out few")["report"]
    beta = json.loads(Path("few-PRIVATE/PRIVATE-audit.json").read_text())["beta"]
    least = beta_by_counting(path, key)
    assert least == pytest.approx(0.5907, abs=1e-4)
    assert least <= beta < least + 0.04


def test_the_adult_table(atr, tables):
    path = tables / "adult.data"
    options = "--public sex,race --private marital-status --decision income --fidelity 0.9"
    report = atr(path, f"--columns {ADULT} {options} --out out")
    expected = beta_by_counting(path, lambda row: (row[8] + row[9], row[5], row[14] == ">50K"))
    audit = json.loads(Path("out-PRIVATE/PRIVATE-audit.json").read_text())
    assert expected == pytest.approx(0.7573, abs=1e-4)
    assert expected <= audit["beta"] < expected + 0.04
    assert report["report"]["records"] < len(audit["rule"])
    assert not re.search(r"\.\d{3}", Path("out/report.json").read_text())
    assert report["best_attack"]["recovered"] < 0.1
    assert audit["mass"] == 32_561
    assert audit["fairness"]["parity"][0]["rates"] == pytest.approx([1179 / 10771, 6662 / 21790])


def test_dates_saved_as_serial_numbers_do_not_pass_for_dates(atr):
    table, line = ages(range(43000, 43120)), "--private age --decision approved --fidelity 0.6"
    assert "format them as dates" in atr(table, line)["said"]
    assert "format them as dates" not in atr(ages(range(120)), line)["said"]
    with pytest.raises(FedmetaError, match="holds numbers, but --edges gives dates"):
        atr(table, f"{line} --edges age=2017-11-01")
