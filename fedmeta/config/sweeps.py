"""The configs of many jobs at once.

OmegaConf takes tenths of a second over a whole config, and a sweep's jobs repeat a few values of
each section. So each distinct section is built once, and each whole is checked.
"""

import itertools
import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from hydra.core.override_parser.types import Override

from fedmeta.config.checks import check, check_new_run
from fedmeta.config.compose import SECTIONS, RunSpec, compose_run
from fedmeta.config.overrides import is_argument, key_of, names_code, parse
from fedmeta.config.schema import Config
from fedmeta.errors import ConfigError
from fedmeta.plugins import KINDS

_MOST_JOBS = 1000


def compose_sweep(arguments: Sequence[str]) -> list[RunSpec]:
    """Return a job for each combination of the swept values; the last key varies fastest."""
    axes = [_values(override) for override in parse(arguments)]
    if math.prod(map(len, axes)) > _MOST_JOBS:
        raise ConfigError(f"A sweep may have at most {_MOST_JOBS:,} jobs.")
    code = {each: _section(each) for axis in axes for each in axis if _is_code(each)}
    sections: dict[tuple[str, ...], Any] = {}
    jobs = []
    for combination in itertools.product(*axes):
        # Where a user's code is swept beside built-in options, its arguments are for it alone.
        idle = set(code.values()) - {code.get(each) for each in combination}
        kept = [a for a in combination if not (is_argument(key_of(a)) and _section(a) in idle)]
        jobs.append(_compose(kept, sections))
    return jobs


def _compose(arguments: list[str], sections: dict[tuple[str, ...], Any]) -> RunSpec:
    """Compose one job, reusing `sections` that have the same arguments and preset."""
    typed_in = [(_section(argument), argument) for argument in arguments]
    keys = {
        name: (name, *(argument for part, argument in typed_in if part in (name, "experiment")))
        for name in SECTIONS
    }
    if any("${" in each for each in arguments) or not set(keys.values()) <= sections.keys():
        job = compose_run(arguments)
        sections |= {key: deepcopy(getattr(job.config, name)) for name, key in keys.items()}
        return job
    config = Config(**{name: deepcopy(sections[key]) for name, key in keys.items()})
    check(config)
    check_new_run(config, map(key_of, arguments))
    return RunSpec(config, arguments)


def _section(argument: str) -> str:
    return key_of(argument).partition(".")[0]


def _is_code(argument: str) -> bool:
    return (kind := _section(argument)) in KINDS and names_code([argument], kind)


def _values(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise ConfigError(f"Cannot sweep {override.input_line}: give a list of values or a range.")
    values = list(itertools.islice(override.sweep_string_iterator(), _MOST_JOBS + 1))
    if not values:
        raise ConfigError(f"{override.input_line} has no values.")
    return [f"{override.key_or_group}={value}" for value in values]
