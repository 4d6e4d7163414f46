"""`fedmeta release` for private models: what is charged, what is published, and what is not."""

import json
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from playwright.sync_api import sync_playwright
from typer.main import get_command

from fedmeta import release
from fedmeta.cli.commands import app
from fedmeta.core.errors import FedmetaError
from fedmeta.privacy import Ledger
from fedmeta.release.models import figures, pages

CLI = get_command(app)  # Typer's own runner builds it again for each call
NAME = "<img src=x onerror=document.title=1> $a^$"
WITHHELD = "out/private/WITHHELD-model.json"
AGES = np.arange(20, 80)
TABLE = f"age;{NAME};pay;ill;town\n" + "".join(
    f"{age};{age % 7},5;{2 * age + 10};{'yes' if age > 50 else 'no'};Oslo\n" for age in AGES
)
AGE, ODD, DELTA = "age=0,100", f"{NAME}=0,10", ("--delta", "1e-5")
LINE = ("regression", "--feature", AGE, "--target", "pay=0,200", "--model", "linear")
COMMANDS = {
    "regression": (*LINE, "--feature", ODD),
    "histogram": ("histogram", "--column", AGE),
    "density": ("density", "--column", AGE, "--column", ODD, *DELTA),
    "gp": ("gp", "--feature", AGE, "--feature", ODD, "--target", "pay=0,200", *DELTA),
    "svm": ("svm", "--feature", AGE, "--target", "ill", *DELTA),
}


def invoke(*words):
    result = CliRunner().invoke(CLI, ["release", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("people.csv").write_text(TABLE)
    return Ledger.create("budget", epsilon=1e14, delta=1e-4)


@pytest.fixture
def no_figures(monkeypatch):
    for name in ("model_figure", "risk_figure", "audit_figure"):
        monkeypatch.setattr(figures, name, lambda *_: b"")


def fit(command, *options, table="people.csv", out="out", epsilon=1):
    return invoke(
        command, table, "--ledger", "budget", "--out", out, "--epsilon", epsilon, *options
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_a_release_is_charged_once_and_its_page_follows_from_the_model_alone(ledger, name, request):
    if name == "regression":  # one case compares the figures' bytes too
        request.getfixturevalue("rendered")
    said = fit(*COMMANDS[name])
    (entry,), model = ledger.entries(), release.load("out/public/model.json")
    assert (entry.epsilon, entry.delta) == (1, 1e-5 * ("--delta" in COMMANDS[name]))
    assert entry.answer == model.document()
    assert {path.name for path in Path("out/public").iterdir()} == {"model.json", "index.html"}
    assert Path("out/public/index.html").read_bytes() == pages.public_page(model)
    assert "Do not publish" in Path("out/private/PRIVATE-audit.html").read_text()
    assert stat.S_IMODE(Path("out/private").stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in Path("out/private").iterdir()} == {0o600}
    assert "differentially private for each whole row" in said
    assert "To publish" in said
    assert len(invoke("predict", "out/public/model.json", "people.csv").splitlines()) == 61


@pytest.mark.usefixtures("no_figures")
def test_a_row_with_a_missing_cell_adds_nothing_and_only_the_audit_counts_it(ledger):
    Path("gaps.csv").write_text(f"{TABLE}?;1;0;no;Oslo\n30;1;;no;Oslo\n")
    said = fit(*LINE, table="gaps.csv", epsilon=1e12)
    assert "from 62 rows" in said
    assert "60 of 62 rows" in Path("out/private/PRIVATE-audit.html").read_text()
    header, *lines = invoke("predict", WITHHELD, "gaps.csv").split()
    assert (header, lines.pop(60)) == ("prediction", "?")
    assert list(map(float, lines)) == pytest.approx([*(2 * AGES + 10), 70], abs=1e-3)


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(("upper", "clipped"), [(50, True), (100, False)])
def test_clipping_is_told_on_standard_error_alone(ledger, upper, clipped):
    line = f"histogram people.csv --column age=0,{upper} --epsilon 1 --ledger budget --out out"
    result = CliRunner().invoke(CLI, ["release", *line.split()])
    assert ("outside the bounds" in result.stderr) == clipped
    assert "outside" not in result.stdout


@pytest.mark.usefixtures("no_figures")
def test_a_guarantee_that_stops_no_attack_is_not_marked_to_publish(ledger):
    ledger.path.unlink()
    Ledger.create("budget", epsilon=100, delta=0.5)
    said = fit(*LINE, epsilon=50)
    said += fit("density", "--column", AGE, "--delta", 0.1, out="other")
    assert "To publish" not in said
    assert not list(Path().glob("*/public"))
    assert release.load(WITHHELD).epsilon == 50
    assert "Give --epsilon 10 or less" in said
    assert "Give a --delta well under 0.02" in said


@pytest.mark.usefixtures("no_figures")
def test_an_svm_predicts_the_positive_value_as_1(ledger):
    fit(*COMMANDS["svm"], "--positive", "no", epsilon=1e12)
    predicted = invoke("predict", WITHHELD, "people.csv").split()[1:]
    assert np.mean((np.array(predicted) == "1") == (AGES <= 50)) > 0.95


@pytest.mark.parametrize(
    ("classes", "printed"),
    [((-1, 7), ["-1", "7"]), (("=a\n1", "b, c"), ["'=a 1", '"b, c"'])],
)
def test_an_estimators_own_classes_are_printed_as_safe_cells(ledger, classes, printed):
    svm = release.PrivateSVM(epsilon=1e9, delta=1e-5, bounds_X=(0, 100), classes=classes)
    svm.fit(AGES, np.where(AGES > 50, *classes[::-1])).save("svm.json")
    Path("new.csv").write_text("age\n30\n?\n70\n")
    lines = invoke("predict", "svm.json", "new.csv").splitlines()
    assert lines == ["prediction", printed[0], "?", printed[1]]


@pytest.mark.usefixtures("no_figures")
def test_few_rows_are_said_to_be_too_few(ledger):
    for name, command in COMMANDS.items():
        assert "Too few rows" in fit(*command, out=f"{name}-noisy", epsilon=0.05)
        assert "Too few rows" not in fit(*command, out=name, epsilon=1e6)


@pytest.mark.usefixtures("no_figures")
def test_a_key_gives_the_same_model_again_for_free_and_no_other(ledger):
    fit(*COMMANDS["gp"], "--key", "k", epsilon=1e14)
    assert "Nothing was spent" in fit(*COMMANDS["gp"], "--key", "k", out="again", epsilon=1e14)
    first, second = (
        Path(each).read_text() for each in (WITHHELD, WITHHELD.replace("out", "again"))
    )
    assert json.loads(first) == json.loads(second)
    with pytest.raises(FedmetaError, match="names another release"):
        fit(*COMMANDS["gp"], "--key", "k", "--bandwidth", "3", out="other", epsilon=1e14)
    assert len(ledger.entries()) == 1
    assert not Path("other").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((*LINE, "--feature", "town=0,1"), "is not a number"),
        ((*LINE, "--feature", "height=0,1"), "no column"),
        ((*LINE, "--feature", "AGE=0,1"), "named twice"),
        ((*LINE, "--feature", "pay=0,1"), "named twice"),
        ((*LINE, "--target", "pay"), "never taken from the data"),
        ((*LINE, "--target", "pay=9,1"), "a lower and a higher"),
        ((*LINE, "--model", "tree"), "must be one of"),
        ((*LINE, "--epsilon", "nan"), "epsilon must be"),
        ((*LINE, "--epsilon", "1e15"), "Nothing was spent"),
        ((*LINE, "--ledger", "none"), "no ledger"),
        ((*LINE, "--out", "."), "never overwritten"),
        ((*LINE, "--out", "people.csv"), "never overwritten"),
        ((*LINE, "--out", "a/b/c", "--key", ""), "key must be"),
        (("histogram", "--column", AGE, "--column", ODD), "takes one column"),
        (("density", "--column", AGE, "--delta", "1e-3"), "Nothing was spent"),
        (("density", "--column", AGE, "--bandwidth", "wide"), "takes numbers"),
        (("svm", "--feature", AGE, "--target", "pay", *DELTA), "is not yes/no"),
    ],
)
def test_bad_input_spends_and_writes_nothing(ledger, tmp_path, content_of, words, message):
    before = content_of(tmp_path), set(tmp_path.rglob("*"))
    with pytest.raises(FedmetaError, match=message):
        fit(*words)
    assert (content_of(tmp_path), set(tmp_path.rglob("*"))) == before


def test_the_risk_curve_is_what_randomized_response_reaches():
    truth = np.e / (1 + np.e)
    assert figures.most_found(np.array([0, 1 - truth, 1]), 1, 0) == pytest.approx([0, truth, 1])


@pytest.mark.slow
@pytest.mark.usefixtures("rendered")
def test_the_pages_stand_alone_in_a_browser_and_show_names_as_text(ledger):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    fit(*COMMANDS["regression"])
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_viewport_size({"width": 400, "height": 800})
        for path, images in [("public/index.html", 2), ("private/PRIVATE-audit.html", 1)]:
            page.goto(Path("out", path).absolute().as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= 400
            assert (
                page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [1] * images
            )
            assert NAME in page.locator("body").inner_text()
            assert page.locator("#private").count() == path.startswith("private")
