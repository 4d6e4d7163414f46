import json
import os
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image
from typer.main import get_command

from fedmeta.cli.commands import app
from fedmeta.core.errors import FedmetaError
from fedmeta.privacy import BudgetError, Ledger

CLI = get_command(app)  # Typer's own runner builds it again for each call
TABLE = """\
age,city,pay,kids
23,Oslo,>50K,0
31,oslo,<=50K,1
?,Bergen,>50K,3+
45.5,,>50K,1
250,[red]Moss,<=50K,2
"""
SHARP = ("--epsilon", "1e12")
AGE = ("--column", "age", "--bounds", "0,100")


def privacy(*arguments):
    result = CliRunner().invoke(CLI, ["privacy", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def ask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "people.csv").write_text(TABLE)
    privacy("init", "budget", "--epsilon", "1e14", "--delta", "1e-5")

    def ask(query, *arguments, table="people.csv"):
        return privacy(query, table, "--ledger", "budget", *arguments)

    return ask


@pytest.fixture
def value(ask):
    return lambda *words, **table: json.loads(ask(*words, *SHARP, "--json", **table))["value"]


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        (["age>=31"], 3),
        (["age < 31"], 1),
        (["age=45.50"], 1),
        (["age!=23"], 3),
        (["city=OSLO"], 2),
        (["city!=Oslo"], 2),
        (["city=Paris"], 0),
        (["pay=<=50K"], 2),
        (["pay=>50K", "age>30"], 1),
        (['"kids"="1"'], 2),
        (["city='Oslo'"], 2),
        (["city=\u201cOslo\u201d"], 2),
        (["age=?"], 1),
        (["city!=?"], 4),
        (['city="0<=X<200"'], 0),
    ],
)
def test_a_count_takes_conditions_that_missing_cells_meet_only_by_name(value, conditions, expected):
    assert value("count", *(f"--where={each}" for each in conditions)) == expected


EVENTS = """day,at,slashed,flag,bit,letter
2013-12-31,2014-01-01 08:15,13/01/2014,TRUE,1.0,Y
2014-01-01,2014-01-01 23:59:30,01/02/2014,False,0.0,N
2 Mar 2014,2014-01-02 00:00,?,1,1.0,T
"""


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("day>=2014-01-01", 2),
        ("day<2014-01-01", 1),
        ("day=2014-03-02", 1),
        ("at<=2014-01-01", 2),
        ("at=2014-01-01", 2),
        ("at>2014-01-01 08:15", 2),
        ("slashed>2014-01-20", 1),
        ("slashed!=2014-01-13", 1),
        *((f"{name}={yes}", 2) for name in ("flag", "bit") for yes in ("true", "Yes", "1")),
        ("flag=no", 1),
        ("flag>0", 2),
        ("letter=true", 2),
        ('letter="true"', 0),
    ],
)
def test_dates_and_truths_are_matched_by_their_meaning(value, tmp_path, condition, expected):
    (tmp_path / "e.csv").write_text(EVENTS)
    assert value("count", "--where", condition, "--dates=day-first", table="e.csv") == expected


def test_one_odd_cell_moves_a_count_of_truths_by_one(value, tmp_path):
    for last, expected in (("1.0", 4), ("refused", 3), ("no", 3)):
        (tmp_path / "f.csv").write_text(f"a,c\n{'x,1.0 ' * 3}x,0.0 x,{last}".replace(" ", "\n"))
        assert value("count", "--where=c=true", table="f.csv") == expected


def test_no_row_decides_how_the_others_dates_are_read(value, tmp_path):
    (tmp_path / "e.csv").write_text(EVENTS)
    for condition in ("slashed>2014-01-20", "slashed=2014-01-13"):
        with pytest.raises(FedmetaError, match="--dates"):
            value("count", "--where", condition, table="e.csv")
    assert value("mean", "--column=flag", "--bounds=0,1", table="e.csv") == pytest.approx(2 / 3)


@pytest.mark.parametrize("command", ["privacy mean", "release histogram"])
def test_one_decimal_comma_is_refused_before_any_charge(ask, value, tmp_path, command):
    rows = "site,level\n" + "a,1.234\n" * 5
    Path("points.csv").write_text(rows + "a,1.234\n")
    Path("comma.csv").write_text(rows + 'a,"1,5"\n')
    level = ["--column=level", "--bounds=0,10"]
    asked = level if command == "privacy mean" else ["--column=level=0,10", "--out=model"]
    line = [*command.split(), "comma.csv", *asked, "--epsilon=1", "--ledger=budget"]
    with pytest.raises(FedmetaError, match=r"row 7.*--decimal"):
        CliRunner().invoke(CLI, line, catch_exceptions=False)
    assert Ledger("budget").entries() == []
    assert value("mean", *level, table="points.csv") == pytest.approx(1.234)


def test_years_of_two_digits_are_counted_once_their_century_is_given(value):
    rows = "".join(f"{n},15/06/{40 + n % 60}\n" for n in range(600))
    Path("born.csv").write_text(f"id,born\n{rows}")
    asked = ("count", "--where=born<1970-01-01", "--dates=day-first")
    with pytest.raises(FedmetaError, match=r"row 2.*--century"):
        value(*asked, table="born.csv")
    assert value(*asked, "--century=1900", table="born.csv") == 300


def test_the_region_na_is_counted_and_any_doubt_about_it_is_refused(value):
    Path("people.csv").write_text("region,spend\nNA,5\nEU,NA\nNA,7\nAPAC,1\n,2\n")
    assert value("count", "--where=region=NA") == 2
    assert value("histogram", "--column=region", "--categories=NA,EU") == [2, 1, 2]
    assert value("count", "--where=spend=?") == 1
    for test, as_text, as_missing in (("region=?", 1, 3), ("region!=EU", 3, 1)):
        with pytest.raises(FedmetaError, match=r"row 2.*--missing"):
            value("count", "--where", test)
        assert value("count", "--where", test, "--missing=?") == as_text
        assert value("count", "--where", test, "--missing=NA") == as_missing


def test_a_mean_with_a_fill_says_what_its_margin_leaves_out(ask, tmp_path):
    (tmp_path / "whole.csv").write_text(TABLE.replace("?,", "50,").replace("250", "100"))
    line = ["privacy", "mean", "--ledger=budget", *AGE, "--epsilon=1e6", "--fill=50"]
    holed, whole = (CliRunner().invoke(CLI, [*line, name]) for name in ("people.csv", "whole.csv"))
    assert "values lie outside" in holed.stderr
    assert not re.search(r"\d", holed.stderr)
    assert not whole.stderr
    assert "towards 50, by up to 0.5" in holed.stdout
    assert holed.stdout.splitlines()[1:-1] == whole.stdout.splitlines()[1:-1]


def test_empty_cells_do_not_pull_a_mean_to_the_middle_of_its_bounds(ask, tmp_path):
    rows = "".join(f"{n},{50_000 if n % 10 else ''}\n" for n in range(10_000))
    (tmp_path / "pay.csv").write_text(f"id,salary\n{rows}")
    asked = ("--column=salary", "--bounds=0,1000000", "--epsilon=1", "--json")
    answer = json.loads(ask("mean", *asked, table="pay.csv"))
    assert answer["margin"] == pytest.approx(4.113e6 / 9000, rel=0.01)
    assert abs(answer["value"] - 50_000) < 5 * answer["margin"]
    assert Ledger("budget").balance().spent_epsilon == 1


def test_a_missing_cell_is_left_out_unless_it_has_a_fill(value):
    assert value("mean", *AGE) == pytest.approx((23 + 31 + 45.5 + 100) / 4)
    assert value("mean", *AGE, "--fill", "0") == pytest.approx((23 + 31 + 45.5 + 100) / 5)
    assert value("median", *AGE) == 31
    assert value("median", *AGE, "--fill", "50") == 45.5
    assert value(
        "maximum", "--column", "age", "--bounds", "-1000,1000", "--mechanism", "laplace"
    ) == pytest.approx(250)


def test_histograms_end_with_a_bin_for_the_rest(value):
    assert value("histogram", "--column", "age", "--edges", "25,31,100") == [1, 3, 1]
    assert value("histogram", "--column", "city", "--categories", "Oslo,Paris") == [2, 0, 3]
    assert value("histogram", "--column", "kids", "--categories", "0,1,3+") == [1, 2, 1, 1]
    assert value("histogram", "--column", "age", "--categories", "23.0,31") == [1, 1, 3]


def test_the_output_has_one_form_whether_or_not_a_cell_is_missing(ask, tmp_path):
    (tmp_path / "full.csv").write_text(TABLE.replace("?", "77"))
    one, other = (
        re.sub(r"\d[\d,.]*", "0", ask("mean", *AGE, "--epsilon", "0.1", table=name))
        for name in ("people.csv", "full.csv")
    )
    assert one == other
    for words in ("are left out", "says little", "published gamma"):
        assert words in one


@pytest.mark.parametrize(("query", "fill"), [("mean", 50), ("median", 50), ("maximum", 0)])
def test_an_answer_of_format_1_is_repeated_with_the_fill_that_it_had(ask, query, fill):
    shutil.copy(Path(__file__).with_name("answers_format_1.json"), "budget")
    Path("three.csv").write_text("age,city\n23,Oslo\n?,Oslo\n31,Moss\n")
    shown = ask(query, *AGE, "--epsilon=100", "--key", query, table="three.csv")
    assert f"count as {fill}\n" in shown
    assert "Nothing was spent" in shown


def test_a_ledger_is_for_its_owner_alone_whatever_the_umask(ask, tmp_path):
    (tmp_path / "budget").chmod(0o644)
    before = os.umask(0)
    try:
        privacy("init", "new", "--epsilon=1")
        ask("mean", *AGE, *SHARP)
    finally:
        os.umask(before)
    written = [path for path in tmp_path.iterdir() if path.name != "people.csv"]
    assert {path.stat().st_mode & 0o777 for path in written} == {0o600}


@pytest.mark.parametrize("cells", ["1 2 3 4 5", '1 "" 3 "" 5', '"" 2 3 4 ""', "1   4 5"])
def test_empty_cells_of_a_single_column_do_not_change_the_rows(ask, tmp_path, cells):
    (tmp_path / "one.csv").write_text(f"age {cells} ".replace(" ", "\n"))
    answer = json.loads(ask("mean", *AGE, *SHARP, "--fill=0", "--json", table="one.csv"))
    assert (answer["rows"], answer["sensitivity"]) == (5, 20)


def test_a_blank_row_that_only_the_last_value_makes_a_person_is_refused(ask, tmp_path):
    """Emptying that one value would end the table two rows earlier."""
    (tmp_path / "one.csv").write_text("age\n1\n2\n3\n\n5\n")
    with pytest.raises(FedmetaError, match="Row 5 is blank"):
        ask("mean", *AGE, *SHARP, table="one.csv")


def test_wanted_values_are_normalised_as_cells_are(value, tmp_path):
    (tmp_path / "people.csv").write_text("city,n\nZürich,4\nSan José,1\nZürich,2\n")
    assert value("count", "--where", "city=Zu\u0308rich") == 2
    wanted = "'Zu\u0308rich',San\xa0José"
    assert value("histogram", "--column", "city", "--categories", wanted) == [2, 1, 0]


def test_a_full_stop_or_wide_letters_do_not_hide_a_value(value):
    Path("people.csv").write_text("city,n\nRom,4\nRom.,1\n\uff32\uff4f\uff4d,2\nOslo,9\n")
    assert value("count", "--where=city=Rom") == 3
    assert value("count", '--where=city="Rom."') == 1
    assert value("histogram", "--column=city", "--categories=Rom.,Rom") == [1, 2, 1]


def test_a_borrowed_decimal_mark_is_noted_on_standard_error(ask, tmp_path):
    (tmp_path / "de.csv").write_text("age;h\n1.234;0,5\n2.345;0,7\n")
    result = CliRunner().invoke(CLI, ["privacy", "mean", "de.csv", *AGE, *SHARP, "--ledger=budget"])
    assert "as 1234" in result.stderr
    assert "as 1234" not in result.stdout


def test_a_table_saved_another_way_gives_the_same_answer(value, tmp_path):
    body = TABLE.partition("\n")[2].replace(",", ";").replace(".", ",")
    (tmp_path / "other.csv").write_text(body, encoding="utf-16")
    other = value("mean", *AGE, "--columns", "age,city,pay,kids", table="other.csv")
    assert other == pytest.approx(value("mean", *AGE))


def test_a_floating_point_sampler_says_that_it_is_not_hardened(ask):
    assert "not hardened" in ask("median", *AGE, *SHARP, "--mechanism", "smooth")
    assert "not hardened" not in ask("median", *AGE, *SHARP)


def test_text_stays_text(ask):
    shown = ask("histogram", "--column", "city", "--categories", "[red]Moss,a\x1b[2Jb", *SHARP)
    assert "[red]Moss" in shown
    ask("count", "--where", "city=\x1b[2J", "--key", "\x1b[2J", *SHARP)
    assert "\x1b" not in shown + privacy("ledger", "budget")


def test_a_key_repeats_only_the_same_question(ask):
    asked = ("mean", *AGE, "--epsilon", "20", "--key", "k")
    first, again = (json.loads(ask(*asked, "--json")) for _ in range(2))
    assert again == first | {"repeated": True} != first
    assert "Nothing was spent" in ask(*asked)
    for change in (
        ["--bounds", "0,99", "--fill", "50"],
        ["--fill", "1"],
        ["--mechanism", "staircase"],
    ):
        with pytest.raises(FedmetaError, match="another question"):
            ask(*asked, *change)
    shown = json.loads(privacy("ledger", "budget", "--json"))
    assert [each["answer"]["value"] for each in shown["entries"]] == [first["value"]]
    assert shown["balance"]["spent_epsilon"] == 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mean", *AGE, "--epsilon", "nan"], "epsilon must"),
        (["mean", *AGE, "--epsilon", "1e15"], "Nothing was spent"),
        (["mean", *AGE, "--bounds", "9,1"], "bounds must"),
        (["mean", *AGE, "--bounds", "0,inf"], "upper bound"),
        (["mean", *AGE, "--bounds", "0-100"], "takes numbers"),
        (["mean", *AGE, "--fill", "nan"], "--fill"),
        (["mean", *AGE, "--column", "city"], "row 2, column 'city'"),
        (["mean", *AGE, "--column", "height"], "no column"),
        (["mean", *AGE, "--mechanism", "gaussian"], "needs a delta"),
        (["mean", *AGE, "--mechanism", "gaussian", "--delta", "0.1"], "Nothing was spent"),
        (["mean", *AGE, "--ledger", "typo"], "no ledger"),
        (["count", "--where", "age"], "Cannot read"),
        (["count", "--where", "city==Oslo"], "further = sign"),
        (["count", "--where", "city=Oslo and age>=65"], "its own --where"),
        (["count", "--where", 'city="Oslo" and pay="low"'], "its own --where"),
        (["count", "--where", 'city="Oslo" or "Moss"'], "enclose one value"),
        (["count", "--where", "city=#N/A"], "for missing"),
        (["count", "--where", "city=NA", "--missing", "NA"], "for missing"),
        (["count", "--where", "age=NA"], "holds numbers.*'age=\\?'"),
        (["count", "--where", "age<01.01.70"], "--century"),
        (["count", "--where", 'city=""'], "for missing"),
        (["histogram", "--column", "city", "--categories", "Oslo,?"], "for missing"),
        (["count", "--where", "age>old"], "needs a number"),
        (["count", "--where", "age=old"], "holds numbers"),
        (["count", "--where", "kids=1"], "row 4, column 'kids'.*quotes"),
        (["histogram", "--column", "age"], "never taken from data"),
        (["histogram", "--column", "age", "--edges", "3,2"], "rise"),
        (["histogram", "--column", "city", "--categories", "Oslo,OSLO"], "once"),
        (["histogram", "--column", "city", "--categories", "Oslo,"], "empty name"),
    ],
)
def test_bad_input_is_named_and_spends_nothing(ask, arguments, message):
    with pytest.raises(FedmetaError, match=message):
        ask(arguments[0], "--epsilon", "1", *arguments[1:])
    assert Ledger("budget").entries() == []


def test_the_real_command_spends_and_then_refuses(ask, command):
    privacy("init", "small", "--epsilon", "0.3")
    line = ["count", "people.csv", "--where", "age>30", "--ledger", "small", "--epsilon"]
    assert "Budget left: epsilon 0.2 of 0.3" in privacy(*line, "0.1")
    assert "Budget left: epsilon 0.0 of 0.3" in command("privacy", *line, "0.2").stdout
    with pytest.raises(BudgetError):
        privacy(*line, "0.001")


def test_privacy_at_risk_is_priced_both_ways():
    line = ["at-risk", "--epsilon0", "0.5", "--compensation", "5500", "--people", "100"]
    shown = privacy(*line, "--budget", "45000")
    for figure in ("74,434.41", "37,805.86", "67,978.95", "0.1735 to 0.3707", "probability: none"):
        assert figure in shown
    report = json.loads(privacy("at-risk", "--epsilon0", "1", "--epsilon", "0.5", "--json"))
    assert report["at_risk"]["exact_probability"] == pytest.approx(0.1532, abs=1e-4)
    assert "cheapest" not in report


def test_plots_refuse_a_bad_epsilon_and_an_existing_file(tmp_path, content_of):
    with pytest.raises(FedmetaError, match="epsilon must be from"):
        privacy("plot", tmp_path, "--epsilon", "nan")
    (mine := tmp_path / "privacy-collusion.png").write_bytes(b"mine")
    with pytest.raises(FedmetaError, match="never overwritten"):
        privacy("plot", tmp_path)
    assert content_of(tmp_path) == {mine: b"mine"}


@pytest.mark.slow
@pytest.mark.usefixtures("rendered")
def test_plots_are_drawn_and_never_overwritten(tmp_path, content_of):
    paths = privacy("plot", tmp_path).splitlines()
    assert len(paths) == 3
    for path in paths:
        with Image.open(path) as image:
            assert "figure 5." in image.info["Description"]
    before = content_of(tmp_path)
    with pytest.raises(FedmetaError, match="never overwritten"):
        privacy("plot", tmp_path)
    assert content_of(tmp_path) == before
    assert len(before) == 3


def test_adult_has_its_known_figures(value, real_data):
    if not (adult := real_data / "tables" / "adult.data").exists():
        pytest.skip("no copy of the Adult table")
    names = ("--columns", "age,work,c,d,e,f,g,h,i,j,k,l,m,n,income")
    assert value("count", "--where", "income=>50K", *names, table=adult) == 7841
    assert value("median", *AGE, *names, table=adult) == 37
