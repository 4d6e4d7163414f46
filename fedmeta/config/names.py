"""Names and paths in YAML, which would read 014 as 12, 12:30 as 750, and `no` as false."""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, get_args

import yaml

from fedmeta.config.overrides import GROUP_KEYS, key_of
from fedmeta.config.schema import Config
from fedmeta.core.errors import ConfigError
from fedmeta.core.files import Json
from fedmeta.core.settings import flatten

_UNSET = ("null", "~", "")
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0[\d_]+|\d[\d_]*(:\d+)+(\.[\d_]*)?)")


def _text_keys(section: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of each setting that is a text, or a list of texts."""
    for each in fields(section):
        if is_dataclass(each.type):
            yield from _text_keys(each.type, f"{prefix}{each.name}.")
        elif {str, list[str]} & {each.type, *get_args(each.type)} and "args" not in each.name:
            yield prefix + each.name


_TEXT_KEYS = frozenset(_text_keys(Config))


def with_names_quoted(text: str, section: str = "") -> str:
    """Return a YAML document with quotes around its texts. Its keys are those of any `section`."""
    root = yaml.compose(text, yaml.SafeLoader)
    return "" if root is None else str(yaml.serialize(_quoted(root, section)))


def require_text(settings: Json) -> None:
    """Refuse a name that has become a number, in a file that Hydra has read by itself."""
    for key, value in flatten(settings).items():
        values = value if isinstance(value, list) else [value]
        if key in _TEXT_KEYS and any(isinstance(each, int | float) for each in values):
            raise ConfigError(f"{key} is a name, and YAML reads it as {value}. Put it in quotes.")


def _quoted(node: yaml.Node, key: str, *, is_listed: bool = False) -> yaml.Node:
    if isinstance(node, yaml.MappingNode):
        pairs = [(name, _quoted(value, _below(key, name))) for name, value in node.value]
        return yaml.MappingNode(node.tag, pairs)
    if isinstance(node, yaml.SequenceNode):
        items = [_quoted(item, key, is_listed=True) for item in node.value]
        return yaml.SequenceNode(node.tag, items)
    setting = key_of(key.removeprefix("hydra.sweeper.params."))
    is_text = setting in _TEXT_KEYS or setting in GROUP_KEYS or "defaults" in key.split(".")[:2]
    is_set = is_listed or node.value not in _UNSET
    # The command line has no such numbers either, so a count of 010 is ten in both.
    if (is_text and is_set) or _OCTAL_OR_BASE_60.fullmatch(node.value):
        return yaml.ScalarNode("tag:yaml.org,2002:str", node.value, style='"')
    return node


def _below(key: str, name: yaml.Node) -> str:
    if name.value == "<<":  # it merges another mapping into this one
        return key
    return f"{key}.{name.value}" if key else str(name.value)
