"""docs/tutorial.md, followed at smoke size in a folder outside the checkout."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SMALL = "data=glyphs pretrain.rounds=2 attack.episodes=1 eval.episodes=2 eval.curve_episodes=1"
SMALL += " eval.sanitize.steps=2 eval.args.Distil.steps=2 eval.queries=2 attack.inner_steps=2"


def blocks(language):
    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page)


def test_the_page_shows_the_example_files_and_only_public_names():
    (sanitizer, trigger, _), (settings,) = blocks("python"), blocks("yaml")
    assert f"{sanitizer}\n\n{trigger}" == (ROOT / "examples" / "paper" / "mine.py").read_text()
    assert settings == (ROOT / "examples" / "paper" / "paper.yaml").read_text()
    assert len([line for line in sanitizer.splitlines() if line]) <= 30
    assert len(trigger.splitlines()) <= 10
    imported = re.findall(r"(?:from|import) (fedmeta[\w.]*)", "".join(blocks("python")))
    assert set(imported) == {"fedmeta", "fedmeta.extend"}


@pytest.mark.slow
def test_the_tutorial_ends_in_a_table_that_compiles(command, tmp_path, monkeypatch, capsys):
    (sanitizer, trigger, analysis), (settings,) = blocks("python"), blocks("yaml")
    (tmp_path / "mine.py").write_text(f"{sanitizer}\n\n{trigger}")
    (tmp_path / "paper.yaml").write_text(settings)
    for line in "".join(blocks("sh")).splitlines():
        _, *arguments = shlex.split(line, comments=True)
        done = command(
            *arguments, *(SMALL.split() if arguments[0] == "run" else ["eval.episodes=1"])
        )
        assert done.returncode == 0, done.stderr
    exports = tmp_path / "sweep" / "comparison"
    table = (exports / "adapters.tex").read_text()
    assert re.search(
        r"(?m)^Distil( & [\d.]+ \$\\pm\$ [\d.]+ & [\d.]+ \$\\pm\$ [\d.]+ & .*){2}", table
    )
    assert "trigger=Stripes" in table

    monkeypatch.chdir(tmp_path)
    exec(analysis, {})
    assert "Distil" in capsys.readouterr().out

    figures = list(exports.glob("*.pdf"))
    assert figures
    for figure in figures:
        content = figure.read_bytes()
        assert b"/Type3" not in content
        assert re.search(rb"/MediaBox \[ 0 0 216 ", content)
    if not shutil.which("pdflatex"):
        pytest.skip("the table is made, but pdflatex is not here to compile it")
    (tmp_path / "paper.tex").write_text(*blocks("latex"))
    line = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper"]
    compiled = subprocess.run(line, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stdout
    assert "Overfull" not in compiled.stdout
