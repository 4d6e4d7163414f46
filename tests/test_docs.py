import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS]


def test_the_page_of_settings_is_what_the_source_declares():
    code = "from scripts.settings_page import PAGE, page; assert PAGE.read_text('utf-8') == page()"
    checked = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert not checked.returncode, f"Run `python -m scripts.settings_page`.\n{checked.stderr}"


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_source_files_exist(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchors(target).count(anchor) == 1, f"{path}#{anchor}"
    for name in re.findall(r"`((?:\w+/)+\w+\.py)`", text):
        is_example = name.endswith("shortest.py")
        assert is_example or (ROOT / name).exists() or any((ROOT / "fedmeta").rglob(name)), name


def test_pages_that_messages_and_comments_name_exist():
    for folder in ("fedmeta", "conf", "examples", "scripts", "server", "clients"):
        for file in (ROOT / folder).rglob("*"):
            if file.suffix in (".py", ".yaml", ".md", ".toml"):
                for name in re.findall(r"docs/[\w-]+\.md", file.read_text("utf-8")):
                    assert (ROOT / name).exists(), f"{file} names {name}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text("utf-8"))
    assert sorted(listed) == [page.name for page in DOCS]


def test_every_picture_is_shown_on_a_page():
    text = "".join(page.read_text("utf-8") for page in DOCS)
    shown = set(re.findall(r"!\[.*?\]\((.*?)\)", text))
    assert shown == {picture.name for picture in (ROOT / "docs").glob("*.png")}


def test_each_generated_table_has_one_place_in_the_docs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    tables = runpy.run_path(str(ROOT / "scripts" / "tables.py"))["TABLES"]
    text = "".join(page.read_text("utf-8") for page in DOCS)
    places = re.findall(r"<!-- table (\w+) -->", text)
    assert sorted(places) == sorted(table.__name__ for table in tables)
