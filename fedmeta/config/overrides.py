"""Reading `key=value` arguments with Hydra's parser, after putting names and paths in quotes."""

import difflib
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from fedmeta.attacks.triggers.base import TRIGGERS
from fedmeta.attacks.triggers.picture import is_picture
from fedmeta.config.schema import GROUPS, Config
from fedmeta.core.errors import ConfigError
from fedmeta.core.files import user_path
from fedmeta.core.plugins import CUSTOM, KINDS, is_target, label_of
from fedmeta.core.settings import keys_of_type, walk
from fedmeta.models.backbones import Timm

_PACKAGE = Path(__file__).parents[1]
# The wheel carries conf/ inside the package; a checkout has it alongside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

GROUP_KEYS = ("experiment", *KINDS, "aggregation", "dp", "reporting", "runtime")
# A command's flags travel among its arguments, so that its record and its jobs have them too.
CONFIG_DIR, CONFIG_NAME = "--config-dir", "--config-name"
_HYDRAS = re.compile(r"hydra([/.])(launcher|sweeper)\b")
# These only record which option of a group was chosen, and what its code was.
_RECORDS = ("preset", ".name", "sha256")
SETTINGS = {key: (value, spec) for key, value, spec in walk(Config()) if not key.endswith(_RECORDS)}
_KEYS = (*GROUP_KEYS, *SETTINGS)
_OWNERS = [*(rf"{kind}\.args" for kind in KINDS), r"attack\.trigger_args", r"eval\.args(?:\.\w+)?"]
_ARGUMENT = re.compile(rf"({'|'.join(_OWNERS)})(\.[A-Za-z_]\w*)*")
# The keys that can name a user's code, beside the kinds' own.
_CODE = ("attack.trigger", "algorithm.adapter", "eval.adapters", "eval.measures")
_PATHS = [key for key, (_, spec) in SETTINGS.items() if spec.path]
_INPUTS = ("data.root", "defense.root", "init")  # the paths that can be swept without quotes
LISTS = set(keys_of_type(Config, list))
TEXTS = {*keys_of_type(Config, str), *GROUP_KEYS}

_BARE = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z_/][\w./:-]*", re.IGNORECASE | re.ASCII)
_HYDRAS_SYNTAX = re.compile(r"(range|sort|shuffle|tag)\(.*\)|\$\{.*\}")
_IN_QUOTES = r"""(?P<quoted>'(?:\\.|[^'])*'|"(?:\\.|[^"])*")"""
# One name among several: in quotes, or else up to the next comma or the end of its list.
_SWEPT_NAME = re.compile(_IN_QUOTES + r"|[^\s,][^,]*")
_LISTED_NAME = re.compile(_IN_QUOTES + r"|[^\s\[\],](?:[^\[\],]|\[[^\[\],]*\])*")


def key_of(argument: str) -> str:
    """Return the setting that an argument names, however it is spelt."""
    typed = argument.partition("=")[0]
    key = re.sub(r"^defence\b", "defense", typed.lstrip("+"))
    kind, _, rest = key.partition(".")
    # Hydra's way to give a `_target_` an argument.
    added = typed.startswith("+") and kind in KINDS and key not in _KEYS
    return f"{kind}.args.{rest}" if added and not is_argument(key) else key


def section_of(argument: str) -> str:
    return key_of(argument).partition(".")[0]


def options_of(group: str) -> list[str]:
    """Return the components of a group, or else the names of its files in `conf/`."""
    return sorted(GROUPS.get(group) or (path.stem for path in (CONF / group).glob("*.yaml")))


def written_options(group: str) -> list[str]:
    """Return a group's options as a user writes them."""
    options = [each for each in options_of(group) if each != CUSTOM]
    options = [f"{each}:NAME" if each == Timm.name else each for each in options]
    own = {"experiment": ["FILE.yaml"]}.get(group, ["FILE.py:Name"] if group in KINDS else [])
    return [*options, *own]


def timm_variant(group: str, option: str) -> str | None:
    """Return the NAME of `model=timm:NAME`, which has dots as a user's code does."""
    library, _, variant = option.partition(":")
    return variant if (group, library) == ("model", Timm.name) and variant else None


def is_setting(key: str) -> bool:
    return key in SETTINGS or is_argument(key)


def unknown_setting(key: str) -> str:
    """Return the end of a sentence that refuses `key`, and then some advice."""
    close = ["out"] if key.startswith("hydra") else difflib.get_close_matches(key, _KEYS, 3)
    hint = f"Did you mean {' or '.join(close)}?" if close else "--show-config lists them all."
    kind, _, rest = key.partition(".")
    if kind in KINDS and rest.isidentifier():
        hint += f" An argument of your own code is {kind}.args.{rest}."
    elif kind == "eval" and rest[:1].isupper():
        hint += f" An argument of your own adapter or measure is eval.args.{rest}."
    return f"setting {key}. {hint}"


def is_flag(argument: str) -> bool:
    return key_of(argument) in (CONFIG_DIR, CONFIG_NAME)


def is_hydras(argument: str) -> bool:
    """Tell whether an argument chooses or sets Hydra's launcher or sweeper."""
    return bool(_HYDRAS.match(key_of(argument)))


def is_argument(key: str) -> bool:
    """Tell whether `key` is an argument of a user's own code."""
    return bool(_ARGUMENT.fullmatch(key))


def owner_of(argument: str) -> str | None:
    """Return the key of the arguments that this one is among, such as `defense.args`."""
    found = _ARGUMENT.fullmatch(key_of(argument))
    return found[1] if found else None


def owners_named(argument: str) -> set[str]:
    """Return the key of the arguments of each class of a user's that this argument names."""
    owners: set[str] = set()
    if section_of(argument) not in (*KINDS, "eval"):
        return owners
    for key, value in assignments([argument]).items():
        targets = [str(each) for each in (value if isinstance(value, list) else [value])]
        if key.endswith("._target_") and value:
            owners.add(f"{section_of(key)}.args")
        elif key == "attack.trigger" and is_target(targets[0]):
            owners.add("attack.trigger_args")
        elif key in _CODE:
            owners |= {f"eval.args.{label_of(each)}" for each in targets if is_target(each)}
    return owners


def assignments(arguments: Sequence[str]) -> dict[str, Any]:
    """Return one run's values by key. Naming a user's code, as in `attack=a.py:A`, sets two."""
    values: dict[str, Any] = {}
    for override in parse(arguments):
        key, value = override.key_or_group, override.value()
        kind = section_of(key)
        if override.is_sweep_override():
            raise ConfigError(
                f"{key} has several values. To sweep them, use `fedmeta run -m`; a list is written "
                "[a,b]."
            )
        if key in LISTS and isinstance(value, str | int | float):
            value = [] if value == "" else [value]
        elif key in KINDS and "." in str(value) and not timm_variant(key, str(value)):
            key, values[kind] = f"{kind}._target_", CUSTOM
        elif key.endswith("._target_") and value:
            values.setdefault(kind, CUSTOM)
        values[key] = value
    return values


def parse(arguments: Sequence[str]) -> list[Override]:
    """Parse each argument, refusing unknown keys. Of a repeated key, the last one counts."""
    _refuse_clashes(arguments)
    flags = {key_of(each): each.partition("=")[2] for each in arguments if is_flag(each)}
    folders = [user_path(flags.get(CONFIG_DIR, "."))] if flags else []
    parsed = {}
    for argument in filterfalse(is_flag, arguments):
        key, (_, equals, value) = key_of(argument), argument.partition("=")
        if not equals:
            raise ConfigError(f"Expected key=value, but got {argument!r}.")
        if key.startswith("hydra.sweeper.params"):
            raise ConfigError(
                f"{key} is for a YAML file. Here, sweep a setting itself, as in seed=0,1."
            )
        is_known = key in _KEYS or is_argument(key) or is_hydras(key)
        if not (is_known or any((folder / key).is_dir() for folder in folders)):
            raise ConfigError(f"Unknown {unknown_setting(key)}")
        name = "attack.targets" if key == "attack.target" and value.startswith("[") else key
        parsed[key] = _parse(name, _protected(name, value))
    return list(parsed.values())


def is_among(key: str, keys: Sequence[str]) -> bool:
    """Tell whether `keys` has `key`, or its section as in `eval.*`."""
    return key in keys or ("." in key and f"{key.partition('.')[0]}.*" in keys)


def names_code(key: str) -> bool:
    """Tell whether `key` can name a user's code, or is one of its arguments."""
    return key.removesuffix("._target_") in (*KINDS, *_CODE) or is_argument(key)


def require_keys(arguments: Sequence[str], allowed: Sequence[str], what: str) -> None:
    """Refuse any key for a stored run but the `allowed`, and those that name its code again."""
    flags = [key_of(argument) for argument in arguments if is_flag(argument)]
    for key in [*flags, *(override.key_or_group for override in parse(arguments))]:
        if not (is_among(key, allowed) or names_code(key)):
            raise ConfigError(f"{key} cannot change in {what}. These can: {', '.join(allowed)}.")


def _refuse_clashes(arguments: Sequence[str]) -> None:
    """`+defense.norm=3` is meant for the user's constructor, and would set our key instead."""
    values = {key_of(argument): argument.partition("=")[2] for argument in arguments}
    for key in (key_of(argument) for argument in arguments if argument.startswith("+")):
        kind, _, rest = key.partition(".")
        is_plugin = any("." in values.get(each, "") for each in (kind, f"{kind}._target_"))
        if kind in KINDS and is_plugin and key in _KEYS and rest not in ("", "_target_"):
            raise ConfigError(
                f"{key} is one of fedmeta's settings. Write {kind}.args.{rest} for an argument of "
                f"your own code, or {key} without the + for the setting."
            )


@lru_cache(maxsize=4096)  # a sweep's jobs repeat their arguments
def _parse(key: str, value: str) -> Override:
    try:
        return OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException as error:
        if is_argument(key) and value[:1] not in tuple("'\"[{"):  # such as a path with an accent
            return _parse(key, quoted(value))
        raise ConfigError(f"Cannot read {key}={value}: {str(error).splitlines()[0]}") from error


def _protected(key: str, value: str) -> str:
    """Quote names that Hydra would misread, such as `007` or `Japanese_(hiragana)/character13`."""
    if key == "runtime.gpus_per_worker":
        return re.sub(r"\b1/([1-9][0-9]{0,8})\b", lambda share: str(1 / int(share[1])), value)
    is_group = key not in SETTINGS and "." not in key
    if not (key in TEXTS or is_group):
        return value
    if _is_one_path(key, value):
        return quoted(value)
    if choice := re.fullmatch(r"choice\((.*)\)", value):
        value = choice[1]  # which means the same, and keeps its quotes when Hydra expands it
    if _HYDRAS_SYNTAX.fullmatch(value):
        return value

    def protected(found: re.Match[str]) -> str:
        name = found[0].strip()
        if found["quoted"] or (name == "null" and not value.startswith("[")):
            return name
        # In a sweep's values, Hydra would put a backslash before a bare colon.
        return QuotedString(name, Quote.single).with_quotes() if ":" in name else quoted(name)

    return (_LISTED_NAME if key in LISTS else _SWEPT_NAME).sub(protected, value)


def _is_one_path(key: str, value: str) -> bool:
    """Tell whether a value is a path as typed, so that any commas in it make no sweep."""
    if value == "null" or value.removeprefix("null,")[:1] in ("'", '"'):
        return False
    if key not in (*_INPUTS, "experiment", "attack.trigger") or "," not in value:
        return key in _PATHS
    files = [value, *value.split(",")]
    if key == "init":  # it may be FILE:PREFIX
        files = [re.sub(r":[\w.]+$", "", each) for each in files]
    whole, *parts = (os.path.exists(os.path.expanduser(each)) for each in files)
    if key == "attack.trigger" and is_picture(value):
        return whole or not all(map(_is_trigger, value.split(",")))
    return whole or (key in _INPUTS and not any(parts))


def _is_trigger(name: str) -> bool:
    return name in TRIGGERS or is_picture(name) or is_target(name)


def quoted(text: str) -> str:
    """Write a text so that Hydra's parser reads it as one text. `${...}` still interpolates."""
    return text if _BARE.fullmatch(text) else QuotedString(text, Quote.single).with_quotes()


def literal(value: Any) -> Any:
    """Escape each `${` in a text, or in a container's texts, so that it does not interpolate."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    if isinstance(value, str):  # a backslash before it must not escape our escape
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value
