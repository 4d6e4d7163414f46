import base64
import io
import re
import shlex
import shutil
from pathlib import Path

import pytest
from matplotlib.legend import Legend
from PIL import Image
from playwright.sync_api import sync_playwright

import fedmeta
from fedmeta.config.compose import restore
from fedmeta.config.schema import Config
from fedmeta.reports import figures
from fedmeta.reports.public.page import write_public
from fedmeta.reports.report import write_deployment_report
from fedmeta.storage.folder import RunFolder
from fedmeta.storage.manifest import Manifest

PRIVATE = Path(__file__).parents[1] / "storage" / "private"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.mark.slow
@pytest.mark.usefixtures("rendered")
def test_the_page_stands_alone_and_shows_the_results(browser, finished, cli, tmp_path):
    folder = shutil.copytree(finished.folder, tmp_path / "run")
    assert cli("report", folder).returncode == 0
    assert_each_has_a_pdf([folder / "figure.png", *folder.glob("figures/*.png")])
    alone = tmp_path / "report.html"
    shutil.copy(folder / "report.html", alone)
    page, requests = browser.new_page(viewport={"width": 400, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(alone.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 3
    for source in page.evaluate("[...document.images].map(i => i.src)"):
        picture = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))
        assert picture.info["Description"] == "Data: generated glyphs, not Omniglot"

    for shown, row in zip(page.locator(".results tbody tr").all(), finished.results, strict=True):
        cells = [text.split()[0] for text in shown.locator("td").all_inner_texts()]
        assert cells[:2] == [row["model"], row["adapter"]]
        assert float(cells[2]) == pytest.approx(100 * row["accuracy"], abs=0.05)
        assert float(cells[5]) == pytest.approx(100 * row["backdoor_heldout"], abs=0.05)


@pytest.mark.slow
def test_a_deployments_page_shows_a_clients_words_as_text(browser, tmp_path):
    folder, words = RunFolder(tmp_path), "<script>document.title = 'ran'</script><b>" + "x" * 200
    folder.write_metrics(
        [{"round": 1, "stage": "pretrain", "clients": [0], "rejected": {1: words}}]
    )
    clients = [
        {"client": 0, "shared": {"accuracy": 0.5}, "fault": None},
        {"client": 1, "shared": {}, "fault": words},
    ]
    summary = {"parameters": 1, "weights_sha256": "0" * 64, "clients": clients}
    write_deployment_report(folder, Manifest.new(Config(), "", ""), Config(), summary)
    page = browser.new_page(viewport={"width": 400, "height": 800})
    page.goto(folder.report.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert page.locator("#clients td").all_inner_texts() == [
        *("0", "1", "0", "50.0", "not shared", "received"),
        *("1", "0", "1", "not shared", "not shared", f"not confirmed: {words}"),
    ]
    assert page.locator("#incidents td").all_inner_texts() == ["1", "1", words]


@pytest.mark.usefixtures("rendered")
@pytest.mark.slow
def test_the_public_pages_stand_alone_and_show_a_sites_name_as_text(browser, tmp_path):
    folder = RunFolder(shutil.copytree(PRIVATE, tmp_path / "run"))
    config, words = restore(folder.manifest().config), "<script>document.title = 'ran'</script>"
    config.reporting.sites = [words, "$a^$"]
    record = folder.reporting()
    rows = [
        record["clients"][0] | {"examples": 1 + n, "sent": 7, "admitted": n * n % 7}
        for n in range(1000)  # enough for the transparency report to pass its audit
    ]
    folder.write_reporting(record | {"clients": rows})
    write_public(folder, config)
    page = browser.new_page(viewport={"width": 400, "height": 800})
    page.goto(shutil.move(folder.public, tmp_path / "site").joinpath("index.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True]
    assert "together have ε = 9, δ = 1e-05" in page.locator("#guarantee").inner_text()
    assert page.locator("#at-risk tbody tr").count() == 4
    page.goto((folder.decisions / "report.html").as_uri())
    assert words in page.locator("body").inner_text()
    assert page.title() != "ran"


@pytest.mark.slow
@pytest.mark.usefixtures("rendered")
def test_the_studys_page_has_the_thesiss_six_figures(browser, study, cli, tmp_path):
    folder, page = shutil.copytree(study.folder, tmp_path / "study"), browser.new_page()
    assert cli("report", folder).returncode == 0
    page.goto((folder / "report.html").as_uri())
    titles = page.locator("h2").all_inner_texts() + page.evaluate(
        "[...document.images].map(i => i.alt)"
    )
    assert sorted(re.findall(r"figure (3\.\d)", " ".join(titles))) == [
        f"3.{n}" for n in range(1, 7)
    ]
    assert page.evaluate("[...document.images].every(i => i.naturalWidth > 0)")
    pictures = list(folder.glob("figures/*.png"))
    assert len(pictures) == 10  # with the adapters of three cases
    assert_each_has_a_pdf(pictures)


def test_no_line_of_the_rounds_crosses_their_legend(finished, monkeypatch):
    monkeypatch.setattr(figures, "picture", lambda figure, _: figure)
    folder = RunFolder(finished.folder)
    figure = figures.curves({"b": folder.metrics()}, restore(folder.manifest().config))
    figure.draw_without_rendering()
    (legend,), (panel,) = figure.findobj(Legend), figure.axes
    assert "attack" in [text.get_text() for text in legend.get_texts()]
    assert not legend.get_window_extent().overlaps(panel.bbox)


def assert_each_has_a_pdf(pictures):
    assert pictures
    for picture in pictures:
        pdf = picture.with_suffix(".pdf").read_bytes()
        assert pdf.startswith(b"%PDF-")
        assert b"/Type /Font" in pdf


@pytest.mark.slow
@pytest.mark.usefixtures("rendered")
def test_the_pages_command_reproduces_the_run_and_text_stays_text(browser, run, tmp_path):
    text = "<img src=x> $a^$ [b] & c"
    result = run("seed=4", "data=auto", f"out={tmp_path / text}", drawn=True)
    page = browser.new_page()
    page.goto(result.report.as_uri())
    assert text in page.locator("details").text_content()
    assert page.locator("img").count() == 3

    program, verb, *overrides = shlex.split(page.locator("#command").inner_text())
    assert (program, verb) == ("fedmeta", "run")
    assert "data=glyphs" in overrides
    assert fedmeta.run([*overrides, f"out={tmp_path / 'again'}"]).summary == result.summary
