"""The configs of a sweep's jobs, and the plug-ins that Hydra is asked to run them with."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import filterfalse
from typing import Self

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from fedmeta.config.compose import Composer, RunSpec
from fedmeta.config.groups import explained
from fedmeta.config.overrides import assignments, is_flag, is_hydras, owner_of, owners_named, parse
from fedmeta.config.user_files import Folder, UserConfig
from fedmeta.core.errors import ConfigError
from fedmeta.core.progress import Progress

MANY_JOBS = 20  # from which checking them takes long enough to be shown

_MOST_JOBS = 1000
_BASIC = "hydra._internal.core_plugins."


@dataclass(frozen=True)
class Sweep:
    """A sweep's arguments, with those for Hydra itself taken out and composed."""

    arguments: list[str]
    hydra: DictConfig  # a config with only the `hydra` section

    @classmethod
    def of(cls, arguments: Sequence[str]) -> Self:
        ours = [each for each in arguments if not is_hydras(each)]
        hydras, folder = [each for each in arguments if is_hydras(each)], Folder.named_by(arguments)
        swept = [e for e in parse(ours) if e.key_or_group == "experiment"]
        choices = [assignments([value]) for each in swept for value in _values(each)] or [{}]
        overrides = [str(each.input_line) for each in parse(hydras)]
        hydra, *others = [UserConfig(folder, each).compose(overrides) for each in choices]
        if any(_plugins(each) != _plugins(hydra) for each in others):
            raise ConfigError(
                "These experiments set Hydra up differently, so sweep each by itself."
            )
        sweep = cls(ours, DictConfig({"hydra": hydra.hydra}))
        with explained():
            listed = {} if sweep.searches else hydra.hydra.sweeper.params or {}
            return cls([*(f"{key}={value}" for key, value in listed.items()), *ours], sweep.hydra)

    @property
    def fixed(self) -> list[str]:
        """The arguments that every job has."""
        overrides = [each for each in parse(self.arguments) if not each.is_sweep_override()]
        return [*filter(is_flag, self.arguments), *(str(each.input_line) for each in overrides)]

    @property
    def choices(self) -> list[list[str]]:
        """The values of each key that is swept over a list."""
        return [_values(each) for each in parse(self.arguments) if each.is_choice_sweep()]

    def trial(self, chosen: Sequence[str] | None = None) -> RunSpec:
        """Return a search's job with the `chosen` values, or else with each list's first."""
        chosen = [each[0] for each in self.choices] if chosen is None else chosen
        swept = [value for each in self.choices for value in each]
        return Composer(sweeping=True).compose(for_one_job([*self.fixed, *chosen], swept))

    @property
    def searches(self) -> bool:
        """Whether a plug-in, such as Optuna, chooses the jobs."""
        return not self.hydra.hydra.sweeper._target_.startswith(_BASIC)

    @property
    def launches(self) -> bool:
        """Whether a plug-in, such as Submitit, runs the jobs."""
        return not self.hydra.hydra.launcher._target_.startswith(_BASIC)


def _plugins(config: DictConfig) -> object:
    return [OmegaConf.to_container(config.hydra[name]) for name in ("launcher", "sweeper")]


def for_one_job(arguments: Sequence[str], swept: Sequence[str]) -> list[str]:
    """Where a user's code is among the `swept` values, its arguments are for it alone."""
    named = (set().union(*map(_owners, each)) for each in (swept, filterfalse(is_flag, arguments)))
    idle = set.difference(*named)
    return [each for each in arguments if owner_of(each) not in idle]


_owners = lru_cache(4096)(owners_named)


def compose_sweep(arguments: Sequence[str], progress: Progress | None = None) -> list[RunSpec]:
    """Return a job for each combination of the swept values; the last key varies fastest."""
    axes = [_values(override) for override in parse(arguments)]
    if (count := math.prod(map(len, axes))) > _MOST_JOBS:
        raise ConfigError(f"A sweep may have at most {_MOST_JOBS:,} jobs.")
    flags, code = list(filter(is_flag, arguments)), [e for axis in axes for e in axis if _owners(e)]
    shown = progress if progress and count >= MANY_JOBS else Progress()
    shown.note(f"Checking all {count:,} jobs before the first one trains.")
    jobs, composer = [], Composer(sweeping=True)
    with shown.task("Read the settings", count) as advance:
        for combination in itertools.product(*axes):
            jobs.append(composer.compose(for_one_job([*flags, *combination], code)))
            advance(1)
    return jobs


def _values(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise ConfigError(
            f"Cannot sweep {override.input_line}: give a list of values or a range, or search it "
            "with hydra/sweeper=optuna."
        )
    values = list(itertools.islice(override.sweep_string_iterator(), _MOST_JOBS + 1))
    if not values:
        raise ConfigError(f"{override.input_line} has no values.")
    return [f"{override.key_or_group}={value}" for value in values]
