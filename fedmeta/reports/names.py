"""What reports call a run's components, and what kind of attack it has."""

from fedmeta.attacks.base import ATTACKS
from fedmeta.config.schema import Config
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.plugins import ComponentConfig


def name_of(config: Config, kind: str) -> str:
    """Return the option chosen for `data`, `attack` and so on, or the name of the user's class."""
    section: ComponentConfig = getattr(config, kind)
    return DATA_SETS[section.name].label(config.data) if kind == "data" else section.label


def dataset_label(config: Config) -> str:
    return DATA_SETS[config.data.name].title or name_of(config, "data")


def is_generated(config: Config) -> bool:
    return DATA_SETS[config.data.name].generated


def is_hostile(config: Config) -> bool:
    return ATTACKS[config.attack.name].hostile


def is_untargeted(config: Config) -> bool:
    return is_hostile(config) and not ATTACKS[config.attack.name].backdoor
