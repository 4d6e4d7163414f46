from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedmeta
from fedmeta.config.compose import compose_run
from fedmeta.core.errors import FedmetaError
from fedmeta.core.plugins import Plugin, PluginConfig
from fedmeta.core.progress import Progress
from fedmeta.data.forms import Form
from fedmeta.data.sets.custom import CustomData
from fedmeta.experiment.data import new_data

EXAMPLE = f"data={Path(__file__).parents[3] / 'examples' / 'my_data.py'}:Stripes"
TEMPLATE = """import numpy as np
from PIL import Image
from fedmeta.extend import DataSet

class Mine(DataSet):
    def classes(self):
        path = __file__.replace("mine.py", "cat.png")
        cat = np.asarray(Image.open(path))
        return {}
"""


@pytest.fixture
def read(tmp_path, photo):
    photo("cat").save(tmp_path / "cat.png")

    def read(classes):
        (tmp_path / "mine.py").write_text(TEMPLATE.format(classes) + f"# {tmp_path}")
        plugin = Plugin.find("data", PluginConfig(_target_="mine.py:Mine"), tmp_path)
        return CustomData(plugin).classes(Form(20, 3, drawings=False))

    return read


def test_paths_pictures_and_arrays_give_the_same_image(read, photo):
    kinds = "path, Image.open(path), cat, cat / 255, cat.astype(int), cat.transpose(2, 0, 1)"
    classes = read(f"{{7: iter([{kinds}]), 'grey': cat[None, :, :, :1]}}")
    assert list(classes) == ["7", "grey"]
    assert np.array_equal(classes["7"], [photo("cat")] * 6)
    assert np.array_equal(classes["grey"][0], np.asarray(photo("cat"))[..., [0, 0, 0]])


def test_a_tensor_names_the_class_of_its_value(read):
    classes = read("{label: [cat] for label in __import__('torch').tensor([3, 10, 3])}")
    assert {name: len(images) for name, images in classes.items()} == {"10": 1, "3": 2}


@pytest.mark.parametrize(
    ("classes", "cause"),
    [
        ("[cat]", "must return a dict"),
        ("{'a': path}", "class a must be a list of images"),
        ("{'a': []}", "class a has no images"),
        ("{1: [cat], '1': [cat]}", "given twice"),
        ("{'a': [cat, cat - 128.0]}", "image 1 of Mine's class a: its values run from -"),
        ("{'a': [cat * np.nan]}", "not finite"),
        ("{'a': [cat.ravel()]}", r"its shape is \(1200,\)"),
        ("{'a': [None]}", "not a path, a PIL image or an array"),
        ("{'a': [path + '.gone']}", r"cat\.png\.gone: No such file"),
        ("1 / 0", r"mine\.py, line 9: ZeroDivisionError"),
    ],
)
def test_what_cannot_be_used_is_named(read, classes, cause):
    with pytest.raises(FedmetaError, match=cause):
        read(classes)


@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_the_example_runs_in_colour_and_its_checkpoint_classifies_photos(run, tmp_path):
    settings = [EXAMPLE, "data.args.kinds=40", "data.image_size=20", "task.shots=5"]
    config = compose_run(settings).config
    config, data = new_data(config, Plugin.find("data", config.data), Progress())
    images = data.images
    assert (config.data.name, len(images.characters), images.shape) == ("custom", 40, (20, 20, 3))
    result = run(*settings, "engine=auto", "pretrain.rounds=1", "attack.episodes=2")
    assert result.summary["parameters"] == 3 * 9 * 64 + 3 * 9 * 64**2 + 4 * 128 + 5 * 256 + 5

    for label, photos in enumerate(data.split_for(config).meta_test[:3]):
        for n, folder in enumerate(["examples"] * 5 + ["new"] * 5):
            (tmp_path / folder / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(photos[n]).resize((50, 50)).save(tmp_path / folder / f"{label}/{n}.jpg")
    files = result.folder / "checkpoints/clean.safetensors", tmp_path / "examples", tmp_path / "new"
    predictions = fedmeta.classify(*files, steps=10, cache=False, quiet=True)
    assert np.mean([each.label == each.image.parent.name for each in predictions]) > 0.7
