"""Reading a user's YAML as the command line is read: names stay as typed, and keys may be dotted.

YAML itself would read the name 014 as 12, 12:30 as 750, and `no` as false.
"""

import io
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedmeta.config.overrides import GROUP_KEYS, LISTS, TEXTS, key_of
from fedmeta.core.errors import ConfigError
from fedmeta.core.files import Json

_UNSET = ("null", "~", "")
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0[\d_]+|\d[\d_]*(:\d+)+(\.[\d_]*)?)")


def read_yaml(path: Path, section: str = "") -> tuple[list[Any], Json]:
    """Return a file's defaults list and its settings, which are a `section`'s unless global."""
    try:
        text = path.read_text("utf-8")
        section = "" if "@package _global_" in text else section
        root = yaml.compose(text, yaml.SafeLoader)
        text = yaml.serialize(_as_typed(root, section)) if root else ""
        content: Any = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
        if not isinstance(content, dict) or not isinstance(content.get("defaults", []), list):
            raise ConfigError(f"{path} must hold keys with their values, and `defaults` as a list.")
        defaults, tree = content.pop("defaults", []), OmegaConf.create()
        for written, value in content.items():
            key = f"{section}.{written}" if section else key_of(str(written))
            is_option = key in GROUP_KEYS and isinstance(value, str)
            OmegaConf.update(tree, f"{key}.name" if is_option else key, value)
    except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise ConfigError(f"Cannot read {path}: {reason}.") from error
    settings: Any = OmegaConf.to_container(tree)
    return defaults, settings


def _as_typed(node: yaml.Node, key: str, *, is_listed: bool = False) -> yaml.Node:
    """Put quotes around the names under `key`, and brackets around a list's single value."""
    if isinstance(node, yaml.MappingNode):
        pairs = [(name, _as_typed(value, _below(key, name))) for name, value in node.value]
        return yaml.MappingNode(node.tag, pairs)
    if isinstance(node, yaml.SequenceNode):
        items = [_as_typed(item, key, is_listed=True) for item in node.value]
        return yaml.SequenceNode(node.tag, items)
    if node.value in _UNSET and not is_listed:
        return node
    if key in LISTS and not is_listed and not node.value.startswith(("${", "???")):
        return _as_typed(yaml.SequenceNode("tag:yaml.org,2002:seq", [node]), key)
    setting = key_of(key.removeprefix("hydra.sweeper.params."))
    # The command line has no octal numbers either, so a count of 010 is ten in both.
    if (
        setting in TEXTS
        or "defaults" in key.split(".")[:2]
        or _OCTAL_OR_BASE_60.fullmatch(node.value)
    ):
        return yaml.ScalarNode("tag:yaml.org,2002:str", node.value, style='"')
    return node


def _below(key: str, name: yaml.Node) -> str:
    if name.value == "<<":  # it merges another mapping into this one
        return key
    return f"{key}.{name.value}" if key else str(name.value)
