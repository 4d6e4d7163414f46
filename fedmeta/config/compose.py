"""From arguments to a checked config through Hydra, and back to a command."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import lru_cache
from typing import Any, TypeVar, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedmeta.config.checks import check, check_new_run
from fedmeta.config.overrides import CONF, GROUP_KEYS, assignments, key_of
from fedmeta.config.schema import GROUPS, Config, GeneralSettings
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.errors import ConfigError
from fedmeta.files import Json
from fedmeta.learning.algorithms.base import Trainer
from fedmeta.plugins import KINDS

Schema = TypeVar("Schema")

_SECTIONS: dict[str, Any] = {e.name: e.type for e in fields(Config) if is_dataclass(e.type)}
_HYDRAS_OWN = ("hydra", "_dummy_empty_config_.yaml")  # in its store of configs
_UNNEEDED = ("out", "runtime.address", "ledger.path")


@dataclass(frozen=True)
class RunSpec:
    """What a user asked for."""

    config: Config
    overrides: list[str]  # the arguments that give this config alone


def compose_run(arguments: Sequence[str]) -> RunSpec:
    values = assignments(arguments)
    choices = tuple(f"{group}={values.pop(group)}" for group in GROUP_KEYS if group in values)
    config = _updated(_composed(choices), values)
    check_new_run(config, map(key_of, arguments))
    return RunSpec(config, list(arguments))


def amend(config: Config, arguments: Sequence[str]) -> Config:
    """Apply arguments, none of which names a group other than `runtime`, to a config."""
    values = {"runtime.name" if k == "runtime" else k: v for k, v in assignments(arguments).items()}
    return _updated(_literal(asdict(config)), values)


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
    with _explained():
        return cast(Schema, OmegaConf.to_object(_tree(settings, schema)))


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(_tree(asdict(config)))


@lru_cache(maxsize=256)
def _composed(choices: tuple[str, ...]) -> Any:
    """Return what Hydra makes of `conf/` with these options of its groups, as plain settings.

    Each component is an option of its group. The caller may be a Hydra application itself, so
    Hydra's global state is put back afterwards.
    """
    instance, store = GlobalHydra.instance(), ConfigStore.instance()
    theirs = instance.hydra, store.repo
    instance.hydra, store.repo = None, {k: v for k, v in store.repo.items() if k in _HYDRAS_OWN}
    try:
        for group, registry in GROUPS.items():
            for name, kind in registry.items():
                implied = {"adapter": kind.adapter} if issubclass(kind, Trainer) else {}
                store.store(name, {"name": name, **implied}, group)
        with _explained(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return OmegaConf.to_container(hydra.compose("config", list(choices)))
    finally:
        GlobalHydra.instance().hydra, store.repo = theirs


def _updated(settings: Json, values: Json) -> Config:
    with _explained():
        tree: Any = OmegaConf.create(settings)
        for key, value in values.items():
            OmegaConf.update(tree, key, value, force_add=True)
        if "${" in repr(values):  # an interpolation may name a setting that has its default
            tree = OmegaConf.merge(Config, tree)
        return restore(cast(Json, OmegaConf.to_container(tree, resolve=True)))


def _tree(settings: Json, schema: type = Config) -> DictConfig:
    with _explained():
        return cast(DictConfig, OmegaConf.merge(OmegaConf.structured(schema), _literal(settings)))


def _literal(value: Any) -> Any:
    """Keep stored text from being run as an interpolation."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("\\${", "${").replace("${", "\\${") if isinstance(value, str) else value


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        key = getattr(cause, "full_key", None)
        reason = str(cause).splitlines()[0]
        raise ConfigError(f"Bad value for {key}: {reason}." if key else reason) from error


def command_for(job: RunSpec, settled: Config) -> str:
    """Return the command, with `auto` and the preset resolved and users' files named in full."""
    data = settled.data
    fixed = {"data": data.name}
    if data.root and not DATA_SETS[data.name].like_omniglot:
        fixed["data.root"] = data.root
    if "experiment" not in map(key_of, job.overrides):
        fixed["experiment"] = settled.preset
    unneeded = [*_UNNEEDED, *([] if data.root else ["data.root"])]
    for kind in KINDS:
        if target := getattr(settled, kind)._target_:
            # Unquoted, a comma would make a sweep of it.
            fixed[kind] = f'"{target}"' if "," in target else target
            unneeded.append(f"{kind}._target_")
    typed = [each for each in job.overrides if key_of(each) not in (*unneeded, *fixed)]
    return shlex.join(["fedmeta", "run", *(f"{k}={value}" for k, value in fixed.items()), *typed])
