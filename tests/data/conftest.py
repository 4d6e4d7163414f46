import zlib

import numpy as np
import pytest
from PIL import Image

from fedmeta.config.compose import compose_run
from fedmeta.experiment.data import load_data, split_of
from fedmeta.plugins import Plugin
from fedmeta.progress import Progress


@pytest.fixture(scope="session")
def photo():
    """A smooth colour picture that follows from its name."""

    def photo(name, size=(20, 20)):
        corners = np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=(3, 3, 3))
        return Image.fromarray(corners.astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)

    return photo


@pytest.fixture(scope="session")
def write_classes(photo):
    def write_classes(root, names, images=4):
        for name in names:
            (root / name).mkdir(parents=True, exist_ok=True)
            for number in range(images):
                photo(f"{name}/{number}").save(root / name / f"{number}.png")
        return root

    return write_classes


@pytest.fixture(scope="session")
def prepare():
    """Return the settled config, the images and the split, for two clients and two ways."""

    def prepare(*overrides, small=("federation.clients=2", "task.ways=2", "task.shots=1")):
        config = compose_run([*small, *overrides]).config
        config, images = load_data(config, Plugin.find("data", config.data), Progress())
        return config, images, split_of(config, images)

    return prepare
