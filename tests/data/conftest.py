import json
import zlib
from contextlib import suppress
from copy import deepcopy
from functools import reduce

import numpy as np
import pytest
from PIL import Image

from fedmeta.config.checks import check
from fedmeta.config.compose import compose_run
from fedmeta.config.schema import GROUPS
from fedmeta.core.plugins import Plugin
from fedmeta.core.progress import Progress
from fedmeta.experiment.data import new_data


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
def config_of():
    """Apply plain `key=value` overrides to the defaults, in a hundredth of Hydra's time."""
    defaults = compose_run([]).config

    def config_of(*overrides):
        config = deepcopy(defaults)
        for key, value in (each.split("=", 1) for each in overrides):
            *sections, name = [key, "name"] if key in GROUPS else key.split(".")
            section = reduce(getattr, sections, config)
            assert hasattr(section, name), key
            with suppress(ValueError):
                value = json.loads(value)
            setattr(section, name, value)
        check(config)
        return config

    return config_of


@pytest.fixture(scope="session")
def prepare(config_of):
    """Return the settled config, the images and the split, for two clients and two ways."""

    def prepare(*overrides, small=("federation.clients=2", "task.ways=2", "task.shots=1")):
        config = config_of(*small, *overrides)
        config, data = new_data(config, Plugin.find("data", config.data), Progress())
        return config, data.images, data.split_for(config)

    return prepare
