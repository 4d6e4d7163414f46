"""Copies of an image. One among the support set and one among the queries is a free answer."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fedmeta.core.arrays import Pixels
from fedmeta.core.errors import DataError, printable
from fedmeta.data.imageset import ImageSet, cached
from fedmeta.data.near_copies import near_copies

_VERSION = 3  # part of the cache's key: raise it when `near_copies` changes
_WORTH_CACHING = 2000  # images

Classes = Mapping[str, Pixels]


class Seen:
    """Remembers images, and leaves out those that copy an earlier one, exactly or nearly."""

    def __init__(
        self, drawings: bool = True, known: Sequence[Pixels] = (), *, keep_near: bool = False
    ) -> None:
        self._drawings, self._known, self._keep_near = drawings, list(known), keep_near
        self.copies = 0

    def new_in(self, classes: Classes) -> dict[str, Pixels]:
        """Return each class's new images, and no class that has none."""
        kept = different = _without_exact(classes, self._known)
        if not self._keep_near:
            kept = _without_near(different, self._drawings, self._known)
        self._known += different.values()
        self.copies += _count(classes) - _count(kept)
        return {name: images for name, images in kept.items() if len(images)}


@lru_cache(2)
def distinct(images: ImageSet) -> ImageSet:
    """Leave out exact copies."""
    return _filtered(images, _without_exact)


def without_near_copies(images: ImageSet) -> ImageSet:
    """Leave out all copies. If they are all exact, return `images`, whose hash runs have stored."""
    kept = _filtered(distinct(images), lambda some: _without_near(some, images.drawings))
    return images if kept is distinct(images) else kept


def has_exact_copies(images: ImageSet) -> bool:
    """Unlike `distinct`, this also compares one client's folder with another's."""
    classes = dict(zip(images.characters, images.images, strict=True))
    return _count(_without_exact(classes)) < sum(images.counts)


def copies_across_classes(images: ImageSet) -> int:
    """Count the exact copies whose original is in another class, which may be a wrong label."""

    def in_each_class(classes: Classes) -> Classes:
        return {name: _without_exact({name: each})[name] for name, each in classes.items()}

    return sum(_filtered(images, in_each_class).counts) - sum(distinct(images).counts)


def require_different(name: str, count: int, least: int) -> None:
    if count < least:
        raise DataError(
            f"The class {printable(name)} needs {least} images or more, and has {count} once "
            "copies of other images are left out. Add images, or remove the class."
        )


def told(copies: int, where: object) -> str:
    return (
        f"{copies:,} of the images in {where} are copies of others, or almost. They are left out, "
        "so that no episode asks about an image that it has shown."
    )


def _filtered(images: ImageSet, keep: Callable[[Classes], Classes]) -> ImageSet:
    """Filter each client's folder by itself, and the other classes with the meta-test's first."""
    test = set(images.test)
    classes = dict(zip(images.characters, images.images, strict=True))
    unowned = sorted((n for n in classes if n not in images.owners), key=lambda n: n not in test)
    classes |= keep({name: classes[name] for name in unowned})
    folders = {client: keep(folder) for client, folder in images.folders.items()}
    owners = {}
    for name, clients in images.owners.items():
        classes[name] = np.concatenate([folders[client][name] for client in clients])
        owners[name] = {client: len(folders[client][name]) for client in clients}
    if _count(classes) == sum(images.counts):
        return images
    return replace(images, images=list(classes.values()), owners=owners)


def _without_exact(classes: Classes, known: Sequence[Pixels] = ()) -> Classes:
    def key(image: Pixels) -> bytes:
        return hashlib.blake2b(image.tobytes(), digest_size=16).digest()

    seen, kept = {key(image) for images in known for image in images}, {}
    for name, images in classes.items():
        new = []
        for index, image in enumerate(map(key, images)):
            if image not in seen:
                seen.add(image)
                new.append(index)
        kept[name] = images if len(new) == len(images) else images[new]
    return kept


def _without_near(classes: Classes, drawings: bool, known: Sequence[Pixels] = ()) -> Classes:
    groups, start = [*known, *classes.values()], sum(map(len, known))
    count = start + _count(classes)

    def search() -> ImageSet:
        """Return a mark for each image, as a set, so that the cache checks it for damage."""
        marks = np.zeros((1, count), np.uint8)
        marks[0, near_copies(groups, drawings, start)] = 1
        return ImageSet("copies", ["marks"], marks)

    if count < _WORTH_CACHING:
        found = search()
    else:
        content = ImageSet("copies", [repr((_VERSION, drawings, start))], groups).sha256
        found = cached(f"copies-{content[:16]}", search, content)
    ends = np.cumsum([len(images) for images in classes.values()], dtype=int)
    marks = np.split(found.images[0][start:], ends)
    return {
        name: images[marked == 0] if marked.any() else images
        for (name, images), marked in zip(classes.items(), marks, strict=False)
    }


def _count(classes: Classes) -> int:
    return sum(map(len, classes.values()))
