"""Reopening a run of fedmeta 0.1 on the data that it was trained on, and on no other."""

from typing import NoReturn

from fedmeta.config.schema import Config
from fedmeta.core.errors import RunError
from fedmeta.data.copies import distinct, without_near_copies
from fedmeta.data.imageset import ImageSet
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.data.split import Split


def keeps_near_copies(config: Config, images: ImageSet) -> bool:
    """Without them the split would differ, and the run would be measured on what it trained on."""
    if config.data.earlier_rules or DATA_SETS[images.name].like_omniglot:
        return False
    return config.data.earlier_sha256 == images.sha256 and without_near_copies(images) is not images


def require_same_images(config: Config, images: ImageSet) -> None:
    is_fixed = DATA_SETS[images.name].like_omniglot
    if not is_fixed and config.data.earlier_sha256 not in (None, images.sha256):
        _refuse(
            "If its files have changed, name the original ones with data.root=FOLDER. Otherwise "
            "they have colour of more than 8 bits, which is read in full."
        )


def require_same_split(config: Config, images: ImageSet, split: Split) -> None:
    """Of the classes that it took from clients' folders, 0.1 left out only repeats in a class."""
    if not (config.data.earlier_sha256 and images.owners) or config.data.earlier_rules:
        return
    reserved = [*split.targets, *split.backdoor]
    dealt = set(split.names) - {each.name for each in reserved}
    classes = zip(images.characters, distinct(images).images.images, strict=True)
    then = sum(len(set(map(bytes, each))) for name, each in classes if name not in dealt)
    parts = [part for each in reserved for part in (each.benign, each.attacker, each.heldout)]
    if sum(map(len, [*split.meta_test, *parts])) != then:
        _refuse("It measured on copies of images in other clients' folders, which are left out.")


def _refuse(why: str) -> NoReturn:
    raise RunError(
        f"This run was stored by fedmeta 0.1, and its data would be different today. {why} To go "
        "on from its weights, start a new run with init=RUN/checkpoints/NAME.safetensors."
    )
