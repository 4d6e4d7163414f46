"""mini-ImageNet (Vinyals et al., 2016) from a local copy."""

from pathlib import Path

from fedmeta.core.errors import DataError
from fedmeta.core.progress import Progress
from fedmeta.data.folders import MOST_IMAGES, list_classes, list_images
from fedmeta.data.forms import PHOTO_SIZE, Form
from fedmeta.data.label_tables import Columns, read_label_tables
from fedmeta.data.labelled import load_labelled
from fedmeta.data.sets.base import DataSource, Loaded, local_copy
from fedmeta.data.settings import DataSettings

FOLDER_NAMES = ("mini-imagenet", "mini_imagenet", "miniImageNet", "miniimagenet")

_PARTS = ("train", "test")  # no run tunes on `val`, so it is not read
_USUAL = (64, 20, {600})  # training classes, test classes, and each one's images
_FORM = Form(PHOTO_SIZE, 3, drawings=False)


class MiniImageNet(DataSource):
    name = "mini_imagenet"
    about = "reads a local copy of mini-ImageNet"
    title = "mini-ImageNet"
    photographs = True

    def load(self, data: DataSettings, progress: Progress) -> Loaded:
        if (copy := local_copy(data, FOLDER_NAMES, Path.is_dir)) is None:
            raise DataError("mini-ImageNet is not downloaded. Name a copy with data.root=FOLDER.")
        root = copy.resolve()
        images = load_labelled(self.name, _list(root, progress), root, data, progress, _FORM)
        test = len(images.test)
        if (len(images.characters) - test, test, set(images.counts)) != _USUAL:
            progress.warn(
                f"{root} does not have mini-ImageNet's 64 training and 20 other test classes of "
                "600 images each, so its figures cannot be compared with published ones."
            )
        return images, copy


def _list(root: Path, progress: Progress) -> dict[str, list[Path]]:
    for home in (root, *(root / name for name in FOLDER_NAMES)):
        if all((home / part).is_dir() for part in _PARTS):
            return {
                f"{part}/{name}": files
                for part in _PARTS
                for name, files in list_classes(home / part, MOST_IMAGES, progress).items()
            }
        for lists in (home, home / "split", home / "splits"):
            if all((lists / f"{part}.csv").is_file() for part in _PARTS):
                tables = {lists / f"{part}.csv": part for part in _PARTS}
                images = list_images(home / "images", MOST_IMAGES, progress)
                return read_label_tables(tables, images, Columns(), progress)
    raise DataError(
        f"No mini-ImageNet in {root}. The folder must hold train/CLASS and test/CLASS folders, or "
        "images/ with train.csv and test.csv. Pickled copies are not read."
    )
