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
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedmeta.config.checks import check, check_new_run
from fedmeta.config.overrides import CONF, hydra_lines, key_of, parse
from fedmeta.config.schema import GROUPS, Config
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.errors import ConfigError
from fedmeta.learning.algorithms.base import Trainer
from fedmeta.plugins import KINDS

Schema = TypeVar("Schema")

SECTIONS = {each.name: each.type for each in fields(Config)}
_HYDRAS_OWN = ("hydra", "_dummy_empty_config_.yaml")  # in its store of configs
_UNNEEDED = ("out", "runtime.address", "ledger.path")


@dataclass(frozen=True)
class RunSpec:
    """What a user asked for."""

    config: Config
    overrides: list[str]  # the arguments that give this config alone


def compose_run(arguments: Sequence[str]) -> RunSpec:
    overrides = _single(arguments)
    with _explained(), _hydra():
        tree = hydra.compose("config", hydra_lines(overrides))
    config = _checked(tree)
    check_new_run(config, map(key_of, arguments))
    return RunSpec(config, list(arguments))


def amend(config: Config, arguments: Sequence[str]) -> Config:
    """Apply arguments, none of which names a group other than `runtime`, to a config."""
    tree = _tree(asdict(config))
    for override in _single(arguments):
        key = "runtime.name" if override.key_or_group == "runtime" else override.key_or_group
        with _explained():
            OmegaConf.update(tree, key, override.value(), merge=False)
    return _checked(tree)


def restore(settings: dict[str, Any]) -> Config:
    """Rebuild a config that was stored with `dataclasses.asdict`."""
    try:
        config = Config(**deepcopy({k: _restored(k, json.dumps(v)) for k, v in settings.items()}))
    except (ConfigError, KeyError):
        return _checked(_tree(settings))  # for a message with the whole key
    check(config)
    return config


@lru_cache(maxsize=4096)
def _restored(name: str, stored: str) -> Any:
    """Rebuild one section. OmegaConf is slow, and a sweep's runs have most sections in common."""
    schema, value = SECTIONS[name], json.loads(stored)
    if isinstance(schema, type) and is_dataclass(schema) and isinstance(value, dict):
        return typed(schema, value)
    if name == "out" and isinstance(value, str):  # it differs in every run
        return value
    return getattr(typed(Config, {name: value}), name)


def typed(schema: type[Schema], settings: dict[str, Any]) -> Schema:
    """Build a dataclass from stored settings, refusing unknown keys and wrong types."""
    with _explained():
        return cast(Schema, OmegaConf.to_object(_tree(settings, schema)))


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(_tree(asdict(config)))


@contextmanager
def _hydra() -> Iterator[None]:
    """Set Hydra up with our schema, and with an option in its group for each component.

    The caller may be a Hydra application itself, so Hydra's global state is put back afterwards.
    """
    instance, store = GlobalHydra.instance(), ConfigStore.instance()
    theirs = instance.hydra, store.repo
    instance.hydra, store.repo = None, {k: v for k, v in store.repo.items() if k in _HYDRAS_OWN}
    try:
        store.store("fedmeta_schema", Config)
        for group, registry in GROUPS.items():
            for name, kind in registry.items():
                implied = {"adapter": kind.adapter} if issubclass(kind, Trainer) else {}
                store.store(name, {"name": name, **implied}, group)
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra, store.repo = theirs


def _single(arguments: Sequence[str]) -> list[Override]:
    overrides = parse(arguments)
    for override in overrides:
        if override.is_sweep_override():
            raise ConfigError(
                f"{override.key_or_group} has several values. To sweep them, use "
                "`fedmeta run -m`; a list is written [a,b]."
            )
    return overrides


def _tree(settings: dict[str, Any], schema: type = Config) -> DictConfig:
    with _explained():
        return cast(DictConfig, OmegaConf.merge(OmegaConf.structured(schema), _literal(settings)))


def _literal(value: Any) -> Any:
    """Keep stored text from being run as an interpolation."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("\\${", "${").replace("${", "\\${") if isinstance(value, str) else value


def _checked(tree: DictConfig) -> Config:
    with _explained():
        config = cast(Config, OmegaConf.to_object(tree))
    check(config)
    return config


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
