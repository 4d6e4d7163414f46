"""What reports call a run's parts, and what kind of attack it has."""

from pathlib import Path

from fedmeta.attacks.catalogue import ATTACKS
from fedmeta.config.schema import Config
from fedmeta.errors import printable
from fedmeta.plugins import label

GLYPHS = "generated glyphs, not Omniglot"
CONTROLS = ("none", "honest")  # the attacks in which nobody misbehaves

_DATA_SETS = {
    "omniglot": "Omniglot",
    "glyphs": GLYPHS,
    "mini_imagenet": "mini-ImageNet",
    "cifar100": "CIFAR-100",
}


def name_of(config: Config, kind: str) -> str:
    """Return the option chosen for `data`, `attack` and so on, or the user's name for their own."""
    part = getattr(config, kind)
    if kind == "data" and part.name == "folder" and part.root:
        return printable(Path(part.root).name)
    return label(part.name, part)


def dataset_label(config: Config) -> str:
    return _DATA_SETS.get(config.data.name) or name_of(config, "data")


def is_hostile(config: Config) -> bool:
    return config.attack.name not in CONTROLS


def is_untargeted(config: Config) -> bool:
    """A user's own attack may plant a backdoor, so it is measured as one that does."""
    built_in = ATTACKS.get(config.attack.name)
    return is_hostile(config) and built_in is not None and not built_in.backdoor


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
