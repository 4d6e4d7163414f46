"""Few-shot CIFAR-100: Krizhevsky's images (2009), split as CIFAR-FS (Bertinetto et al., 2019).

It reads the binary version, since the Python version is pickled.
"""

import tarfile
from functools import partial
from pathlib import Path

import numpy as np

from fedmeta.core.errors import DataError, DataUnavailableError
from fedmeta.core.progress import Progress
from fedmeta.data.download import download, has_md5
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

_FOLDER = "cifar-100-binary"
_ARCHIVE = f"{_FOLDER}.tar.gz"
URL, MD5 = f"https://www.cs.toronto.edu/~kriz/{_ARCHIVE}", "03b5dce01913d631647c71ecec9e9cb8"
IMAGES_PER_CLASS = 600
_FILES = ("train.bin", "test.bin", "fine_label_names.txt")
_RECORD = np.dtype([("superclass", "u1"), ("label", "u1"), ("planes", "u1", (3, 32, 32))])


class Cifar100(DataSource):
    name = "cifar100"
    about = "is CIFAR-100 with its classes split as in CIFAR-FS"
    title = "CIFAR-100"
    photographs = True

    def load(self, data: DataSettings, progress: Progress) -> Loaded:
        root = local_copy(data, ["cifar100", "."], locate)
        try:
            return reformed(load_cifar(root, progress), data), root
        except DataUnavailableError as error:
            remedy = f"Put {_ARCHIVE} in a folder and name it with data.root=FOLDER."
            raise DataUnavailableError(f"{error} {remedy}") from error


def load_cifar(root: Path | None, progress: Progress) -> ImageSet:
    """Read the copy in `root`, or without one a downloaded copy, through the cache."""
    if root is None:
        return cached("cifar100", lambda: _decode(download(URL, MD5, progress)))
    if (copy := locate(root)) is None:
        raise DataError(
            f"No CIFAR-100 in {root}. The folder must hold {_FOLDER} or {_ARCHIVE}, from {URL}. "
            "The Python version is pickled, and is not read."
        )
    files = [copy] if copy.is_file() else sorted(filter(Path.is_file, copy.iterdir()))
    return cached("cifar100-local", partial(_decode, copy), checksum_of(files))


def locate(root: Path) -> Path | None:
    """Return the folder or the archive, which may be `root` itself."""
    candidates = [root] if root.name in (_FOLDER, _ARCHIVE) else []
    return next(filter(Path.exists, [root / _FOLDER, root / _ARCHIVE, *candidates]), None)


def _decode(copy: Path) -> ImageSet:
    try:
        train, test, listed = _contents(copy)
        records, names = np.frombuffer(train + test, _RECORD), listed.decode().split()
        is_whole = np.bincount(records["label"]).tolist() == [IMAGES_PER_CLASS] * len(names)
        if not (is_whole and {*TEST, *VALIDATION} < set(names)):
            raise ValueError("it lacks some classes or images")
    except (FileNotFoundError, ValueError) as error:
        raise DataError(f"{copy} is damaged, or is not CIFAR-100. Replace it.") from error
    images = records["planes"].transpose(0, 2, 3, 1)
    kept = sorted(set(names) - set(VALIDATION))
    classes = [np.ascontiguousarray(images[records["label"] == names.index(n)]) for n in kept]
    return ImageSet(Cifar100.name, kept, classes, drawings=False, test=TEST)


def _contents(copy: Path) -> list[bytes]:
    if copy.is_dir():
        return [(copy / name).read_bytes() for name in _FILES]
    if not has_md5(copy, MD5):
        raise ValueError("it is not the published archive")
    with tarfile.open(copy) as archive:
        files = ((Path(member.name).name, archive.extractfile(member)) for member in archive)
        contents = {name: file.read() for name, file in files if file}
    return [contents[name] for name in _FILES]
