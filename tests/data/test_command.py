import re

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from fedmeta.cli.data import app
from fedmeta.core.errors import RunError
from fedmeta.core.progress import Progress

pytestmark = pytest.mark.usefixtures("rendered")


def data(*arguments):
    return CliRunner().invoke(app, arguments, obj=Progress(), catch_exceptions=False).output


@pytest.mark.slow
def test_it_prints_the_partition_and_overwrites_no_picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.png").write_text("mine")
    said = data("data=glyphs", "data.partition=unequal")
    rows = re.findall(r"^ *\d +(\d+) +([\d,]+) +([\d,]+) +(\w+)", said, re.MULTILINE)
    assert sorted(int(row[0]) for row in rows) == [150, 250, 350, 450]
    for classes, training, heldout, role in rows:
        expected = 15 * int(classes) + 50 * (role == "benign"), 5 * int(classes)
        assert (training, heldout) == tuple(f"{each:,}" for each in expected)
    assert "Meta-test: 418 classes" in said
    assert "Picture: data_2.png" in said
    assert "imbalance 0.5" in Image.open("data_2.png").info["Description"]
    with pytest.raises(RunError, match="never overwritten"):
        data("data=glyphs", "--out", "data.png")
    assert (tmp_path / "data.png").read_text() == "mine"


@pytest.mark.slow
def test_a_large_population_is_summarised(tmp_path):
    settings = ["federation.clients=2000", "federation.per_round=5", f"out={tmp_path / 'new'}"]
    said = data("data=glyphs", *settings)
    assert "1,981 more" in said
    assert re.search(r"1999 +12 +180 +60 +attacker", said)
    assert (tmp_path / "new" / "data.png").exists()


@pytest.mark.slow
def test_the_picture_shows_the_trigger_and_takes_any_name(tmp_path, write_classes):
    write_classes(tmp_path / "set", [f"$\\猫{n}$" for n in range(10)])
    mark = Image.new("RGBA", (20, 20))
    mark.paste((1, 254, 3, 255), (0, 0, 6, 6))
    mark.save(tmp_path / "mark.png")
    settings = [f"data.root={tmp_path / 'set'}", f"attack.trigger={tmp_path / 'mark.png'}"]
    data("data=folder", "federation.clients=2", "task.ways=2", f"out={tmp_path}", *settings)
    picture = np.asarray(Image.open(tmp_path / "data.png"))
    assert (picture[..., :3] == (1, 254, 3)).all(axis=2).sum() >= 36
