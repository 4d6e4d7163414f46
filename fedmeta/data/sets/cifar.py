"""Few-shot CIFAR-100: Krizhevsky's images (2009), split as CIFAR-FS (Bertinetto et al., 2019).

The files are pickles. torchvision reads them, and only once their checksums are the published ones.
"""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedmeta.core.errors import ConfigError, DataError, DataUnavailableError
from fedmeta.core.extras import require
from fedmeta.core.files import cache_folder
from fedmeta.core.progress import Progress
from fedmeta.data.download import download
from fedmeta.data.folders import checksum_of
from fedmeta.data.forms import reformed
from fedmeta.data.imageset import ImageSet, cached
from fedmeta.data.sets.base import DataSource, Loaded, local_copy
from fedmeta.data.settings import DataSettings

# fmt: off
TEST = [
    "baby", "bed", "bicycle", "chimpanzee", "fox", "leopard", "man", "pickup_truck", "plain",
    "poppy", "rocket", "rose", "snail", "sweet_pepper", "table", "telephone", "wardrobe", "whale",
    "woman", "worm",
]
VALIDATION = [  # no run tunes on them, so they are left out
    "beaver", "beetle", "butterfly", "camel", "cattle", "crab", "crocodile", "flatfish", "lamp",
    "maple_tree", "motorcycle", "otter", "sea", "shark", "television", "tractor",
]
# fmt: on

_FOLDER = "cifar-100-python"
_ARCHIVE = f"{_FOLDER}.tar.gz"


class Cifar100(DataSource):
    name = "cifar100"
    about = "is CIFAR-100 with its classes split as in CIFAR-FS, and needs the extra `vision`"
    title = "CIFAR-100"
    photographs = True

    def load(self, data: DataSettings, progress: Progress) -> Loaded:
        root = local_copy(data, ["cifar100", "."], locate)
        return reformed(load_cifar(root, progress), data), root


def load_cifar(root: Path | None, progress: Progress) -> ImageSet:
    """Read the copy in `root`, or without one a downloaded copy, through the cache."""
    if root is None:
        return cached("cifar100", lambda: _decode(_download(progress)))
    if (copy := locate(root)) is None:
        raise DataError(f"No CIFAR-100 in {root}. The folder must hold {_FOLDER} or {_ARCHIVE}.")
    files = sorted(copy.iterdir()) if copy.is_dir() else [copy]
    return cached("cifar100-local", partial(_decode, copy), checksum_of(files))


def locate(root: Path) -> Path | None:
    """Return the folder or the archive, which may be `root` itself."""
    candidates = [root / _FOLDER, root / _ARCHIVE, *[root] * (root.name in (_FOLDER, _ARCHIVE))]
    return next((path for path in candidates if path.exists()), None)


def _datasets() -> Any:
    require("torchvision", "vision", "data=cifar100")
    try:
        from torchvision import datasets
    except (ImportError, OSError, RuntimeError) as error:
        raise ConfigError(
            f"data=cifar100 needs torchvision, which fails to load: {error}. Install torch and "
            "torchvision together, from the same index."
        ) from error
    return datasets


def _download(progress: Progress) -> Path:
    datasets, path = _datasets(), cache_folder() / "downloads" / _ARCHIVE
    if not datasets.utils.check_integrity(path, datasets.CIFAR100.tgz_md5):
        try:
            download(datasets.CIFAR100.url, datasets.CIFAR100.tgz_md5, path, progress)
        except DataUnavailableError as error:
            remedy = f"Put {_ARCHIVE} in a folder and name it with data.root=FOLDER."
            raise DataUnavailableError(f"{error} {remedy}") from error
    return path


def _decode(copy: Path) -> ImageSet:
    datasets, home = _datasets(), str(copy.parent)
    damaged = DataError(f"{copy} is damaged, or is not CIFAR-100's Python version. Replace it.")
    with ExitStack() as stack:
        if copy.is_file():
            if not datasets.utils.check_integrity(copy, datasets.CIFAR100.tgz_md5):
                raise damaged
            home = stack.enter_context(tempfile.TemporaryDirectory())
            datasets.utils.extract_archive(copy, home)
        try:
            halves = [datasets.CIFAR100(home, train=train) for train in (True, False)]
        except RuntimeError as error:
            raise damaged from error
    images = np.concatenate([half.data for half in halves])
    labels = np.array([half.classes[target] for half in halves for target in half.targets])
    names = sorted(set(halves[0].classes) - set(VALIDATION))
    classes = [images[labels == name] for name in names]
    return ImageSet(Cifar100.name, names, classes, drawings=False, test=TEST)
