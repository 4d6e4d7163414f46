"""From labelled pictures to a data set. A class's path may say more: `test/owl`, `client/cat`."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from fedmeta.data.decoding import Source
from fedmeta.data.folders import read_labelled, stamp_of
from fedmeta.data.forms import Form, choose_form
from fedmeta.data.imageset import ImageSet, cached
from fedmeta.data.settings import DataSettings
from fedmeta.errors import DataError, printable
from fedmeta.progress import Progress

_VERSION = 1  # part of the cache's stamp: raise it when decoding changes
LEAST_IMAGES = 2  # one to learn from, and one to ask about

_ROLES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_ROLES |= dict.fromkeys(["val", "valid", "validation"], "val")
_MOST_NAMED = 8

Item = TypeVar("Item")
Classes = Mapping[str, Sequence[Item]]


def load_labelled(
    name: str,
    found: Mapping[str, Sequence[Source]],
    where: Path | str,
    data: DataSettings,
    progress: Progress,
    usual: Form | None = None,
) -> ImageSet:
    """Read each class's pictures. Files are read through the cache.

    `usual` is the set's own form. Without it, the form is judged from the pictures.
    """
    layout = arrange(found, str(where), data.partition == "folders", progress)
    sources = [source for each in layout.classes.values() for source in each]
    files = [source for source in sources if isinstance(source, Path)]
    try:
        stamp = stamp_of(files, _VERSION, _outline(layout))
    except OSError as error:
        raise DataError(
            f"Cannot read {error.filename}: {error.strerror}. Replace or remove it."
        ) from error
    form = usual.amended(data) if usual else choose_form(sources, data)
    if not usual and None in (data.image_size, data.channels, data.drawings):
        progress.note(
            f"Reading {where} as {form}. data.drawings, data.channels and data.image_size "
            "change that."
        )

    def build() -> ImageSet:
        images = read_labelled(list(layout.classes.values()), form, progress)
        names = list(layout.classes)
        return ImageSet(name, names, images, form.drawings, layout.test, layout.owners)

    if len(files) < len(sources):
        return build()
    # One file for a folder and a form, which an edit of the folder replaces.
    place = repr((str(where), form))
    return cached(f"{name}-{hashlib.sha256(place.encode()).hexdigest()[:16]}", build, stamp)


@dataclass(frozen=True)
class Layout(Generic[Item]):
    """The fields are `ImageSet`'s."""

    classes: Classes[Item]
    test: Sequence[str] = ()
    owners: Mapping[str, Mapping[str, int]] = field(default_factory=dict)


def arrange(found: Classes[Item], where: str, by_client: bool, progress: Progress) -> Layout[Item]:
    """`found` has each class's images under its path, and `where` names the set in messages."""
    inner = _unwrapped(found, 2 if by_client else 1)
    if by_client:
        _require_enough(found, where)
        return _by_client(inner, where)
    parts = _parts(inner)
    has_roles = all("/" in name for name in inner) and all(p.lower() in _ROLES for p in parts)
    layout = _by_role(parts, progress) if has_roles else Layout(dict(sorted(inner.items())))
    _require_enough(layout.classes, where)
    return layout


def _outline(layout: Layout[Source]) -> list[object]:
    counts = {name: len(sources) for name, sources in layout.classes.items()}
    return [counts, layout.test, layout.owners]


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
    return ", ".join(map(printable, names[:_MOST_NAMED])) + more


def _unwrapped(classes: Classes[Item], depth: int) -> Classes[Item]:
    """Drop a folder that holds everything, as unpacking an archive leaves."""
    while len(parts := _parts(classes)) == 1 and all(n.count("/") >= depth for n in classes):
        (classes,) = parts.values()
    return classes


def _parts(classes: Classes[Item]) -> dict[str, dict[str, Sequence[Item]]]:
    """Group the classes by their top folder."""
    parts: dict[str, dict[str, Sequence[Item]]] = {}
    for path, items in classes.items():
        top, _, name = path.partition("/")
        parts.setdefault(top, {})[name] = items
    return dict(sorted(parts.items()))


def _pooled(parts: Sequence[Classes[Item]]) -> dict[str, list[Item]]:
    names = sorted({name for part in parts for name in part})
    return {name: [item for part in parts for item in part.get(name, [])] for name in names}


def _by_role(parts: Mapping[str, Classes[Item]], progress: Progress) -> Layout[Item]:
    train, val, test = (
        _pooled([part for top, part in parts.items() if _ROLES[top.lower()] == role])
        for role in ("train", "val", "test")
    )
    unseen = test or val
    if train and not train.keys() & unseen.keys():
        return Layout(_pooled([train, unseen]), list(unseen))
    progress.note(
        f"The folders {some_of(list(parts))} do not set classes aside, so their images are pooled "
        "and the meta-test classes are drawn from all."
    )
    return Layout(_pooled([train, val, test]))


def _by_client(classes: Classes[Item], where: str) -> Layout[Item]:
    if loose := [name for name in classes if "/" not in name]:
        raise DataError(
            f"data.partition=folders needs CLIENT/CLASS/images in {where}, and {some_of(loose)} "
            "holds images itself. Move them, or choose another partition."
        )
    parts = _parts(classes)
    test = _pooled([parts.pop(top) for top in list(parts) if _ROLES.get(top.lower()) == "test"])
    held = _pooled(list(parts.values()))
    if seen := sorted(test.keys() & held.keys()):
        raise DataError(
            f"The test folder of {where} is for classes that no client has, and a client has "
            f"{some_of(seen)}. Remove them from one side."
        )
    owners = {
        name: {client: len(part[name]) for client, part in parts.items() if name in part}
        for name in held
    }
    return Layout(_pooled([held, test]), list(test), owners)


def _require_enough(classes: Classes[Item], where: str) -> None:
    small = [f"{n} has {len(items)}" for n, items in classes.items() if len(items) < LEAST_IMAGES]
    if small:
        raise DataError(
            f"A class needs {LEAST_IMAGES} images or more, and in {where}: {some_of(small)}. "
            "Add images, or remove the class."
        )
