"""From arguments to a checked config through Hydra, and back to a command."""

import json
import re
import shlex
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import cache, lru_cache
from typing import Any, TypeVar, cast

from omegaconf import MISSING, DictConfig, OmegaConf

from fedmeta.config.checks import check, check_new_run
from fedmeta.config.groups import Composition, explained
from fedmeta.config.names import require_text
from fedmeta.config.overrides import (
    CONFIG_DIR,
    GROUP_KEYS,
    YAML,
    assignments,
    is_hydras,
    is_setting,
    key_of,
)
from fedmeta.config.schema import Config, GeneralSettings
from fedmeta.config.user_files import Folder
from fedmeta.core.errors import ConfigError
from fedmeta.core.files import Json
from fedmeta.core.plugins import CUSTOM, KINDS, is_target
from fedmeta.core.settings import flatten
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.data.sets.omniglot import Omniglot, OmniglotOrGlyphs

Schema = TypeVar("Schema")

_SECTIONS: dict[str, Any] = {e.name: e.type for e in fields(Config) if is_dataclass(e.type)}
_UNNEEDED = ("out", "runtime.address", "ledger.path")
# Only these may fall back to glyphs. Any other preset's figures are compared with Omniglot's.
_DEMONSTRATIONS = {"smoke", "quickstart"}


@dataclass(frozen=True)
class RunSpec:
    """What a user asked for."""

    config: Config
    overrides: list[str]  # the arguments that give this config alone


def compose_run(arguments: Sequence[str]) -> RunSpec:
    return Composer().compose(arguments)


class Composer:
    """Composes jobs. It reads a user's YAML once for all jobs that make the same choices."""

    def __init__(self, *, sweeping: bool = False) -> None:
        self._sweeping, self._composed = sweeping, cache(_composed)

    def compose(self, arguments: Sequence[str]) -> RunSpec:
        if hydras := list(filter(is_hydras, arguments)):
            raise ConfigError(f"{key_of(hydras[0])} is for a sweep. Use `fedmeta run -m`.")
        values, folder = assignments(arguments), Folder.named_by(arguments)
        groups = [key for key in values if key in GROUP_KEYS or not is_setting(key)]
        choices = {group: str(values.pop(group)) for group in groups}
        for kind in KINDS:  # so that a file can tell whether its own code is still the choice
            if choices.get(kind) == CUSTOM and values.get(target := f"{kind}._target_"):
                choices[kind] = str(values[target])
        is_ours = not (folder.path or choices.get("experiment", "").endswith(YAML))
        found = (_ours if is_ours else self._composed)(folder, tuple(sorted(choices.items())))
        if found.is_sweep and not self._sweeping:
            raise ConfigError("The config's hydra.mode is MULTIRUN. Use `fedmeta run -m`.")
        if missing := [key for key in found.missing if key not in values]:
            raise ConfigError(f"The config leaves {missing[0]} open with ???, so give it a value.")
        config = _updated(found.settings, values)
        check_new_run(config, [*map(key_of, arguments), *found.keys])
        return RunSpec(config, list(arguments))


@dataclass(frozen=True)
class _Composed:
    settings: Json
    keys: list[str]  # that a user's files set
    missing: list[str]  # that they leave to the command line
    is_sweep: bool


def _composed(folder: Folder, choices: tuple[tuple[str, str], ...]) -> _Composed:
    composition = Composition.of(folder, dict(choices))
    files = composition.files
    given = {key: value for file in files for key, value in flatten(file.body).items()}
    keys = [key for file in files for key in (*file.changed, *file.choices)]
    missing = [key for key, value in given.items() if value == MISSING]
    settings = composition.settings()
    require_text(settings)
    # A user's file has a name of its own, and stands for the preset that it builds on.
    presets = {settings.get("preset"), *(composition.presets or [])[-1:]}
    if settings["data"].get("name") == OmniglotOrGlyphs.name and not presets & _DEMONSTRATIONS:
        settings["data"]["name"] = Omniglot.name
    return _Composed(settings, keys, missing, given.get("hydra.mode") == "MULTIRUN")


_ours = lru_cache(maxsize=256)(_composed)


def amend(config: Config, arguments: Sequence[str]) -> Config:
    """Apply arguments, which may choose a runtime or a component but no preset, to a config."""
    chosen = {group: f"{group}.name" for group in ("runtime", *KINDS)}
    values = {chosen.get(key, key): value for key, value in assignments(arguments).items()}
    return _updated(literal(asdict(config)), values)


def restore(settings: Json) -> Config:
    """Build and check a config from plain settings, such as `dataclasses.asdict` stored."""
    try:
        parts = {k: _section(k, json.dumps(v)) for k, v in settings.items() if k in _SECTIONS}
        general = typed(GeneralSettings, {k: v for k, v in settings.items() if k not in parts})
        config = Config(**vars(general), **deepcopy(parts))
    except (ConfigError, TypeError):
        config = typed(Config, settings)  # for a message with the whole key
    check(config)
    return config


@lru_cache(maxsize=4096)
def _section(name: str, stored: str) -> Any:
    """Build one section. OmegaConf is slow, and a sweep's runs have most sections in common."""
    return typed(_SECTIONS[name], dict(json.loads(stored)))


def typed(schema: type[Schema], settings: Json) -> Schema:
    """Build a dataclass from stored settings, refusing unknown keys and wrong types."""
    with explained():
        return cast(Schema, OmegaConf.to_object(_tree(settings, schema)))


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(_tree(asdict(config)))


def _updated(settings: Json, values: Json) -> Config:
    with explained():
        tree: Any = OmegaConf.create(settings)
        for key, value in values.items():
            OmegaConf.update(tree, key, value, force_add=True)
        if "${" in repr(
            (settings, values)
        ):  # an interpolation may name a setting that has its default
            tree = OmegaConf.merge(Config, tree)
        return restore(cast(Json, OmegaConf.to_container(tree, resolve=True)))


def _tree(settings: Json, schema: type = Config) -> DictConfig:
    with explained():
        return cast(DictConfig, OmegaConf.merge(OmegaConf.structured(schema), literal(settings)))


def literal(value: Any) -> Any:
    """Keep stored text from being run as an interpolation."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    if isinstance(value, str):  # a backslash before it must not escape our escape
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


def _in_quotes(name: str) -> str:
    return f'"{name}"' if is_target(name) else name


def command_for(job: RunSpec, settled: Config) -> str:
    """Return the command, with `auto` and the preset resolved and users' files named in full."""
    data = settled.data
    fixed = {"data": data.name}
    if data.root and not DATA_SETS[data.name].like_omniglot:
        fixed["data.root"] = data.root
    folder = Folder.named_by(job.overrides)
    if folder.path:
        fixed[CONFIG_DIR] = str(folder.path)
    if (chosen := assignments(job.overrides).get("experiment")) is None and not folder.primary:
        fixed["experiment"] = settled.preset
    elif str(chosen).endswith(YAML):
        fixed["experiment"] = str(folder.option("experiment", str(chosen)))
    unneeded = [*_UNNEEDED, *([] if data.root else ["data.root"])]
    for kind in KINDS:
        if target := getattr(settled, kind)._target_:
            # Unquoted, a comma would make a sweep of it.
            fixed[kind] = f'"{target}"' if "," in target else target
            unneeded.append(f"{kind}._target_")
    if settled.init:
        fixed["init"] = settled.init
    if is_target(settled.attack.trigger):
        fixed["attack.trigger"] = _in_quotes(settled.attack.trigger)
    if is_target(settled.algorithm.adapter):
        fixed["algorithm.adapter"] = _in_quotes(settled.algorithm.adapter)
    if any(map(is_target, settled.eval.adapters)):
        fixed["eval.adapters"] = f"[{','.join(map(_in_quotes, settled.eval.adapters))}]"
    typed = [each for each in job.overrides if key_of(each) not in (*unneeded, *fixed)]
    return shlex.join(["fedmeta", "run", *(f"{k}={value}" for k, value in fixed.items()), *typed])
