"""mini-ImageNet (Vinyals et al., 2016) from a local copy."""

from pathlib import Path

from fedmeta.core.errors import DataError, FedmetaError, printable
from fedmeta.core.progress import Progress
from fedmeta.data.folders import MOST_IMAGES, list_classes, list_images
from fedmeta.data.forms import PHOTO_SIZE, Form
from fedmeta.data.labelled import load_labelled
from fedmeta.data.sets.base import DataSource, Loaded, local_copy
from fedmeta.data.settings import DataSettings

FOLDER_NAMES = ("mini-imagenet", "mini_imagenet", "miniImageNet", "miniimagenet")

_PARTS = ("train", "test")  # no run tunes on `val`, so it is not read
_USUAL = (64, 20, {600})  # training classes, test classes, and each one's images
_HEADS = (
    ("filename", "file_name", "file", "image", "image_name", "img", "path", "image_path"),
    ("label", "class", "class_name", "class_id", "category", "wnid", "synset"),
)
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
                return _listed(lists, home / "images", progress)
    raise DataError(
        f"No mini-ImageNet in {root}. The folder must hold train/CLASS and test/CLASS folders, or "
        "images/ with train.csv and test.csv. Pickled copies are not read."
    )


def _listed(lists: Path, folder: Path, progress: Progress) -> dict[str, list[Path]]:
    """A list names files and never paths, so that it can reach nothing outside `folder`."""
    files = {path.name.lower(): path for path in list_images(folder, MOST_IMAGES, progress)}
    classes: dict[str, list[Path]] = {}
    seen = set()
    for part in _PARTS:
        table = lists / f"{part}.csv"
        for name, label in _rows(table):
            path = files.get(name.replace("\\", "/").rpartition("/")[2].lower())
            if path is None or path in seen:
                fault = "is listed twice" if path else f"is not in {folder}"
                raise DataError(f"{table}: {printable(name)} {fault}. Mend the copy or the list.")
            seen.add(path)
            classes.setdefault(f"{part}/{label}", []).append(path)
    return {name: sorted(paths) for name, paths in classes.items()}


def _rows(path: Path) -> list[tuple[str, str]]:
    from fedmeta.tables import read_table

    try:
        table, cells = read_table(path), []
        named = {name.lower().replace(" ", "_"): name for name in table.names}
        wanted = [next((named[n] for n in usual if n in named), usual[0]) for usual in _HEADS]
        for column in map(table.column, wanted):
            if column.missing.any():
                raise DataError(
                    f"The cell in {column.place(int(column.missing.argmax()))} is empty."
                )
            texts, codes = column.categories()
            cells.append([texts[code] for code in codes])
    except FedmetaError as error:
        raise DataError(f"Cannot use {path}. {error}") from error
    return list(zip(*cells, strict=True))
